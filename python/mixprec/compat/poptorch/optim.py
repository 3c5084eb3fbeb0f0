"""``poptorch.optim``: its signatures, and the updates that an IPU makes."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from mixprec._core.checks import check_between
from mixprec.compat.poptorch._optimizer import Group, Optimizer, stock_update

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "RMSprop"]

_SHARED = {"loss_scaling": 1.0, "accum_type": torch.float32}
_TWO_MOMENTS = _SHARED | {
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}


def _moment(state: Group, name: str, weight: Tensor, start: float = 0.0) -> Tensor:
    if state.get(name) is None:
        state[name] = torch.full_like(weight, start)
    return state[name]


def _adamw(weight: Tensor, gradient: Tensor, state: Group, group: Group, corrected: bool) -> None:
    moments = {name: _moment(state, name, weight) for name in ("exp_avg", "exp_avg_sq")}
    done = float(state.get("step", 0))
    # After infinitely many steps, torch's bias correction is 1.
    step = torch.tensor(done if corrected else math.inf)
    stock_update(torch.optim.AdamW, weight, gradient, moments | {"step": step}, group)
    state["step"] = torch.tensor(done + 1)


class SGD(Optimizer, torch.optim.SGD):
    """Unlike torch's, it also dampens the first step, and steps without momentum."""

    _ATTRIBUTES: ClassVar = _SHARED | {
        "use_combined_accum": False,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": math.inf,
    }
    _GROUP_OPTIONS: ClassVar = {"velocity_scaling": 1.0}

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        if velocity_scaling is not None:
            check_between("velocity_scaling", velocity_scaling, 0, math.inf)
        self._set_up(locals())

    def _update(self, weight: Tensor, gradient: Tensor, state: Group, group: Group) -> None:
        if group["momentum"]:
            _moment(state, "momentum_buffer", weight)  # torch would start it undampened.
        else:
            group = group | {"lr": group["lr"] * (1 - group["dampening"])}
        stock_update(torch.optim.SGD, weight, gradient, state, group)


class Adam(Optimizer, torch.optim.Adam):
    _ATTRIBUTES: ClassVar = _TWO_MOMENTS | {"max_grad_norm": math.inf}

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._set_up(locals())

    def _update(self, weight: Tensor, gradient: Tensor, state: Group, group: Group) -> None:
        stock_update(torch.optim.Adam, weight, gradient, state, group)


class AdamW(Optimizer, torch.optim.AdamW):
    _ATTRIBUTES: ClassVar = _TWO_MOMENTS | {"max_grad_norm": math.inf, "bias_correction": True}
    bias_correction: bool

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._set_up(locals())

    def _update(self, weight: Tensor, gradient: Tensor, state: Group, group: Group) -> None:
        _adamw(weight, gradient, state, group, self.bias_correction)


class LAMB(Optimizer):
    """AdamW, with each tensor's step as long as ``lr`` x min(its norm, ``max_weight_norm``)."""

    _ATTRIBUTES: ClassVar = _TWO_MOMENTS | {"bias_correction": True}
    _GROUP_OPTIONS: ClassVar = {"max_weight_norm": 65500.0}
    bias_correction: bool

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
    ) -> None:
        if max_weight_norm is not None and not max_weight_norm >= 0:
            raise ValueError(f"max_weight_norm must not be negative, got {max_weight_norm!r}")
        self._set_up(locals())

    @property
    def max_weight_norm(self) -> float:
        return self.defaults["max_weight_norm"]

    @max_weight_norm.setter
    def max_weight_norm(self, value: float) -> None:
        for group in (self.defaults, *self.param_groups):
            group["max_weight_norm"] = value

    def _set_up_groups(self, params: Any, **options: Any) -> None:
        checked = torch.optim.AdamW([torch.zeros(1)], **options).defaults  # It has the same ones.
        names = "lr", "betas", "eps", "weight_decay"
        torch.optim.Optimizer.__init__(self, params, {name: checked[name] for name in names})

    def _update(self, weight: Tensor, gradient: Tensor, state: Group, group: Group) -> None:
        direction = weight * group["weight_decay"]  # A rate of -1 adds Adam's direction to it.
        adding = group | {"lr": -1, "weight_decay": 0}
        _adamw(direction, gradient, state, adding, self.bias_correction)
        wanted = min(float(weight.norm()), group["max_weight_norm"])
        length = float(direction.norm())
        weight.sub_(direction, alpha=group["lr"] * (wanted / length if wanted and length else 1))


class RMSprop(Optimizer, torch.optim.RMSprop):
    """TensorFlow's variant starts from ones, has ``eps`` under the root, and ``lr`` in momentum."""

    _ATTRIBUTES: ClassVar = _TWO_MOMENTS | {"use_tf_variant": False}
    use_tf_variant: bool

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        use_tf_variant: bool | None = None,
    ) -> None:
        self._set_up(locals())

    def _update(self, weight: Tensor, gradient: Tensor, state: Group, group: Group) -> None:
        gradient, is_tf = gradient.add(weight, alpha=group["weight_decay"]), self.use_tf_variant
        alpha, eps, lr = group["alpha"], group["eps"], group["lr"]
        state["step"] = state.get("step", torch.tensor(0.0)) + 1  # torch's loader needs it.
        variance = _moment(state, "square_avg", weight, float(is_tf))
        variance.mul_(alpha).addcmul_(gradient, gradient, value=1 - alpha)
        if group["centered"]:
            mean = _moment(state, "grad_avg", weight).lerp_(gradient, 1 - alpha)
            variance = variance - mean * mean
        direction = gradient / ((variance + eps).sqrt_() if is_tf else variance.sqrt().add_(eps))
        if momentum := group["momentum"]:
            inside, lr = (lr, 1) if is_tf else (1, lr)
            velocity = _moment(state, "momentum_buffer", weight)
            direction = velocity.mul_(momentum).add_(direction, alpha=inside)
        weight.sub_(direction, alpha=lr)
