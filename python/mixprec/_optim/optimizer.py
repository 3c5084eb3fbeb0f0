"""What an optimizer gains from ``master_weights``: it becomes a subclass of its own class."""

import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import fused, general
from .masters import Master
from .rounding import noise_for
from .wrappers import follow_later_wrappers, is_distributed, refuse_sharded

# Not part of a Plan, which is pickled with its optimizer.
models_of: weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[torch.nn.Module]]
models_of = weakref.WeakKeyDictionary()


@dataclass
class Plan:
    seed: int
    fused: bool
    # Of the model's parameters. A master starts once the optimizer trains its parameter.
    masters: dict[Tensor, Master] = field(default_factory=dict)
    names: dict[Tensor, str] = field(default_factory=dict)
    left_alone: dict[Tensor, str] = field(default_factory=dict)  # and why


class MasterOptimizer(Optimizer):
    _plan: Plan
    _stock_class: Any

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._step(closure, args, kwargs)

    @torch._disable_dynamo
    def _step(self, closure: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A later fully_shard takes the parameters away, and they get no more gradients.
        if is_distributed() and any(p.grad is None for _, p in self._parameters()):
            for model in models_of.get(self, ()):
                refuse_sharded(model)
        stock_step = self._stock_class.step
        if getattr(stock_step, "hooked", False):  # The hooks already run around this step.
            stock_step = stock_step.__wrapped__

        def own_step(closure: Any) -> Any:
            first = () if closure is None and not args else (closure,)
            return stock_step(self, *first, *args, **kwargs)

        rule = fused.RULES.get(self._stock_class)
        if rule is None or args or kwargs:
            return general.step(self, own_step, closure, list(self._jobs()), ())

        # These optimizers call the closure once, first, and skip what has no gradient.
        with torch.enable_grad():
            loss = None if closure is None else closure()
        fast: list[fused.Job] = []
        slow: list[fused.Job] = []
        parameters = self._parameters()
        repeated = _has_repeats(parameters)
        for job in self._jobs():
            if job.master.parameter.grad is not None:
                (slow if self._obstacle(job.master, job.group, repeated) else fast).append(job)
        if len(fast) < len([p for _, p in parameters if p.grad is not None]):
            general.step(self, own_step, None, slow, {job.master.parameter for job in fast})
        if fast:
            fused.step(self, rule, fast)
        return loss

    def update_paths(self) -> dict[str, str]:
        """For each parameter, by name: "fused", "general: why" or "stock: why"."""
        plan, repeated, paths = self._plan, _has_repeats(self._parameters()), {}
        for index, (group, parameter) in enumerate(self._parameters()):
            master = plan.masters.get(parameter)
            if master is not None and master.is_live():
                why = self._obstacle(master, group, repeated)
                path = "fused" if why is None else f"general: {why}"
            elif master is None:
                path = f"stock: {plan.left_alone.get(parameter, 'it is not in the model')}"
            elif master.started:
                path = f"stock: it has been changed to {parameter.dtype} on {parameter.device}"
            else:
                path = "stock: it was frozen, or joined later in a distributed run"
            paths[plan.names.get(parameter, f"parameter {index}")] = path
        return paths

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        # A change of dtype would silently end DistributedDataParallel's averaging.
        self._start_masters(self.param_groups[-1], may_cast=not is_distributed())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch casts state to its parameter's dtype. Only that part sees the stand-ins, not the
        # user's hooks.
        live = [p for p, master in self._plan.masters.items() if master.is_live()]
        stand_ins = {p: torch.empty((), dtype=torch.float32).expand(p.shape) for p in live}
        substitution = general.Substitution(self, stand_ins)
        with (
            self.register_load_state_dict_pre_hook(lambda *_: substitution.apply()),
            self.register_load_state_dict_post_hook(lambda _: substitution.undo(), prepend=True),
        ):
            try:
                super().load_state_dict(state_dict)
            finally:
                substitution.undo()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Another process cannot import a generated class, but it can generate it again.
        return _new, (self._stock_class,), {**self.__getstate__(), "_plan": self._plan}

    def _start_masters(self, group: dict[str, Any], may_cast: bool) -> None:
        for parameter in group["params"]:
            master = self._plan.masters.get(parameter)
            if master is None:
                continue
            is_narrow = parameter.dtype == master.storage.dtype
            if not master.is_live() and (is_narrow or (may_cast and parameter.requires_grad)):
                master.start()
            if master.is_live() and parameter in self.state:
                self.state[parameter] = _widened(self.state[parameter])

    def _parameters(self) -> list[tuple[dict[str, Any], Tensor]]:
        return [(group, p) for group in self.param_groups for p in group["params"]]

    def _jobs(self) -> Iterator[fused.Job]:
        """One for each live master. It counts a step of stochastic rounding."""
        first, counted = self.param_groups[0], False
        for index, (group, parameter) in enumerate(self._parameters()):
            master = self._plan.masters.get(parameter)
            if master is None or not master.is_live():
                continue
            noise = 0
            if master.storage.stochastic_rounding:
                if not counted:  # In a group, these two reach the optimizer's checkpoint.
                    first.setdefault("rounding_seed", self._plan.seed)
                    first["rounding_step"], counted = first.get("rounding_step", 0) + 1, True
                noise = noise_for(first["rounding_seed"], first["rounding_step"], index)
            yield fused.Job(master, group, noise)

    def _obstacle(self, master: Master, group: dict[str, Any], repeated: bool) -> str | None:
        if not self._plan.fused:
            return "fused=False was given"
        if self._stock_class not in fused.RULES:
            return f"{self._stock_class.__name__} has no fused update"
        if group.get("capturable"):
            return "the group is capturable"
        return "a parameter is listed twice" if repeated else fused.obstacle(master)


def _has_repeats(parameters: list[tuple[Any, Tensor]]) -> bool:
    return len({id(p) for _, p in parameters}) < len(parameters)


def _widened(state: Any) -> Any:
    if isinstance(state, Tensor):
        return state.float() if state.dtype in (torch.bfloat16, torch.float16) else state
    if type(state) is dict:
        return {key: _widened(value) for key, value in state.items()}
    return list(map(_widened, state)) if type(state) is list else state


@functools.cache
def _subclass(stock: type) -> Any:
    namespace = {"__module__": __name__, "_stock_class": stock}
    return type(stock.__name__, (MasterOptimizer, stock), namespace)


def _new(stock: type) -> Optimizer:
    follow_later_wrappers()  # This may be a new process.
    return object.__new__(_subclass(stock))


def adopt(optimizer: Any, plan: Plan) -> None:
    if not isinstance(optimizer, MasterOptimizer):
        stock: type = type(optimizer)
        optimizer.__class__ = _subclass(stock)
        optimizer._patch_step_function()
        if "step" in vars(optimizer):
            _rewrap_for_scheduler(optimizer)
    optimizer._plan = plan
    # torch's fused optimizers offer to unscale gradients for a GradScaler, and our kernels do not.
    optimizer._step_supports_amp_scaling = False
    for group in optimizer.param_groups:
        optimizer._start_masters(group, may_cast=True)


def _rewrap_for_scheduler(optimizer: Any) -> None:
    """A scheduler watches for steps through a wrapper, which holds the old class's method."""
    reference = weakref.ref(optimizer)

    @functools.wraps(type(optimizer).step)
    def step(*args: Any, **kwargs: Any) -> Any:
        watched: Any = reference()
        watched._opt_called = True
        return type(watched).step(watched, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    optimizer.step = step
