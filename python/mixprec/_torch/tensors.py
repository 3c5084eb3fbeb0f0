"""What torch knows about a tensor and has no public way to ask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from mixprec._torch.lookup import private, private_or

# The `__torch_function__` of a class that handles nothing. Called with a function, () and the
# arguments, it runs the function with the handlers of all subclasses off.
NO_HANDLER: Any = Parameter.__torch_function__
# The same as a context manager, for code that Dynamo traces. Elsewhere, Ctrl-C could leave it open.
handlers_off = private("torch._C:DisableTorchFunctionSubclass", "compiling with master weights")


def _wraps_no_storage(tensor: Tensor) -> bool:
    """Of dense tensors, only a gradient under ``is_grads_batched`` has none once unwrapped."""
    try:
        torch.func.debug_unwrap(tensor).untyped_storage()
    except NotImplementedError:
        return True
    return False


is_legacy_batched = private_or("torch._C._functorch:is_legacy_batchedtensor", _wraps_no_storage)
_has_storage = private_or("torch._C:_has_storage", lambda _: False)


def without_handlers(function: Callable[..., Any], *args: Any) -> Any:
    """Calls the function with the ``__torch_function__`` of all subclasses off."""
    return NO_HANDLER(function, (), args)


def version(tensor: Tensor) -> int:
    """It grows with each change in place. A tensor made in inference mode has none."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory is not its values, though its class and layout do not say so."""
    return tensor.is_neg() or tensor._is_zerotensor() or is_legacy_batched(tensor)


def are_materialized(*tensors: Tensor | None) -> bool:
    """Whether each has its values in memory. A wrapper left over from torch.func has not."""
    for x in tensors:
        if x is None:
            continue
        # Wrappers and efficient zeros have no subclass, and each question takes time.
        if x.is_neg() or (type(x) is Tensor and (x._is_zerotensor() or not _has_storage(x))):
            return False
    return True


def ragged_dim(jagged: Any) -> int:
    """The dimension along which the parts of a jagged nested tensor differ in length."""
    return jagged._ragged_idx


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse COO tensor as they are stored, without coalescing."""
    return tensor._indices(), tensor._values()
