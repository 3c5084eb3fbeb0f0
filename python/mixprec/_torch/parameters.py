"""What the classes of parameters with master weights, and of their copies, need from torch."""

import functools

import torch

from mixprec._torch.lookup import private, private_or

in_dispatch_mode = private(
    "torch.utils._python_dispatch:is_in_torch_dispatch_mode", "master weights"
)
# It raises where the probe in `tracing` would guess, since a wrong yes would skip fp32 values.
surely_in_func_transform = private("torch._C:_are_functorch_transforms_active", "master weights")

# torch.compiler.is_compiling, as a call that runs no Python code.
is_compiling_builtin = (
    functools.partial(getattr, torch.compiler, "_is_compiling_flag")
    if hasattr(torch.compiler, "_is_compiling_flag")
    else torch.compiler.is_compiling
)
# Likewise without Python code: true while Dynamo compiles, when torch 2.9 leaves the above false.
compile_context_builtin = functools.partial(
    getattr, private_or("torch._guards:_TLS", None), "compile_context", None
)


class _InCompiledGraph:
    def __get__(self, tensor: torch.Tensor, _: type) -> bool:
        # The graph turns handlers off, which tells it from a user's code under another mode.
        in_mode = in_dispatch_mode(False) and not torch.compiler.is_compiling()
        return in_mode and not torch.overrides.has_torch_function_unary(tensor)


class GraphInput:
    """A mixin that lets a subclass of Tensor be the input of a compiled graph.

    A graph first runs under a dispatch mode that refuses every subclass but a parameter's. So
    there, and only there, the tensor claims to be a parameter.
    """

    _is_param = _InCompiledGraph()
