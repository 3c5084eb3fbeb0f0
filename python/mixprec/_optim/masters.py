"""The fp32 value behind one 16-bit parameter. The model and its optimizers share these objects."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mixprec import _C

from .rounding import join, round_stochastically, split

HAS_GRAD_DTYPE = hasattr(Tensor, "grad_dtype")
_WITNESSES = 32
_PIECE = 1 << 22


@dataclass(frozen=True)
class Storage:
    dtype: torch.dtype
    fp32_gradients: bool
    stochastic_rounding: bool


def widen_gradient(parameter: Tensor) -> None:
    """Makes the present gradient fp32. Later ones are added to it in place, and so in fp32."""
    if parameter.grad is not None and parameter.grad.dtype != torch.float32:
        # The tensor itself may be DistributedDataParallel's view of a bucket, which must stay one.
        if parameter.grad.dtype == (getattr(parameter, "grad_dtype", None) or parameter.dtype):
            parameter.grad = parameter.grad.detach()
        # Assigning to .grad itself would demand the parameter's dtype.
        parameter.grad.data = parameter.grad.data.float()


def allocate_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """For what every step streams through, where huge pages save address translations."""
    with torch.inference_mode(False):
        result = torch.empty_like(tensor, dtype=dtype)
    _C.prefer_huge_pages(result)
    return result


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).is_contiguous()


class Master:
    """Stochastic rounding's: the parameter is all that there is. Subclasses keep more."""

    def __init__(self, parameter: Tensor, storage: Storage) -> None:
        self.parameter = parameter
        self.storage = storage
        self.started = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.is_live():  # A copy of a Parameter has neither its hooks nor its grad_dtype.
            self._set_gradient_dtype()

    def is_live(self) -> bool:
        """False before `start`, and while the user has the parameter in another dtype or place."""
        parameter = self.parameter
        return self.started and parameter.dtype == self.storage.dtype and parameter.is_cpu

    def start(self) -> None:
        """Narrows the parameter, and keeps its value."""
        parameter = self.parameter
        value, gradient = parameter.detach(), parameter.grad
        if value.dtype != self.storage.dtype:
            value = value.float()
        parameter.grad = None
        parameter.data = allocate_like(value, self.storage.dtype)
        self.write(value)
        self.started = True
        self._set_gradient_dtype()
        if gradient is not None:
            parameter.grad = gradient.to(getattr(parameter, "grad_dtype", None) or parameter.dtype)
            if self.storage.fp32_gradients:
                parameter.grad.data = gradient.detach().float()

    def read(self) -> Tensor:
        """The fp32 value, as a new tensor. What the user wrote to the parameter comes first."""
        return self.parameter.detach().float()

    def write(self, value: Tensor, noise: int | None = None) -> None:
        """Sets the fp32 value. Only stochastic rounding uses `noise`."""
        if noise is not None:
            value = round_stochastically(value, self.storage.dtype, noise)
        self.parameter.detach().copy_(value)

    def _set_gradient_dtype(self) -> None:
        if not self.storage.fp32_gradients:
            return
        if HAS_GRAD_DTYPE:
            self.parameter.grad_dtype = torch.float32
        elif self.parameter.requires_grad:
            self.parameter.register_post_accumulate_grad_hook(widen_gradient)


class CopyMaster(Master):
    """For fp16, whose bits are no part of the fp32 value's."""

    def read(self) -> Tensor:
        weight = self.parameter.detach()
        if weight.shape != self._value.shape:
            return weight.float()
        return torch.where(weight == self._value.to(weight.dtype), self._value, weight)

    def write(self, value: Tensor, noise: int | None = None) -> None:
        self.parameter.detach().copy_(value)
        self._value = value.to(torch.float32, copy=True)


class SplitMaster(Master):
    """For bf16: the parameter, and the other 16 bits of its fp32 value.

    Low bits are relative to the parameter, so after any edit the value still rounds to what the
    user wrote. Dropping them at each edit would leave a loop that clamps or prunes with bf16
    alone. They are dropped when most of a sample of the weights has changed.
    """

    _low: Tensor
    _witnesses: list[int]
    # The parameter's shape, strides and address when they were last looked at.
    _place: tuple[torch.Size, tuple[int, ...], int]
    _sample: Tensor | None  # A view of the parameter there, if that is dense.

    def __getstate__(self) -> dict[str, Any]:
        if not self.started:
            return vars(self)
        return vars(self) | {"_place": (*self._place[:2], -1), "_sample": None}

    def read(self) -> Tensor:
        return join(self.parameter.detach(), self.low_bits().view(torch.int16))

    def write(self, value: Tensor, noise: int | None = None) -> None:
        self._keep(torch.zeros((), dtype=torch.int16))
        tensors = torch.atleast_1d(value, self.parameter.detach(), self._low.view(torch.int16))
        # In pieces, since splitting takes three times the memory of what it is given.
        rows = max(1, _PIECE * len(tensors[0]) // max(1, value.numel()))
        for piece, weight, low in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            weight[:], low[:] = split(piece.float())
        self.note_weights()

    def low_bits(self) -> Tensor:
        """Up to date, in the parameter's layout, and typed as bf16 for the extension."""
        weight = self.parameter
        shape, strides, address = self._place
        if weight.shape != shape:
            self._keep(torch.zeros_like(weight, dtype=torch.int16))
        elif weight.stride() != strides:
            self._keep(self._low.view(torch.int16))
        elif weight.data_ptr() != address:
            self._locate()
        before = self._witnesses
        self.note_weights()
        if self._witnesses != before:
            # Zeros have no say: they ignore their low bits, and pruning makes many.
            pairs = zip(self._witnesses, before, strict=True)
            changed = [now != then for now, then in pairs if now & 0x7FFF]
            if 2 * sum(changed) > len(changed):
                self._low.zero_()
        return self._low

    def note_weights(self) -> None:
        """Call after each change that keeps the low bits right."""
        sample = _sample_of(self.parameter.contiguous()) if self._sample is None else self._sample
        self._witnesses = sample.tolist()

    def _keep(self, low: Tensor) -> None:
        self._low = allocate_like(self.parameter, torch.bfloat16)
        self._low.view(torch.int16).copy_(low)
        self._locate()
        self.note_weights()

    def _locate(self) -> None:
        weight = self.parameter
        self._place = weight.shape, weight.stride(), weight.data_ptr()
        self._sample = _sample_of(weight) if is_dense(weight) else None


def _sample_of(dense: Tensor) -> Tensor:
    count = dense.numel()
    stride = count // _WITNESSES | 1  # Odd, so that it seldom stays in one column.
    return dense.data.view(torch.int16).as_strided((-(-count // stride),), (stride,))


def new_master(parameter: Tensor, storage: Storage) -> Master:
    if storage.stochastic_rounding:
        return Master(parameter, storage)
    return (SplitMaster if storage.dtype == torch.bfloat16 else CopyMaster)(parameter, storage)
