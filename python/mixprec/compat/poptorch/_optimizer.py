"""What PopTorch's optimizers share: updates and moments in fp32, whatever holds the weights."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from mixprec._core.checks import check_between
from mixprec._optim.optimizer import parameters_of
from mixprec._torch.optim import without_hooks

Group = dict[str, Any]

_UNSUPPORTED = ("amsgrad", "maximize", "differentiable")
_KERNEL_CHOICES = ("foreach", "fused", "capturable")


class VariableAttributes:
    """PopTorch compiles constant attributes into its graph. Here every one may still change."""

    def __init__(self, variable: Iterable[str], allowed: Iterable[str]) -> None:
        self._variable, self._allowed = set(variable), sorted(allowed)

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable

    def markAsConstant(self, attr: str) -> None:
        self._variable.discard(self._known(attr))

    def markAsVariable(self, attr: str) -> None:
        self._variable.add(self._known(attr))

    def _known(self, attr: str) -> str:
        if attr not in self._allowed:
            raise AssertionError(f"attr must be one of {self._allowed}, got {attr!r}")
        return attr


class Optimizer(torch.optim.Optimizer):
    """It goes before the torch class, whose constructor checks the options that they share."""

    # PopTorch's own options, with their defaults: those of the optimizer, and those of a group.
    _ATTRIBUTES: ClassVar[dict[str, Any]]
    _GROUP_OPTIONS: ClassVar[dict[str, Any]] = {}

    _mp_takes_fp32_gradients = True
    loss_scaling: float
    max_grad_norm = math.inf

    def _set_up(self, arguments: dict[str, Any]) -> None:
        """``arguments`` are the constructor's. None stands for the default."""
        given = {name: x for name, x in arguments.items() if x is not None and x is not self}
        _check_supported(given)
        own = {name: given.get(name, x) for name, x in self._ATTRIBUTES.items()}
        check_between("loss_scaling", own["loss_scaling"], 0, math.inf)
        if not own.get("max_grad_norm", 1) > 0:
            raise ValueError(f"max_grad_norm must be positive, got {own['max_grad_norm']!r}")
        for name, dtype in own.items():
            if name.endswith("accum_type") and dtype not in (torch.float16, torch.float32):
                raise AssertionError(f"{name} must be torch.float16 or float32, got {dtype!r}")
        ours = {*own, *self._GROUP_OPTIONS, *_KERNEL_CHOICES, *_UNSUPPORTED}
        self._set_up_groups(**{name: x for name, x in given.items() if name not in ours})
        for name, default in self._GROUP_OPTIONS.items():
            for group in (self.defaults, *self.param_groups):
                group.setdefault(name, given.get(name, default))
        vars(self).update(own)
        self.variable_attrs = VariableAttributes(given, [*self.defaults, "loss_scaling"])

    def _set_up_groups(self, params: Any, **options: Any) -> None:
        super().__init__(params, **options)

    def _update(self, weight: Tensor, gradient: Tensor, state: Group, group: Group) -> None:
        """Changes ``weight`` and ``state``. All tensors have at least 32 bits."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """It divides by no ``loss_scaling``: a training model both applies and removes that."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            _check_supported(group)
        work = [
            (parameter, parameter.grad.to_dense(), group)
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        factor = self._clipping_factor([gradient for _, gradient, _ in work])
        for parameter, gradient, group in work:
            weight, gradient = _widened(parameter), _widened(gradient)
            state = {name: _widened(x) for name, x in self.state[parameter].items()}
            self._update(weight, gradient if factor == 1 else gradient * factor, state, group)
            self.state[parameter].update(state)
            if weight is not parameter:
                parameter.copy_(weight)
        return loss

    def _clipping_factor(self, gradients: list[Tensor]) -> float:
        if self.max_grad_norm == math.inf:
            return 1.0
        norm = math.hypot(*(float(torch.linalg.vector_norm(_widened(x))) for x in gradients))
        return self.max_grad_norm / max(self.max_grad_norm, norm)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("ipu_state") is not None:
            raise NotImplementedError("mixprec cannot read an optimizer's state from an IPU")
        super().load_state_dict(state_dict)
        # torch has rounded the moments to their parameter's dtype.
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        for number, parameter in zip(numbers, parameters_of(self), strict=True):
            for name, x in state_dict["state"].get(number, {}).items():
                if isinstance(x, Tensor):
                    self.state[parameter][name] = x.clone()

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in (*self._ATTRIBUTES, "variable_attrs")}
        return super().__getstate__() | own


def stock_update(kind: Any, weight: Tensor, gradient: Tensor, state: Group, group: Group) -> None:
    """A step of torch's optimizer ``kind``, on this weight alone."""
    weight = weight.detach()
    weight.grad = gradient
    stock = kind([weight])
    stock.param_groups[0].update(group, params=[weight], **dict.fromkeys(_KERNEL_CHOICES, False))
    stock.state[weight] = state
    without_hooks(kind.step)(stock)


def _widened(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.itemsize < 4 else x


def _check_supported(options: Group) -> None:
    if asked := [name for name in _UNSUPPORTED if options.get(name)]:
        raise ValueError(f"as on an IPU, {asked[0]}=True is not supported")
