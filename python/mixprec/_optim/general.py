"""Running an optimizer's own code on fp32 stand-ins for its 16-bit parameters.

Changing the dtype of the parameters themselves would detach DistributedDataParallel's hooks.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import setitem
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mixprec._core.commits import Action, commit
from mixprec._optim.fused import Job
from mixprec._optim.masters import plain_data


class Substitution:
    """Puts other tensors in an optimizer's groups and state, and leaves some out by id."""

    def __init__(
        self, optimizer: Optimizer, stand_ins: dict[Tensor, Tensor], hidden: Collection[int] = ()
    ) -> None:
        self._optimizer = optimizer
        self._stand_ins = stand_ins
        self._hidden = hidden
        # The lists change in place, since LBFGS holds on to its own.
        self._lists: list[list[Tensor]] = []
        self._originals: list[list[Tensor]] | None = None

    def apply(self) -> None:
        self._lists = [group["params"] for group in self._optimizer.param_groups]
        by_id = {id(p): stand_in for p, stand_in in self._stand_ins.items()}  # Hashing is slow.
        shown = [
            [by_id.get(id(p), p) for p in held if id(p) not in self._hidden] for held in self._lists
        ]
        self._change(shown, self._stand_ins, [held.copy() for held in self._lists])

    def undo(self) -> None:
        """Safe to repeat."""
        if self._originals is not None:
            self._change(self._originals, {new: old for old, new in self._stand_ins.items()}, None)

    def _change(self, lists: list[list[Tensor]], keys: dict[Tensor, Tensor], kept: Any) -> None:
        state = self._optimizer.state
        renamed = {keys.get(key, key): value for key, value in state.items()} if keys else None
        commit(
            *(partial(setitem, a, slice(None), b) for a, b in zip(self._lists, lists, strict=True)),
            *(() if renamed is None else (state.clear, partial(state.update, renamed))),
            partial(setattr, self, "_originals", kept),
        )


def step(
    optimizer: Optimizer,
    own_step: Callable[[Any], Any],
    closure: Any,
    jobs: Sequence[Job],
    hidden: Collection[int],
    rest: Action,
) -> Any:
    """Calls ``own_step(closure)``. The closure sees the real parameters, brought up to date.

    Once that has returned, ``rest`` runs even after an interrupt, so it must be safe to repeat.
    """
    stand_ins = {job.master.parameter: _stand_in(job) for job in jobs}
    substitution = Substitution(optimizer, stand_ins, hidden)
    unwritten: list[Job] = []
    results: list[Any] = []

    def enter() -> None:
        for parameter, stand_in in stand_ins.items():
            stand_in.grad = None if parameter.grad is None else parameter.grad.detach().float()
        substitution.apply()
        unwritten[:] = jobs

    def leave() -> None:
        substitution.undo()
        for stand_in in stand_ins.values():
            stand_in.grad = None  # This frees at least the memory that the writes below need.
        while unwritten:
            master, _, noise = unwritten[-1]
            master.write(stand_ins[master.parameter].detach(), noise)
            unwritten.pop()
        if results:
            rest()

    def evaluate() -> Any:
        leave()
        shown = [plain_data(parameter).clone() for parameter in stand_ins]
        try:
            return closure()
        finally:
            for (master, _, _), before in zip(jobs, shown, strict=True):
                weight, value = plain_data(master.parameter), stand_ins[master.parameter].detach()
                if not torch.equal(weight, before):  # The closure edited it.
                    value.copy_(torch.where(weight == before, value, master.read()))
            enter()

    try:
        enter()
        results.append(own_step(evaluate if callable(closure) else closure))
        leave()
    except BaseException:
        leave()
        raise
    return results[0]


def _stand_in(job: Job) -> Tensor:
    parameter = job.master.parameter
    stand_in = torch.nn.Parameter(job.master.read(), parameter.requires_grad)
    # Some optimizers read attributes that the user has set on parameters.
    vars(stand_in).update({key: x for key, x in vars(parameter).items() if key != "_mp_link"})
    return stand_in
