"""Whether something traces, transforms or profiles the operators that this thread calls.

If torch lacks a probe, its answer is taken to be yes. That costs only the fast path.
"""

from types import SimpleNamespace

import torch
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from mixprec._torch.lookup import private, private_or

# These are builtins, so calling one runs no Python code.
is_jit_tracing = private_or("torch._C:_is_tracing", torch.jit.is_tracing)
# Unlike the one above, Dynamo knows this.
_jit_tracing_state = private_or("torch._C:_get_tracing_state", torch.jit.is_tracing)
in_func_transform = private_or("torch._C:_are_functorch_transforms_active", lambda: True)
_dispatch_mode_count = private_or("torch._C:_len_torch_dispatch_stack", lambda: 1)
_find_dispatch_mode = private_or("torch._C:_get_dispatch_mode", None)
_FUNCTIONAL = private_or("torch._C:_TorchDispatchModeKey.FUNCTIONAL", None)

_ALWAYS_ON = SimpleNamespace(_current_level=0, _is_profiler_enabled=True)
_forward_ad = forward_ad if hasattr(forward_ad, "_current_level") else _ALWAYS_ON
_profiler = profiler if hasattr(profiler, "_is_profiler_enabled") else _ALWAYS_ON

# What compilers trace with. Neither holds data.
FakeTensor = private("torch._subclasses.fake_tensor:FakeTensor", "torch.compile")
FunctionalTensor = private("torch._subclasses.functional_tensor:FunctionalTensor", "torch.compile")

# A context manager. Tensors that are made in it belong to no torch.func transform.
outside_func_transforms = private("torch._C:_DisableFuncTorch", "DelayedScaling")


def in_forward_ad() -> bool:
    """Whether a ``dual_level`` is open, so that tensors may carry tangents."""
    return _forward_ad._current_level >= 0


def is_recorded() -> bool:
    """Whether torch.export or torch.jit.trace is recording. Neither keeps an autograd.Function."""
    return is_exporting() or bool(_jit_tracing_state())


def is_functionalizing() -> bool:
    """Whether a compiler will rewrite each write in place as an operator that returns a copy."""
    if is_compiling() or _find_dispatch_mode is None or _FUNCTIONAL is None:
        return True
    return _find_dispatch_mode(_FUNCTIONAL) is not None  # AOTAutograd can run without Dynamo.


def is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer has to see each operator. The profiler need not."""
    return _dispatch_mode_count() > 0 or in_func_transform() or is_jit_tracing() or in_forward_ad()


def needs_dispatcher() -> bool:
    """Whether anything would miss a call that went straight to its kernel."""
    return (
        is_dynamo_compiling()  # Other compilers show as a dispatch mode.
        or _dispatch_mode_count() > 0
        or in_func_transform()
        or is_jit_tracing()
        or _forward_ad._current_level >= 0
        or _profiler._is_profiler_enabled
    )
