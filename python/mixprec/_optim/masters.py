"""The fp32 value behind one 16-bit parameter. The model and its optimizers share these objects."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from mixprec import _C
from mixprec._core.commits import Action, commit, finish
from mixprec._optim.rounding import join, round_stochastically, split
from mixprec._torch.tensors import without_handlers

HAS_GRAD_DTYPE = hasattr(Tensor, "grad_dtype")
DATA: Any = Tensor.data  # torch's own descriptor. Tensors with a master override it.
# Both are judgements. A step reads this many weights of a tensor twice, as Python numbers, which
# is cheap and still tells an edit of most weights from an edit of a few.
_SAMPLE_SIZE = 32
# Splitting this many values at once needs under 50 MiB of temporary tensors.
_PIECE = 1 << 22


@dataclass(frozen=True)
class Storage:
    """The arguments of ``master_weights`` that decide what a master holds."""

    dtype: torch.dtype
    fp32_gradients: bool
    stochastic_rounding: bool


def plain_data(tensor: Tensor) -> Tensor:
    """The tensor's own memory as a plain tensor, whose changes autograd does not notice."""
    return without_handlers(DATA.__get__, tensor)


def cast_gradient_to_fp32(parameter: Tensor) -> None:
    """Makes the present gradient fp32. Later ones are added to it in place, and so in fp32."""
    if parameter.grad is not None and parameter.grad.dtype != torch.float32:
        # The tensor itself may be DistributedDataParallel's view of a bucket, which must stay one.
        if parameter.grad.dtype == (getattr(parameter, "grad_dtype", None) or parameter.dtype):
            parameter.grad = parameter.grad.detach()
        # Assigning to .grad itself would demand the parameter's dtype.
        parameter.grad.data = parameter.grad.data.float()


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def allocate_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """An empty tensor on huge pages, which suit memory that every step reads from end to end."""
    with torch.inference_mode(False):
        result = torch.empty_like(tensor, dtype=dtype)
    _C.prefer_huge_pages(result)
    return result


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return plain_data(tensor).permute(order).is_contiguous()


class Master:
    """Keeps an fp32 copy, as fp16 needs: its bits are no part of the fp32 value's.

    It keeps nothing while stochastic rounding trains the parameter.
    """

    # The parameter is outside the __dict__, which `weak_twin` shares.
    __slots__ = ("__dict__", "__weakref__", "parameter")
    trained = False  # Whether an optimizer holds it. A copy of the model has none.
    _gradient_hook: Callable[[Tensor], None] | None = None
    _value: Tensor | None = None

    def __init__(self, parameter: Tensor, storage: Storage) -> None:
        self.parameter = parameter
        self.storage = storage
        self.started = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"parameter": self.parameter}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, trained=False)
        self.parameter = vars(self).pop("parameter")
        if self.is_live():  # A copy of a Parameter has neither its hooks nor its grad_dtype.
            self._set_up_gradient()

    def weak_twin(self) -> "Master":
        """Shares this master's state and memory, but keeps neither it nor the parameter alive."""
        twin = object.__new__(type(self))
        twin.__dict__, twin.parameter = vars(self), plain_data(self.parameter)
        return twin

    def is_live(self) -> bool:
        """False before it starts, and while the parameter is in another dtype or place."""
        parameter = self.parameter
        return self.started and parameter.dtype == self.storage.dtype and parameter.is_cpu

    def note_training(self) -> None:
        self.trained = self.started
        if self.storage.stochastic_rounding:
            self._value = None

    def prepare_start(self) -> Action:
        """Allocates, and changes nothing. The result narrows the parameter and keeps its value."""
        parameter, storage = self.parameter, self.storage
        value, gradient = plain_data(parameter), parameter.grad
        twin = type(self)(allocate_like(value, storage.dtype), storage)
        twin.trained = True
        twin.write(parameter.detach().float() if value.itemsize == 2 else value)
        accepted = torch.float32 if storage.fp32_gradients and HAS_GRAD_DTYPE else storage.dtype
        narrow = None if gradient is None else gradient.detach().to(accepted)
        wide = (
            gradient.detach().float() if gradient is not None and storage.fp32_gradients else None
        )

        def start() -> None:
            parameter.grad = None
            DATA.__set__(parameter, twin.parameter)
            vars(self).update(vars(twin), started=True)
            self._set_up_gradient()
            if narrow is not None:
                parameter.grad = narrow.detach().to(getattr(parameter, "grad_dtype", accepted))
                if wide is not None:
                    parameter.grad.data = wide

        return start

    def read(self) -> Tensor:
        """The fp32 value, as a new tensor. What the user wrote to the parameter comes first."""
        weight, value = plain_data(self.parameter), self._value
        if value is None or weight.shape != value.shape:
            return weight.float()
        rounded = value.to(weight.dtype)
        if torch.equal(weight.view(torch.int16), rounded.view(torch.int16)):
            return value.clone()
        return torch.where(weight == rounded, value, weight)

    def write(self, value: Tensor, noise: int | None = None, alias: Tensor | None = None) -> None:
        """Sets all of the fp32 value or none. Only stochastic rounding uses `noise`.

        Autograd sees a change of `alias`, or else of the parameter.
        """
        increment_version(self.parameter if alias is None else alias)
        self._write(value, noise)

    def _write(self, value: Tensor, noise: int | None) -> None:
        at_random = self.storage.stochastic_rounding and self.trained
        kept = None if at_random else value.to(torch.float32, copy=True)
        if at_random and noise is not None:
            value = round_stochastically(value, self.storage.dtype, noise)
        commit(
            partial(plain_data(self.parameter).copy_, value), partial(setattr, self, "_value", kept)
        )

    def set_gradient_hook(self, hook: Callable[[Tensor], None]) -> None:
        """It runs after each accumulation of the parameter's gradient, and in copies too."""
        self._gradient_hook = hook
        if self.is_live():
            self._set_up_gradient()

    def _set_up_gradient(self) -> None:
        if self._gradient_hook is not None and self.parameter.requires_grad:
            self.parameter.register_post_accumulate_grad_hook(self._gradient_hook)
        if not self.storage.fp32_gradients:
            return
        if HAS_GRAD_DTYPE:
            self.parameter.grad_dtype = torch.float32
        elif self.parameter.requires_grad:
            self.parameter.register_post_accumulate_grad_hook(cast_gradient_to_fp32)


class SplitMaster(Master):
    """For bf16: the parameter, and the other 16 bits of its fp32 value.

    The low bits are an offset from the parameter, so after any edit the value still rounds to
    what the user wrote. If each edit cleared them, a loop that clamps or prunes would train in
    plain bf16. So they are cleared only when most of a sample of the weights has changed.
    """

    _low: Tensor
    _witnesses: list[int]  # The sample's bits, when the low bits were last known to be right.
    # The parameter's shape, strides and address when they were last looked at.
    _place: tuple[torch.Size, tuple[int, ...], int]
    plain: Tensor  # The parameter's memory. Calls on a plain tensor are quicker.
    _sample: Tensor | None  # A view of the sampled weights, or None if memory is not dense.

    def __getstate__(self) -> dict[str, Any]:
        if not self.started:
            return super().__getstate__()
        return super().__getstate__() | {
            "_place": (*self._place[:2], -1),
            "plain": None,
            "_sample": None,
        }

    def read(self) -> Tensor:
        low = self.low_bits()
        return join(self.plain, low.view(torch.int16))

    def _write(self, value: Tensor, noise: int | None) -> None:
        if "_low" not in vars(self):
            self._replace_low_bits(torch.zeros((), dtype=torch.int16))
        tensors = torch.atleast_1d(
            value, plain_data(self.parameter), self.low_bits().view(torch.int16)
        )
        # In pieces, since splitting takes three times the memory of what it is given.
        rows = max(1, _PIECE * len(tensors[0]) // max(1, value.numel()))
        pieces = [tensors]
        if rows < len(tensors[0]):
            pieces = list(zip(*(tensor.split(rows) for tensor in tensors), strict=True))
        copies: Iterable[Action] = (
            partial(old.copy_, new)
            for piece, *halves in pieces
            for old, new in zip(halves, split(piece.float()), strict=True)
        )
        if self.started:  # Split every piece first, so that a failure changes no weight.
            copies = list(copies)

        def write() -> None:
            for copy in copies:
                copy()
            self.note_weights()

        finish(write)

    def low_bits(self) -> Tensor:
        """Up to date, in the parameter's layout, and typed as bf16 for the extension."""
        weight = self.parameter
        shape, strides, address = self._place
        if weight.shape != shape:
            self._replace_low_bits(torch.zeros((), dtype=torch.int16))
        elif weight.stride() != strides:
            self._replace_low_bits(self._low.view(torch.int16))
        elif weight.data_ptr() != address:
            vars(self).update(self._location())
        witnesses = self._gather_sample() if self._sample is None else self._sample.tolist()
        if witnesses != self._witnesses:
            # Zeros are not counted: they ignore their low bits, and pruning makes many.
            pairs = zip(witnesses, self._witnesses, strict=True)
            changed = [now != then for now, then in pairs if now & 0x7FFF]
            if 2 * sum(changed) > len(changed):
                self._low.zero_()
            self._witnesses = witnesses
        return self._low

    def note_weights(self) -> None:
        """Call after each change that keeps the low bits right."""
        self._witnesses = self._gather_sample() if self._sample is None else self._sample.tolist()

    def _gather_sample(self) -> list[int]:
        """Slower than reading ``_sample``, but right in any layout."""
        weight = plain_data(self.parameter)
        return _sample_of(weight if is_dense(weight) else weight.contiguous()).tolist()

    def _replace_low_bits(self, bits: Tensor) -> None:
        low = allocate_like(plain_data(self.parameter), torch.bfloat16)
        low.view(torch.int16).copy_(bits)
        vars(self).update(self._location(), _low=low, _witnesses=self._gather_sample())

    def _location(self) -> dict[str, Any]:
        weight = plain_data(self.parameter)
        sample = _sample_of(weight) if is_dense(weight) else None
        place = weight.shape, weight.stride(), weight.data_ptr()
        return {"_place": place, "plain": weight, "_sample": sample}


def _sample_of(dense: Tensor) -> Tensor:
    count = dense.numel()
    stride = count // _SAMPLE_SIZE | 1  # Odd, so that it seldom stays in one column.
    return dense.view(torch.int16).as_strided((-(-count // stride),), (stride,))


def new_master(parameter: Tensor, storage: Storage) -> Master:
    splits = storage.dtype == torch.bfloat16 and not storage.stochastic_rounding
    return (SplitMaster if splits else Master)(parameter, storage)
