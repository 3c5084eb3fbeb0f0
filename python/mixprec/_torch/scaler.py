"""The state of a ``torch.amp.GradScaler`` that has no public getter or setter."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from mixprec._torch.lookup import private, unsupported

_unscale = private("torch:_amp_foreach_non_finite_check_and_unscale_", "loss scaling")


def step_records(scaler: GradScaler) -> dict[int, dict[str, Any]]:
    """A ``StepRecord``'s fields for each optimizer seen since the last ``update``."""
    return scaler._per_optimizer_states


def overflow_flags(fields: dict[str, Any]) -> list[Tensor]:
    """Nonzero where a gradient is not finite. Empty until some gradient has been unscaled."""
    return list(fields["found_inf_per_device"].values())


class StepRecord:
    """How far a scaler has come with one optimizer since its last ``update``."""

    def __init__(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        self._scaler, self._key = scaler, id(optimizer)
        self.fields = step_records(scaler)[self._key]

    @property
    def stage(self) -> OptState:
        return self.fields["stage"]

    def prepare_stage(self, stage: OptState) -> Callable[[], object]:
        return partial(self.fields.update, stage=stage)

    def prepare_unscale(self, gradients: list[Tensor], scale: Tensor) -> list[Callable[[], object]]:
        """Built-in calls that divide the gradients in place, and record any overflow here."""
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for gradient in gradients:
            values = gradient._values() if gradient.is_sparse else gradient
            by_dtype.setdefault(values.dtype, []).append(values.detach())
        found, inverse = torch.zeros((), dtype=torch.float32), scale.double().reciprocal().float()
        # torch checks before it multiplies, so a factor above 1 needs a second check afterwards.
        factors = [inverse, torch.ones_like(inverse)] if inverse > 1 else [inverse]
        flags = {found.device: found} if gradients else {}
        return [
            *(partial(_unscale, x, found, factor) for factor in factors for x in by_dtype.values()),
            partial(self.fields.update, found_inf_per_device=flags, stage=OptState.UNSCALED),
        ]

    def forget(self) -> None:
        """The scaler takes the optimizer's gradients as scaled again."""
        step_records(self._scaler).pop(self._key, None)

    def restore(self) -> None:
        """Gives the record back to the scaler, after ``forget`` or ``update``."""
        step_records(self._scaler)[self._key] = self.fields


def scale_and_good_steps(scaler: GradScaler, caller: str) -> tuple[Tensor, Tensor]:
    """The scaler's own two tensors. It raises, naming ``caller``, if no loss was ever scaled."""
    return scaler._check_scale_growth_tracker(caller)


def initial_scale(scaler: GradScaler) -> float:
    return scaler._init_scale


def reset_scale(scaler: GradScaler, scale: float) -> None:
    """Sets the initial scale and the present one, even while the scaler is disabled."""
    if scaler._scale is not None:
        scaler._scale.fill_(scale)
    scaler._init_scale = scale


def disable_scaler(scaler: GradScaler) -> None:
    """It keeps its settings, which a scaler constructed with ``enabled=False`` lacks."""
    scaler._enabled = False
    if scaler.is_enabled():
        raise unsupported("a disabled Paddle scaler", "GradScaler ignores its _enabled")
