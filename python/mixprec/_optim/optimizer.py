"""What an optimizer gains from ``master_weights``: it becomes a subclass of its own class."""

import functools
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mixprec._core.commits import Action, commit, finish
from mixprec._optim import fused, general
from mixprec._optim.masters import Master, is_distributed, unhandled
from mixprec._optim.rounding import noise_for
from mixprec._optim.tensors import connect
from mixprec._optim.wrappers import follow_later_wrappers, refuse_sharded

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
    steps: int = 0  # It tells a scaler whether an interrupted step took place.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for master in self.masters.values():
            master.note_training()
            connect(master)


class MasterOptimizer(Optimizer):
    _mp_plan: Plan
    _mp_stock_class: Any

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._mp_step(closure, args, kwargs)

    @torch._disable_dynamo
    def _mp_step(self, closure: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A later fully_shard takes the parameters away, and they get no more gradients.
        if is_distributed() and any(p.grad is None for _, p in self._mp_parameters()):
            for model in models_of.get(self, ()):
                refuse_sharded(model)
        stock_step = self._mp_stock_class.step
        if getattr(stock_step, "hooked", False):  # The hooks already run around this step.
            stock_step = stock_step.__wrapped__

        def own_step(closure: Any) -> Any:
            first = () if closure is None and not args else (closure,)
            return stock_step(self, *first, *args, **kwargs)

        rule = fused.RULES.get(self._mp_stock_class)
        if rule is None or args or kwargs:
            jobs, count = self._mp_jobs()
            return general.step(self, own_step, closure, jobs, (), count)

        # These optimizers call the closure once, first, and skip what has no gradient.
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # Trained parameters have no handler, and torch spends time on finding that out.
        slow, hidden, rest = unhandled(self._mp_prepare, rule)
        if hidden is None:
            unhandled(finish, rest)
        else:
            general.step(self, own_step, None, slow, hidden, rest)
        return loss

    def _mp_prepare(self, rule: fused.Rule) -> tuple[list[fused.Job], set[int] | None, Action]:
        """Returns what is left for the optimizer's own step, the ids of the parameters to hide
        from it or None if it has no work, and the fused step."""
        fast: list[fused.Job] = []
        slow: list[fused.Job] = []
        held = [p for group in self.param_groups for p in group["params"]]
        repeated = _has_repeats(held)
        jobs, count = self._mp_jobs()
        obstacles = {id(group): self._mp_obstacle(group, repeated) for group in self.param_groups}
        for job in jobs:
            parameter = job.master.parameter
            if (gradient := parameter.grad) is not None:
                why = obstacles[id(job.group)] or fused.obstacle(parameter, gradient)
                (slow if why else fast).append(job)
        rest = _in_turn([fused.prepare(self, rule, fast), count]) if fast else count
        if len(fast) == len(held):
            return slow, None, rest
        hidden = {id(job.master.parameter) for job in fast}
        has_work = any(p.grad is not None for p in held if id(p) not in hidden)
        return slow, hidden if has_work else None, rest

    def update_paths(self) -> dict[str, str]:
        """For each parameter, by name: "fused", "general: why" or "stock: why"."""
        plan, repeated, paths = (
            self._mp_plan,
            _has_repeats([p for _, p in self._mp_parameters()]),
            {},
        )
        for index, (group, parameter) in enumerate(self._mp_parameters()):
            master = plan.masters.get(parameter)
            if master is not None and master.is_live():
                why = self._mp_obstacle(group, repeated) or fused.obstacle(
                    parameter, parameter.grad
                )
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
        count = len(self.param_groups)
        try:
            super().add_param_group(param_group)
            # A change of dtype would silently end DistributedDataParallel's averaging.
            added, may_cast = self.param_groups[count:], not is_distributed()
            finish(_prepare_masters(self, self._mp_plan, added, may_cast))
        except BaseException:
            del self.param_groups[count:]
            raise

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch casts state to its parameter's dtype. Only that part sees the stand-ins, not the
        # user's hooks.
        live = [p for p, master in self._mp_plan.masters.items() if master.is_live()]
        stand_ins = {p: torch.empty((), dtype=torch.float32).expand(p.shape) for p in live}
        substitution = general.Substitution(self, stand_ins)
        before, after = (
            self.register_load_state_dict_pre_hook,
            self.register_load_state_dict_post_hook,
        )
        cleanups: list[Action] = [substitution.undo]
        try:
            cleanups.append(before(lambda *_: substitution.apply()).remove)
            cleanups.append(after(lambda _: substitution.undo(), prepend=True).remove)
            super().load_state_dict(state_dict)
            _in_turn(cleanups)()
        except BaseException:
            _in_turn(cleanups)()
            raise

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Another process cannot import a generated class, but it can generate it again.
        return _new, (self._mp_stock_class,), {**self.__getstate__(), "_mp_plan": self._mp_plan}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state.get("_plan"), Plan):  # Its name in version 0.1.
            state["_mp_plan"] = state.pop("_plan")
        if "_mp_plan" in state:  # A subclass may restore only the keys that it knows.
            self._mp_plan = state["_mp_plan"]
            self._step_supports_amp_scaling = False
        super().__setstate__(state)

    def _mp_parameters(self) -> list[tuple[dict[str, Any], Tensor]]:
        return [(group, p) for group in self.param_groups for p in group["params"]]

    def _mp_jobs(self) -> tuple[list[fused.Job], Action]:
        """One for each live master, and the action that counts a step of stochastic rounding."""
        jobs, masters, first = [], self._mp_plan.masters, self.param_groups[0]
        seed = first.get("rounding_seed", self._mp_plan.seed)
        number = first.get("rounding_step", 0) + 1
        counted = {}
        for index, (group, parameter) in enumerate(self._mp_parameters()):
            master = masters.get(parameter)
            if master is None or not master.is_live():
                continue
            noise = 0
            if master.storage.stochastic_rounding:
                # In a group, these two reach the optimizer's checkpoint.
                counted = {"rounding_seed": seed, "rounding_step": number}
                noise = noise_for(seed, number, index)
            jobs.append(fused.Job(master, group, noise))
        note = partial(setattr, self._mp_plan, "steps", self._mp_plan.steps + 1)
        return jobs, partial(commit, partial(first.update, counted), note)

    def _mp_obstacle(self, group: dict[str, Any], repeated: bool) -> str | None:
        if not self._mp_plan.fused:
            return "fused=False was given"
        if self._mp_stock_class not in fused.RULES:
            return f"{self._mp_stock_class.__name__} has no fused update"
        if group.get("capturable"):
            return "the group is capturable"
        return "a parameter is listed twice" if repeated else None


def masters_in(optimizer: Optimizer) -> dict[Tensor, Master]:
    return optimizer._mp_plan.masters if isinstance(optimizer, MasterOptimizer) else {}


def _in_turn(actions: list[Action]) -> Action:
    return lambda: [action() for action in actions]


def _prepare_masters(optimizer: Optimizer, plan: Plan, groups: Any, may_cast: bool) -> Action:
    """Changes nothing. The result starts the groups' masters, and widens their state."""
    actions: list[Action] = []
    for parameter in dict.fromkeys(p for group in groups for p in group["params"]):
        master = plan.masters.get(parameter)
        if master is None:
            continue
        if not master.is_live():
            if parameter.dtype != master.storage.dtype and not (
                may_cast and parameter.requires_grad
            ):
                continue
            actions.append(master.prepare_start())
        actions += [master.note_training, partial(connect, master)]
        if parameter in optimizer.state:
            state = {parameter: _widened(optimizer.state[parameter])}
            actions.append(partial(optimizer.state.update, state))
    return _in_turn(actions)


def _has_repeats(parameters: list[Tensor]) -> bool:
    return len(set(map(id, parameters))) < len(parameters)


def _widened(state: Any) -> Any:
    if isinstance(state, Tensor):
        return state.float() if state.dtype in (torch.bfloat16, torch.float16) else state
    if type(state) is dict:
        return {key: _widened(value) for key, value in state.items()}
    return list(map(_widened, state)) if type(state) is list else state


@functools.cache
def _subclass(stock: type) -> Any:
    namespace = {"__module__": __name__, "_mp_stock_class": stock}
    return type(stock.__name__, (MasterOptimizer, stock), namespace)


def _new(stock: type) -> Optimizer:
    follow_later_wrappers()  # This may be a new process.
    return object.__new__(_subclass(stock))


def prepare_adoption(optimizer: Any, plan: Plan) -> Action:
    """Changes nothing. The result gives the optimizer its plan, and is safe to repeat."""
    kind: type = type(optimizer)
    subclass = kind if isinstance(optimizer, MasterOptimizer) else _subclass(kind)
    start_masters = _prepare_masters(optimizer, plan, optimizer.param_groups, may_cast=True)

    def adopt() -> None:
        optimizer._mp_plan = plan
        optimizer.__class__ = subclass
        optimizer._patch_step_function()
        if "step" in vars(optimizer) and subclass is not kind:
            _rewrap_for_scheduler(optimizer)
        # torch's fused optimizers offer to unscale gradients for a scaler, and our kernels do not.
        optimizer._step_supports_amp_scaling = False
        start_masters()

    return adopt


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
