"""Loss scaling."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from .._value_checks import check_between, check_count
from .masters import widen_gradient
from .optimizer import MasterOptimizer

_LARGEST_USABLE_SCALE = 2.0**126  # Beyond it, the reciprocal is subnormal.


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

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscales the gradients if that is still to do, and steps unless one is not finite."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError("a closure's gradients cannot be unscaled: step without a closure")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")
        if state["stage"] is OptState.READY:
            self.unscale_(optimizer)
        result = None
        # torch leaves the skipping to a fused optimizer, which creates state and runs hooks.
        if self.get_scale() <= _LARGEST_USABLE_SCALE:
            result = self._maybe_opt_step(optimizer, state, *args, **kwargs)
        state["stage"] = OptState.STEPPED if self._dynamic else OptState.READY
        return result

    def minimize(self, optimizer: Optimizer, scaled_loss: Tensor | None = None) -> Any:
        """``step`` and then ``update``. It neither runs backward nor clears the gradients."""
        result = self.step(optimizer)
        self.update()
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends a step. An overflow in any of the optimizers counts."""
        if not self._enabled:
            return
        if new_scale is not None:
            check_between("new_scale", float(new_scale), 0, math.inf)
            super().update(float(new_scale))
            return
        if self._dynamic:
            states = self._per_optimizer_states.values()
            flags = [flag for state in states for flag in state["found_inf_per_device"].values()]
            if not flags:
                raise RuntimeError("update() needs a step() with gradients since the last one")
            self._count_step(overflowed=any(flags))
        self._per_optimizer_states.clear()

    def state_dict(self) -> dict[str, Any]:
        own = {
            "backoff_interval": self._backoff_interval,
            "_backoff_tracker": self._backoff_tracker,
            "dynamic": self._dynamic,
        }
        return super().state_dict() | own if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state of torch's scaler too."""
        if self._enabled and state_dict:
            needed = torch.amp.GradScaler.state_dict(self).keys()
            if missing := sorted(needed - state_dict.keys()):
                raise ValueError(f"state_dict lacks {missing}")
        super().load_state_dict(state_dict)
        self._backoff_interval = state_dict.get("backoff_interval", self._backoff_interval)
        self._backoff_tracker = state_dict.get("_backoff_tracker", 0)
        self._dynamic = state_dict.get("dynamic", self._dynamic)

    def _count_step(self, overflowed: bool) -> None:
        scale, growth_tracker = self._check_scale_growth_tracker("update")
        good = 0 if overflowed else int(growth_tracker) + 1
        bad = self._backoff_tracker + 1 if overflowed else 0
        if good >= self._growth_interval:
            good = 0
            scale.mul_(self._growth_factor)
        if bad >= self._backoff_interval:
            bad = 0
            scale.mul_(self._backoff_factor)
        growth_tracker.fill_(good)
        self._backoff_tracker = bad
        if not 1 / _LARGEST_USABLE_SCALE <= scale.item() <= _LARGEST_USABLE_SCALE:
            warnings.warn(
                "the loss scale has left the range of fp32, so steps are being skipped; "
                "set it again with update(new_scale)",
                RuntimeWarning,
                stacklevel=3,
            )

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        # In fp16, unscaling would flush the small gradients that scaling has just saved.
        if isinstance(optimizer, MasterOptimizer):
            for _, parameter in optimizer._parameters():
                master = optimizer._plan.masters.get(parameter)
                if master is not None and master.is_live() and parameter.dtype == torch.float16:
                    widen_gradient(parameter)
        found = super()._unscale_grads_(optimizer, inv_scale, found_inf, True)
        if inv_scale > 1:  # torch checks before it multiplies, which can now overflow.
            found = super()._unscale_grads_(optimizer, torch.ones_like(inv_scale), found_inf, True)
        return found
