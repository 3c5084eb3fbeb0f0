"""``paddle.amp.GradScaler``."""

from collections.abc import Callable
from typing import Any

import torch

import mixprec
from mixprec._optim.optimizer import parameters_of
from mixprec._torch.scaler import disable_scaler, initial_scale, reset_scale

_Stock = torch.amp.GradScaler
# Paddle's keys in a state dict, and ours.
_KEYS = {
    "scale": "scale",
    "incr_ratio": "growth_factor",
    "decr_ratio": "backoff_factor",
    "incr_every_n_steps": "growth_interval",
    "decr_every_n_nan_or_inf": "backoff_interval",
    "incr_count": "_growth_tracker",
    "decr_count": "_backoff_tracker",
    "use_dynamic_loss_scaling": "dynamic",
}


def _accessors(
    argument: str, read: Callable[[Any], Any], write: Callable[[Any, Any], None]
) -> tuple[Any, Any]:
    """Paddle's getter and setter for one argument of ``mixprec.GradScaler``."""

    def get(scaler: mixprec.GradScaler) -> Any:
        return read(scaler)

    def put(scaler: mixprec.GradScaler, value: Any) -> None:
        write(scaler, read(mixprec.GradScaler(**{argument: value})))  # The constructor checks it.

    return get, put


class GradScaler(mixprec.GradScaler):
    """``mixprec.GradScaler``, with Paddle's names for its arguments and its state."""

    def __init__(
        self,
        enable: bool = True,
        init_loss_scaling: float = 2.0**16,
        incr_ratio: float = 2.0,
        decr_ratio: float = 0.5,
        incr_every_n_steps: int = 2000,
        decr_every_n_nan_or_inf: int = 1,
        use_dynamic_loss_scaling: bool = True,
    ) -> None:
        super().__init__(
            init_scale=init_loss_scaling,
            growth_factor=incr_ratio,
            backoff_factor=decr_ratio,
            growth_interval=incr_every_n_steps,
            backoff_interval=decr_every_n_nan_or_inf,
            dynamic=use_dynamic_loss_scaling,
        )
        if not enable:
            disable_scaler(self)

    get_init_loss_scaling, set_init_loss_scaling = _accessors(
        "init_scale", initial_scale, reset_scale
    )
    get_incr_ratio, set_incr_ratio = _accessors(
        "growth_factor", _Stock.get_growth_factor, _Stock.set_growth_factor
    )
    get_decr_ratio, set_decr_ratio = _accessors(
        "backoff_factor", _Stock.get_backoff_factor, _Stock.set_backoff_factor
    )
    get_incr_every_n_steps, set_incr_every_n_steps = _accessors(
        "growth_interval", _Stock.get_growth_interval, _Stock.set_growth_interval
    )
    get_decr_every_n_nan_or_inf, set_decr_every_n_nan_or_inf = _accessors(
        "backoff_interval",
        lambda scaler: scaler._backoff_interval,
        lambda scaler, value: setattr(scaler, "_backoff_interval", value),
    )

    def is_enable(self) -> bool:
        return self.is_enabled()

    def is_use_dynamic_loss_scaling(self) -> bool:
        return self._dynamic

    def minimize(
        self, optimizer: torch.optim.Optimizer, scaled_loss: torch.Tensor | None = None
    ) -> Any:
        """Steps and updates. Returns the step's result, and each parameter with its gradient."""
        result = super().minimize(optimizer)
        return result, [(p, p.grad) for p in parameters_of(optimizer) if p.grad is not None]

    def state_dict(self) -> dict[str, Any]:
        if not (ours := super().state_dict()):
            return {}
        scale = torch.tensor([ours["scale"]], dtype=torch.float32)
        return {theirs: ours[key] for theirs, key in _KEYS.items()} | {"scale": scale}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        ours = {_KEYS.get(key, key): value for key, value in state_dict.items()}
        if "scale" in ours:
            ours["scale"] = float(torch.as_tensor(ours["scale"]))
        super().load_state_dict(ours)
