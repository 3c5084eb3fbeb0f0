"""This thread's stack of torch function modes, and the functions that those intercept."""

from collections.abc import Callable

import torch
from torch.overrides import TorchFunctionMode

from mixprec._torch.lookup import private, private_or

_FEATURE = "autocast regions"

# The namespace of the operators that `torch` exports. `torch` itself has other functions too.
BUILT_IN_FUNCTIONS = private_or("torch._C:_VariableFunctions", torch)

# These are torch's built-in functions themselves, which Dynamo traces.
function_mode_count: Callable[[], int] = private("torch._C:_len_torch_function_stack", _FEATURE)
# Index 0 is the outermost.
function_mode_at: Callable[[int], object] = private("torch._C:_get_function_stack_at", _FEATURE)
push_function_mode: Callable[[TorchFunctionMode], None] = private(
    "torch._C:_push_on_torch_function_stack", _FEATURE
)
pop_function_mode: Callable[[], TorchFunctionMode] = private(
    "torch._C:_pop_torch_function_stack", _FEATURE
)

for _function in (function_mode_count, function_mode_at, push_function_mode, pop_function_mode):
    if isinstance(_function, type):  # `private` did not find it.
        # A region then raises as it pushes its mode, so other code has none to look for.
        function_mode_count, push_function_mode = lambda: 0, _function
