"""``poptorch.optim``: its signatures, and the updates that an IPU makes."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from mixprec._core.checks import check_between
from mixprec.compat.poptorch._optimizer import Group, Optimizer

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


def _decayed(x: Tensor, weight: Tensor, group: Group) -> Tensor:
    return x.add(weight, alpha=group["weight_decay"]) if group["weight_decay"] else x


def _adam_direction(gradient: Tensor, state: Group, group: Group, corrected: bool) -> Tensor:
    beta1, beta2 = group["betas"]
    state["step"] = state.get("step", torch.tensor(0.0)) + 1
    mean = _moment(state, "exp_avg", gradient).lerp_(gradient, 1 - beta1)
    squares = _moment(state, "exp_avg_sq", gradient)
    squares.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    first, second = (
        1 - beta ** float(state["step"]) if corrected else 1 for beta in (beta1, beta2)
    )
    return (mean / first).div_((squares / second).sqrt_().add_(group["eps"]))


class SGD(Optimizer, torch.optim.SGD):
    """Unlike torch's, it also dampens the first step, and steps without momentum."""

    _ATTRIBUTES: ClassVar = _SHARED | {
        "use_combined_accum": False,
        "velocity_accum_type": torch.float32,
        "max_grad_norm": math.inf,
    }
    _GROUP_OPTIONS: ClassVar = {"velocity_scaling": 1.0}
    use_combined_accum: bool
    velocity_accum_type: torch.dtype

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
        gradient, share = _decayed(gradient, weight, group), 1 - group["dampening"]
        if momentum := group["momentum"]:
            velocity = _moment(state, "momentum_buffer", weight)
            velocity.mul_(momentum / state.get("velocity_scale", 1)).add_(gradient, alpha=share)
            state["velocity_scale"], share = 1, 1
            gradient = gradient.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        weight.sub_(gradient, alpha=group["lr"] * share)

    def _store(self, state: Group, parameter: Tensor, group: Group) -> None:
        """A scale keeps an fp16 velocity from underflowing. In fp32 it would change nothing."""
        dtype, scale = self.velocity_accum_type, self.loss_scaling
        if self.use_combined_accum:
            dtype, scale = parameter.dtype, group.get("velocity_scaling", 1)
        if group["momentum"] and dtype == torch.float16:
            velocity = (state["momentum_buffer"] * scale).half()
            state.update(momentum_buffer=velocity, velocity_scale=scale)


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
        direction = _adam_direction(_decayed(gradient, weight, group), state, group, True)
        weight.sub_(direction, alpha=group["lr"])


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
        direction = _adam_direction(gradient, state, group, self.bias_correction)
        weight.sub_(_decayed(direction, weight, group), alpha=group["lr"])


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

    def _set_up_groups(self, params: Any, **options: Any) -> None:
        checked = torch.optim.AdamW([torch.zeros(1)], **options).defaults  # It has the same ones.
        names = "lr", "betas", "eps", "weight_decay"
        torch.optim.Optimizer.__init__(self, params, {name: checked[name] for name in names})

    def _update(self, weight: Tensor, gradient: Tensor, state: Group, group: Group) -> None:
        direction = _adam_direction(gradient, state, group, self.bias_correction)
        direction = _decayed(direction, weight, group)
        wanted, length = (
            min(float(weight.norm()), group["max_weight_norm"]),
            float(direction.norm()),
        )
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
        gradient, is_tf = _decayed(gradient, weight, group), self.use_tf_variant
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
