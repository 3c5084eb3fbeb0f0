"""``paddle.amp.GradScaler``."""

from typing import Any

import torch

import mixprec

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


def _accessors(ours: str) -> tuple[Any, Any]:
    def get(scaler: mixprec.GradScaler) -> Any:
        return getattr(scaler, f"_{ours}")

    def put(scaler: mixprec.GradScaler, value: Any) -> None:
        setattr(scaler, f"_{ours}", get(mixprec.GradScaler(**{ours: value})))  # That checks it.
        if ours == "init_scale" and scaler._scale is not None:
            scaler._scale.fill_(value)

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
        self._enabled = enable  # Only now, so that a disabled scaler has its settings too.

    get_init_loss_scaling, set_init_loss_scaling = _accessors("init_scale")
    get_incr_ratio, set_incr_ratio = _accessors("growth_factor")
    get_decr_ratio, set_decr_ratio = _accessors("backoff_factor")
    get_incr_every_n_steps, set_incr_every_n_steps = _accessors("growth_interval")
    get_decr_every_n_nan_or_inf, set_decr_every_n_nan_or_inf = _accessors("backoff_interval")

    def is_enable(self) -> bool:
        return self.is_enabled()

    def is_use_dynamic_loss_scaling(self) -> bool:
        return self._dynamic

    def minimize(
        self, optimizer: torch.optim.Optimizer, scaled_loss: torch.Tensor | None = None
    ) -> Any:
        """Steps and updates. Returns the step's result, and each parameter with its gradient."""
        result = super().minimize(optimizer)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        return result, [(p, p.grad) for p in parameters if p.grad is not None]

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
