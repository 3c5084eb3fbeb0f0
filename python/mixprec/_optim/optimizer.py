"""What an optimizer gains from ``master_weights``: it becomes a subclass of its own class."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mixprec._accelerate.advice import warn_after_step
from mixprec._core.commits import Action, commit, finish
from mixprec._optim import fused, general, moments
from mixprec._optim.ddp import follow_later_wrappers
from mixprec._optim.masters import Master, is_distributed
from mixprec._optim.rounding import noise_for
from mixprec._optim.tensors import connect
from mixprec._torch import optim as torch_optim
from mixprec._torch.dynamo import disable
from mixprec._torch.tensors import without_handlers


@dataclass
class Plan:
    """What ``master_weights`` has decided for an optimizer. It is pickled with that optimizer."""

    seed: int
    fused: bool
    # Of the model's parameters. A master starts once the optimizer trains its parameter.
    masters: dict[Tensor, Master] = field(default_factory=dict)
    names: dict[Tensor, str] = field(default_factory=dict)
    left_alone: dict[Tensor, str] = field(default_factory=dict)  # With the reason for each.
    steps: int = 0  # It tells a scaler whether an interrupted step took place.
    dtype: torch.dtype | None = None  # Of the trained parameters. Older pickles lack it.
    state_bits: int = 32  # They lack this too.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for master in self.masters.values():
            master.note_training()
            connect(master)


class MasterOptimizer(Optimizer):
    _mp_plan: Plan
    _mp_stock_class: Any

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        loss = self._mp_step(closure, args, kwargs)
        warn_after_step(self._mp_plan.dtype)
        return loss

    @disable
    def _mp_step(self, closure: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def own_step(closure: Any) -> Any:
            first = () if closure is None and not args else (closure,)
            # The hooks already run around our step.
            stock_step = torch_optim.without_hooks(self._mp_stock_class.step)
            return stock_step(self, *first, *args, **kwargs)

        rule = fused.RULES.get(self._mp_stock_class)
        if rule is None or args or kwargs:
            jobs, count = self._mp_jobs()
            self._mp_decode_moments(())
            return general.step(self, own_step, closure, jobs, (), count)

        # These optimizers call the closure once, first, and skip what has no gradient.
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # With handlers off, torch does not look for one at each use of a parameter.
        slow, hidden, rest = without_handlers(self._mp_prepare, rule)
        if hidden is None:
            without_handlers(finish, rest)
        else:
            self._mp_decode_moments(hidden)
            general.step(self, own_step, None, slow, hidden, rest)
        return loss

    def _mp_prepare(self, rule: fused.Rule) -> tuple[list[fused.Job], set[int] | None, Action]:
        """Divides a step between the kernel and the optimizer's own code, and changes nothing.

        Returns the jobs for the optimizer's own code, the ids of the parameters to hide from it
        (None if it has nothing to do), and the action that runs the kernel.
        """
        fast: list[fused.Job] = []
        slow: list[fused.Job] = []
        held = parameters_of(self)
        repeated = _has_repeats(held)
        jobs, count = self._mp_jobs()
        reasons = {
            id(group): self._mp_why_not_fused(group, repeated) for group in self.param_groups
        }
        for job in jobs:
            parameter = job.master.parameter
            if (gradient := parameter.grad) is not None:
                why = reasons[id(job.group)] or fused.why_not(parameter, gradient)
                (slow if why else fast).append(job)
        rest = (
            _in_turn([fused.prepare(self, rule, fast, self._mp_plan.state_bits), count])
            if fast
            else count
        )
        if len(fast) == len(held):
            return slow, None, rest
        hidden = {id(job.master.parameter) for job in fast}
        has_work = any(p.grad is not None for p in held if id(p) not in hidden)
        return slow, hidden if has_work else None, rest

    def _mp_decode_moments(self, hidden: Collection[int]) -> None:
        """For the parameters that the optimizer's own code is about to update."""
        for parameter, state in list(self.state.items()):
            if (
                self._mp_has_codes(parameter)
                and id(parameter) not in hidden
                and parameter.grad is not None
            ):
                self.state[parameter] = moments.decoded(state, parameter)

    def _mp_has_codes(self, parameter: Tensor) -> bool:
        return self._mp_stock_class in fused.RULES and bool(
            moments.codes_in(self.state.get(parameter, {}))
        )

    def state_dict(self) -> dict[str, Any]:
        """Moments that are held at 8 bits are given in fp32, as torch's optimizers load them."""

        def decode(_: Optimizer, saved: dict[str, Any]) -> None:
            numbers = (number for group in saved["param_groups"] for number in group["params"])
            for number, parameter in zip(numbers, parameters_of(self), strict=True):
                if self._mp_has_codes(parameter):
                    saved["state"][number] = moments.decoded(self.state[parameter], parameter)

        if not any(map(self._mp_has_codes, self.state)):
            return super().state_dict()
        with self.register_state_dict_post_hook(decode, prepend=True):
            return super().state_dict()

    def update_paths(self) -> dict[str, str]:
        """For each parameter, by name: "fused", "general: why" or "stock: why"."""
        plan, repeated = self._mp_plan, _has_repeats(parameters_of(self))
        paths = {}
        for index, (group, parameter) in enumerate(self._mp_parameters()):
            master = plan.masters.get(parameter)
            if master is not None and master.is_live():
                why = self._mp_why_not_fused(group, repeated)
                why = why or fused.why_not(parameter, parameter.grad)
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
        # torch casts the state to its parameter's dtype, so it is shown fp32 stand-ins. They go
        # in after the user's hooks that run before loading, and out before those that run after.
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
            torch_optim.decline_unscaling(self)
        super().__setstate__(state)

    def _mp_parameters(self) -> list[tuple[dict[str, Any], Tensor]]:
        return [(group, p) for group in self.param_groups for p in group["params"]]

    def _mp_jobs(self) -> tuple[list[fused.Job], Action]:
        """A job for each live master, and the action that counts the step."""
        jobs, masters, first = [], self._mp_plan.masters, self.param_groups[0]
        seed = first.get("rounding_seed", self._mp_plan.seed)
        number = first.get("rounding_step", 0) + 1
        counted = {}
        for index, (group, parameter) in enumerate(self._mp_parameters()):
            master = masters.get(parameter)
            if master is None or not master.is_live():
                continue
            noise = 0
            if master.storage.stochastic_rounding or self._mp_plan.state_bits == 8:
                # They are kept in a group, so that the optimizer's state dict has them.
                counted = {"rounding_seed": seed, "rounding_step": number}
                noise = noise_for(seed, number, index)
            jobs.append(fused.Job(master, group, noise))
        note = partial(setattr, self._mp_plan, "steps", self._mp_plan.steps + 1)
        return jobs, partial(commit, partial(first.update, counted), note)

    def _mp_why_not_fused(self, group: dict[str, Any], repeated: bool) -> str | None:
        if not self._mp_plan.fused:
            return "fused=False was given"
        if self._mp_stock_class not in fused.RULES:
            return f"{self._mp_stock_class.__name__} has no fused update"
        if group.get("capturable"):
            return "the group is capturable"
        return "a parameter is listed twice" if repeated else None


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def masters_in(optimizer: Optimizer) -> dict[Tensor, Master]:
    return optimizer._mp_plan.masters if isinstance(optimizer, MasterOptimizer) else {}


def takes_fp32_gradient(optimizer: Optimizer, parameter: Tensor) -> bool:
    """For a 16-bit parameter. torch's optimizers do so only through a master weight."""
    master = masters_in(optimizer).get(parameter)
    is_live = master is not None and master.is_live()
    return is_live or getattr(optimizer, "_mp_takes_fp32_gradients", False)


def _in_turn(actions: list[Action]) -> Action:
    return lambda: [action() for action in actions]


def _prepare_masters(optimizer: Optimizer, plan: Plan, groups: Any, may_cast: bool) -> Action:
    """Changes nothing. The result starts the groups' masters, and makes their state fp32."""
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
            state = {parameter: _in_fp32(optimizer.state[parameter])}
            actions.append(partial(optimizer.state.update, state))
    return _in_turn(actions)


def _has_repeats(parameters: list[Tensor]) -> bool:
    return len(set(map(id, parameters))) < len(parameters)


def _in_fp32(state: Any) -> Any:
    if isinstance(state, Tensor):
        return state.float() if state.dtype in (torch.bfloat16, torch.float16) else state
    if type(state) is dict:
        return {key: _in_fp32(value) for key, value in state.items()}
    return list(map(_in_fp32, state)) if type(state) is list else state


@functools.cache
def _subclass(stock: type) -> Any:
    step = torch_optim.with_hooks(MasterOptimizer.step)
    namespace = {"__module__": __name__, "_mp_stock_class": stock, "step": step}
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
        if "step" in vars(optimizer) and subclass is not kind:
            torch_optim.renew_scheduler_wrapper(optimizer)
        torch_optim.decline_unscaling(optimizer)  # Our kernels cannot unscale.
        start_masters()

    return adopt
