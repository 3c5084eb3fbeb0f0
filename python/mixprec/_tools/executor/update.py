"""The end of a step: the optimizer's update, and then the scaler's."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mixprec._autocast import autocast
from mixprec._core.state import thread
from mixprec._optim.optimizer import MasterOptimizer
from mixprec._torch.scaler import StepRecord
from mixprec._torch.tensors import version
from mixprec.nn._scale_updates import roll_histories_of


class Update:
    """Until a weight has moved it can be undone, and from then on it can be finished."""

    def __init__(self, optimizer: Optimizer, scaler: Any, parameters: list[Tensor]) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self._scaler: Any = scaler if scaler is not None and scaler.is_enabled() else None
        self._before: object = None
        self._stateless: list[Tensor] = []
        self._finishing = False
        self.returned = False

    def run(self) -> None:
        optimizer, scaler = self._optimizer, self._scaler
        self._stateless = [p for p in self._parameters if not optimizer.state.get(p)]
        self._before = self._progress()
        in_region = thread.state.region is not None or torch.is_autocast_enabled("cpu")
        with autocast(enabled=False) if in_region else contextlib.nullcontext():
            if scaler is None:
                _, self.returned = optimizer.step(), True
            else:
                self._scaler_state = scaler.state_dict()
                self._overflows = StepRecord(scaler, optimizer)
                _, self.returned = scaler.step(optimizer), True

    def has_moved_weights(self) -> bool:
        return self._before is not None and self._before != self._progress()

    def finish(self) -> None:
        # torch.autocast would go on using its casts of the old weights.
        torch.clear_autocast_cache()
        if not self.returned:
            roll_histories_of(self._optimizer)
        if (scaler := self._scaler) is not None:
            if self._finishing:  # The scaler must not count this step twice.
                scaler.load_state_dict(self._scaler_state)
                self._overflows.restore()
            self._finishing = True
            try:
                scaler.update()
            finally:
                self._forget_overflows()

    def undo(self) -> None:
        self._forget_overflows()
        # An optimizer that ran out of memory in its first step has only a part of its state.
        for parameter in self._stateless:
            self._optimizer.state.pop(parameter, None)

    def _progress(self) -> object:
        """A value that changes once the optimizer has written to a weight."""
        if isinstance(self._optimizer, MasterOptimizer):
            return self._optimizer._mp_plan.steps
        # Fused optimizers, and those that write to .data, leave the version counters alone.
        # For them, a few values of the last parameter tell.
        last = self._optimizer.param_groups[-1]["params"][-1:]
        corners = [p.detach()[(slice(4),) * p.dim()].tolist() for p in last if _is_readable(p)]
        return corners, [version(parameter) for parameter in self._parameters]

    def _forget_overflows(self) -> None:
        """Otherwise the scaler would take the next step's gradients as unscaled already."""
        if self._scaler is not None:
            StepRecord(self._scaler, self._optimizer).forget()


def _is_readable(parameter: Tensor) -> bool:
    return type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided
