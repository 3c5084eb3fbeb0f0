"""Giving every rank the same amax histories, and so the same DelayedScaling scales."""

import datetime
import math
import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from mixprec._core.checks import check_model
from mixprec._torch.dynamo import disable
from mixprec.distributed._groups import Group, size_of
from mixprec.nn import _history

# A message has a row for each history that the model could hold, and a last one for the model.
# A value that should agree travels with its negative, so that a maximum also gives the minimum.
_PENDING = slice(0, 3)
_LENGTH, _CHECKSUM, _NEGATED_LENGTH, _NEGATED_CHECKSUM = range(3, 7)
_COLUMNS = 7
_MIN_ROWS = 256  # A judgement: 14 KiB, in which all small models have messages of one size.
# A pending -0.0 says that a step saw only zeros. It has to beat 0.0, and lose to any other fp32.
_ONLY_ZEROS = 1e-300


class _Slot(NamedTuple):
    path: str
    layer: Module
    name: str

    def history(self) -> Tensor | None:
        return _history.held_by(self.layer).get(self.name)


def reduce_amax(model: Module, group: Group = None, *, timeout: float | None = None) -> None:
    """Give all ranks this step's largest amax values, in one collective.

    Every rank of ``group`` calls it after the step's last backward pass, and before
    ``optimizer.step()`` or ``update_scales``. Ranks may have run different layers. If their
    earlier steps differ too, as after calibration, a second collective merges those, once.
    ``timeout`` is in seconds, and defaults to the group's.
    """
    _check(model, timeout)
    if size_of(group) == 1:
        return
    modules = dict(model.named_modules())
    slots = [
        _Slot(path, layer, name)
        for path, layer in modules.items()
        for name in _history.names_for(layer)
    ]
    with torch.no_grad(), torch.device("cpu"):
        message = _describe(slots, len(modules))
        _take_maximum(message, group, timeout)
        rows = message.tolist()
        _check_agreement(slots, rows)
        diverged = []
        for slot, row, pending in zip(slots, rows, message[:, _PENDING], strict=False):
            if row[_LENGTH]:
                history = _history.allocated(slot.layer, slot.name, int(row[_LENGTH]))
                history[:, 0] = pending.where(pending != _ONLY_ZEROS, -0.0)
                if row[_CHECKSUM] != -row[_NEGATED_CHECKSUM]:
                    diverged.append(history[:, 1:])
        if diverged:
            merged = torch.cat(diverged, dim=1)
            _take_maximum(merged, group, timeout)
            parts = merged.split([past.shape[1] for past in diverged], dim=1)
            for past, part in zip(diverged, parts, strict=True):
                past.copy_(part)


def reduce_amax_at_each_step(
    model: Module, optimizer: Optimizer, group: Group = None, *, timeout: float | None = None
) -> RemovableHandle:
    """Make ``optimizer.step()`` call ``reduce_amax``, until the result's ``remove()``."""
    _check(model, timeout)
    size_of(group)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an Optimizer, got {type(optimizer).__name__}")

    def after_step(*_: object) -> None:
        reduce_amax(model, group, timeout=timeout)

    # This runs after a closure's passes, and before the global hook that rolls the histories.
    return optimizer.register_step_post_hook(disable(after_step))


def _check(model: Module, timeout: float | None) -> None:
    check_model(model)
    if timeout is not None and not (type(timeout) in (int, float) and 1e-3 <= timeout < 1e9):
        raise ValueError(f"timeout must be None, or from 0.001 to 1e9 seconds, got {timeout!r}")


def _describe(slots: list[_Slot], module_count: int) -> Tensor:
    # gloo aborts if the ranks' sizes differ. Padding to a power of two makes that unlikely, so
    # ranks that converted different layers get our error instead.
    count = max(_MIN_ROWS, 1 << max(len(slots), module_count).bit_length())
    rows = [_row_for(slot.history()) for slot in slots]
    layout = zlib.crc32(repr([(slot.path, slot.name) for slot in slots]).encode())
    message = torch.zeros(count, _COLUMNS, dtype=torch.float64)
    message[: len(rows)] = torch.tensor(rows, dtype=torch.float64).view(-1, _COLUMNS)
    message[-1, _CHECKSUM], message[-1, _NEGATED_CHECKSUM] = layout, -layout
    return message


def _row_for(history: Tensor | None) -> list[float]:
    if history is None:  # This row agrees with any length, and with a history of zeros.
        return [0, 0, 0, 0, 0, -math.inf, 0]
    values, length = history.numpy(), _history.length_of(history)
    past = values[:, 1:]
    checksum = zlib.crc32(past.tobytes()) if past.any() else 0
    pending = [_ONLY_ZEROS if math.copysign(1, x) < 0 else x for x in values[:, 0].tolist()]
    return [*pending, length, checksum, -length, -checksum]


def _check_agreement(slots: list[_Slot], rows: list[list[float]]) -> None:
    if rows[-1][_CHECKSUM] != -rows[-1][_NEGATED_CHECKSUM]:
        raise RuntimeError(
            f"reduce_amax: the ranks have different converted layers (this one has {len(slots)} "
            "that can hold a history); convert the same layers on every rank"
        )
    for slot, row in zip(slots, rows, strict=False):
        if row[_LENGTH] and row[_LENGTH] != -row[_NEGATED_LENGTH]:
            raise RuntimeError(
                f"reduce_amax: layer '{slot.path}' has amax_history_len {-row[_NEGATED_LENGTH]:.0f}"
                f" on one rank and {row[_LENGTH]:.0f} on another; use one recipe on every rank"
            )


def _take_maximum(values: Tensor, group: Group, timeout: float | None) -> None:
    members: Any = dist.group.WORLD if group is None else group
    options: Any = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    if timeout is not None:
        options.timeout = datetime.timedelta(seconds=timeout)
    try:
        members.allreduce([values], options).wait()
    except RuntimeError as error:
        raise RuntimeError(
            "reduce_amax did not hear from every rank: one has ended, or did not call it at "
            f"this step. {error}"
        ) from error
