"""Running an optimizer's own code on fp32 stand-ins for its 16-bit parameters.

Changing the dtype of the parameters themselves would detach DistributedDataParallel's hooks.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .fused import Job


class Substitution:
    """Puts other tensors in an optimizer's groups and state, and leaves some out."""

    def __init__(
        self, optimizer: Optimizer, stand_ins: dict[Tensor, Tensor], hidden: Collection[Tensor] = ()
    ) -> None:
        self._optimizer = optimizer
        self._stand_ins = stand_ins
        self._hidden = hidden
        self._originals: list[tuple[list[Tensor], list[Tensor]]] = []

    def apply(self) -> None:
        # The lists change in place, since LBFGS holds on to its own.
        lists = [group["params"] for group in self._optimizer.param_groups]
        self._originals = [(held, held.copy()) for held in lists]
        for held in lists:
            held[:] = [self._stand_ins.get(p, p) for p in held if p not in self._hidden]
        for parameter, stand_in in self._stand_ins.items():
            self._move_state(parameter, stand_in)

    def undo(self) -> None:
        for held, original in self._originals:
            held[:] = original
        self._originals = []
        for parameter, stand_in in self._stand_ins.items():
            self._move_state(stand_in, parameter)

    def _move_state(self, old: Tensor, new: Tensor) -> None:
        state = self._optimizer.state
        if old in state:
            state[new] = state.pop(old)


def step(
    optimizer: Optimizer,
    own_step: Callable[[Any], Any],
    closure: Any,
    jobs: Sequence[Job],
    hidden: Collection[Tensor],
) -> Any:
    """Calls ``own_step(closure)``. The closure sees the real parameters, brought up to date."""
    stand_ins = {job.master.parameter: _stand_in(job) for job in jobs}
    substitution = Substitution(optimizer, stand_ins, hidden)

    def enter() -> None:
        for parameter, stand_in in stand_ins.items():
            stand_in.grad = None if parameter.grad is None else parameter.grad.detach().float()
        substitution.apply()

    def leave() -> None:
        substitution.undo()
        for master, _, noise in jobs:
            master.write(stand_ins[master.parameter].detach(), noise)

    def evaluate() -> Any:
        leave()
        shown = [parameter.detach().clone() for parameter in stand_ins]
        try:
            return closure()
        finally:
            for (parameter, stand_in), before in zip(stand_ins.items(), shown, strict=True):
                weight, value = parameter.detach(), stand_in.detach()
                if not torch.equal(weight, before):  # The closure edited it.
                    value.copy_(torch.where(weight == before, value, weight))
            enter()

    enter()
    try:
        return own_step(evaluate if callable(closure) else closure)
    finally:
        leave()


def _stand_in(job: Job) -> Tensor:
    parameter = job.master.parameter
    stand_in = torch.nn.Parameter(job.master.read(), parameter.requires_grad)
    vars(stand_in).update(vars(parameter))  # Some optimizers read marks on parameters.
    return stand_in
