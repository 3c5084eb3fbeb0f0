"""Loss scaling."""

import math
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from mixprec._core.checks import check_between, check_count
from mixprec._core.commits import commit
from mixprec._optim.masters import cast_gradient_to_fp32
from mixprec._optim.optimizer import MasterOptimizer, parameters_of, takes_fp32_gradient
from mixprec._torch.scaler import StepRecord, overflow_flags, scale_and_good_steps, step_records

_LARGEST_USABLE_SCALE = 2.0**126  # Beyond it, the reciprocal is subnormal.
# A field of a StepRecord while `step` runs, by which a second call finishes an interrupted one.
# It holds the optimizer's count of earlier steps, or None once this step has been taken.
_UNFINISHED = "unfinished"


class GradScaler(torch.amp.GradScaler):
    """``torch.amp.GradScaler`` for the CPU, which also takes fp16 gradients.

    The scale backs off after ``backoff_interval`` overflowing steps in a row. With
    ``dynamic=False`` it stays fixed, and ``update`` is optional. A step with a non-finite
    gradient never reaches the optimizer.
    """

    def __init__(
        self,
        device: str = "cpu",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        backoff_interval: int = 1,
        dynamic: bool = True,
    ) -> None:
        if str(device) != "cpu":
            raise ValueError(f"device must be 'cpu', got {device!r}")
        check_between("init_scale", init_scale, 0, math.inf)
        check_between("growth_factor", growth_factor, 1, math.inf)
        check_between("backoff_factor", backoff_factor, 0, 1)
        check_count("growth_interval", growth_interval)
        check_count("backoff_interval", backoff_interval)
        super().__init__(
            "cpu", float(init_scale), growth_factor, backoff_factor, growth_interval, enabled
        )
        self._backoff_interval = backoff_interval
        self._backoff_tracker = 0
        self._dynamic = dynamic

    def scale(self, outputs: Any) -> Any:
        if self.is_enabled():  # New gradients follow, so an interrupted step has been given up.
            records = step_records(self)
            for key in [key for key, fields in records.items() if _UNFINISHED in fields]:
                del records[key]
        return super().scale(outputs)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides all of the gradients by the scale or none, and notes whether they are finite."""
        if not self.is_enabled():
            return
        scale, _ = scale_and_good_steps(self, "unscale_")
        record = StepRecord(self, optimizer)
        if record.stage is not OptState.READY:
            super().unscale_(optimizer)  # It raises torch's error for calls out of order.
        commit(*record.prepare_unscale(_gradients_of(optimizer), scale))

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscales the gradients if that is still to do, and steps unless one is not finite."""
        if not self.is_enabled():
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError("a closure's gradients cannot be unscaled: step without a closure")
        record = StepRecord(self, optimizer)
        if record.stage is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")
        taken = optimizer._mp_plan.steps if isinstance(optimizer, MasterOptimizer) else 0
        is_due, result = record.fields.setdefault(_UNFINISHED, taken) == taken, None
        if record.stage is OptState.READY:
            self.unscale_(optimizer)
        # torch would leave the skipping to a fused optimizer, which creates state and runs hooks.
        is_finite = not any(overflow_flags(record.fields))
        if is_due and is_finite and self.get_scale() <= _LARGEST_USABLE_SCALE:
            result, record.fields[_UNFINISHED] = optimizer.step(*args, **kwargs), None
        stage = OptState.STEPPED if self._dynamic else OptState.READY
        commit(record.prepare_stage(stage), partial(record.fields.pop, _UNFINISHED))
        return result

    def minimize(self, optimizer: Optimizer, scaled_loss: Tensor | None = None) -> Any:
        """``step`` and then ``update``. It neither runs backward nor clears the gradients."""
        if not self.is_enabled():
            return self.step(optimizer)
        record = StepRecord(self, optimizer)
        resumes = record.stage is OptState.STEPPED and _UNFINISHED in record.fields
        try:
            result = None if resumes else self.step(optimizer)
            self.update()
        except BaseException:
            if record.stage is OptState.STEPPED:
                record.fields[_UNFINISHED] = None
            raise
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends a step. An overflow in any of the optimizers counts."""
        if not self.is_enabled():
            return
        if new_scale is not None:
            check_between("new_scale", float(new_scale), 0, math.inf)
            super().update(float(new_scale))
            return
        if not self._dynamic:
            step_records(self).clear()
            return
        flags = [x for fields in step_records(self).values() for x in overflow_flags(fields)]
        if not flags:
            raise RuntimeError("update() needs a step() with gradients since the last one")
        self._count_step(overflowed=any(flags))

    def state_dict(self) -> dict[str, Any]:
        own = {
            "backoff_interval": self._backoff_interval,
            "_backoff_tracker": self._backoff_tracker,
            "dynamic": self._dynamic,
        }
        return super().state_dict() | own if self.is_enabled() else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of torch's scaler too."""
        if self.is_enabled() and state_dict:
            needed = torch.amp.GradScaler.state_dict(self).keys()
            if missing := sorted(needed - state_dict.keys()):
                raise ValueError(f"state_dict lacks {missing}")
        super().load_state_dict(state_dict)
        self._backoff_interval = state_dict.get("backoff_interval", self._backoff_interval)
        self._backoff_tracker = state_dict.get("_backoff_tracker", 0)
        self._dynamic = state_dict.get("dynamic", self._dynamic)

    def _count_step(self, overflowed: bool) -> None:
        scale, growth_tracker = scale_and_good_steps(self, "update")
        good = 0 if overflowed else int(growth_tracker) + 1
        bad = self._backoff_tracker + 1 if overflowed else 0
        new_scale = scale
        if good >= self.get_growth_interval():
            good, new_scale = 0, scale * self.get_growth_factor()
        if bad >= self._backoff_interval:
            bad, new_scale = 0, scale * self.get_backoff_factor()
        if not 1 / _LARGEST_USABLE_SCALE <= new_scale.item() <= _LARGEST_USABLE_SCALE:
            warnings.warn(
                "the loss scale has left the range of fp32, so steps are being skipped; "
                "set it again with update(new_scale)",
                RuntimeWarning,
                stacklevel=3,
            )
        commit(
            partial(scale.copy_, new_scale),
            partial(growth_tracker.fill_, good),
            partial(setattr, self, "_backoff_tracker", bad),
            step_records(self).clear,
        )


def _gradients_of(optimizer: Optimizer) -> list[Tensor]:
    """Its gradients, in a form that is safe to unscale in place."""
    gradients = []
    for parameter in parameters_of(optimizer):
        # In fp16, unscaling would flush the small gradients that scaling has just saved.
        if parameter.dtype == torch.float16 and takes_fp32_gradient(optimizer, parameter):
            cast_gradient_to_fp32(parameter)
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse and gradient.dtype == torch.float16:  # Adding repeats may overflow.
            gradient = parameter.grad = gradient.coalesce()
        gradients.append(gradient)
    return gradients
