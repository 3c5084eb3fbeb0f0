"""What the operators ask about their tensors. Errors name the argument."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mixprec._torch.tracing import needs_dispatcher

# Classes that compute as stock does, on ordinary memory. Master weights add theirs.
PLAIN_TYPES: list[type] = [Tensor, torch.nn.Parameter]


def is_plain(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether it is a CPU call that no mode, tracer or subclass needs to see."""
    return (
        not needs_dispatcher()
        and type(input) in PLAIN_TYPES
        and type(weight) in PLAIN_TYPES
        and (bias is None or type(bias) in PLAIN_TYPES)
        and input.is_cpu
    )


def is_dense(tensor: Tensor) -> bool:
    if is_dynamo_compiling():  # It may not ask for the layout in a custom function's backward.
        return not (tensor.is_sparse or tensor.is_mkldnn or tensor.is_nested)
    return tensor.layout is torch.strided and not tensor.is_nested


def check_tensor(name: str, tensor: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        check_dtype(f"{name}'s dtype", tensor.dtype, dtypes)
    if not is_dense(tensor):
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if not tensor.is_cpu and not tensor.is_meta:
        raise RuntimeError(f"{name} must be on the CPU, but its device is {tensor.device}")


def holds_dense_data(value: object) -> bool:
    return isinstance(value, Tensor) and is_dense(value) and not value.is_meta


def check_dtype(name: str, dtype: torch.dtype, dtypes: tuple[torch.dtype, ...]) -> None:
    if dtype not in dtypes:
        names = ", ".join(str(allowed) for allowed in dtypes)
        raise TypeError(f"{name} must be one of {names}; got {dtype}")


def broadcasts_to(sizes: Sequence[int], target: Sequence[int]) -> bool:
    # A plain loop: torch 2.9 cannot compile `any` over a generator under a function mode.
    fits = len(sizes) <= len(target)
    for back in range(1, len(sizes) + 1):
        fits = fits and (sizes[-back] == 1 or sizes[-back] == target[-back])
    return fits


def check_same_device(input: Tensor, **others: Tensor | None) -> None:
    for name, tensor in others.items():
        if tensor is None or (tensor.is_cpu and input.is_cpu):
            continue
        if tensor.device != input.device:
            raise RuntimeError(
                f"{name} is on device {tensor.device}, but input is on device {input.device}"
            )


def prepare_scale(name: str, scale: Tensor | None, input: Tensor) -> Tensor | None:
    """The scale as a float32 constant. The kernels check its value."""
    if scale is None:
        return None
    check_tensor(name, scale, (torch.float32, torch.float64, torch.bfloat16, torch.float16))
    if scale.numel() != 1:
        raise ValueError(f"{name} must hold one value, got shape {tuple(scale.shape)}")
    if not input.is_meta:
        check_same_device(input, **{name: scale})
    return scale.detach().resolve_neg().float().reshape(())
