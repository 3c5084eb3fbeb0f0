"""``trainingModel``, ``inferenceModel`` and ``identity_loss``."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

import mixprec
from mixprec._core.checks import check_model
from mixprec._optim.optimizer import masters_in
from mixprec._tools.executor.errors import BatchError, ExecutorError
from mixprec._tools.executor.replica_buffers import ReplicaBuffers
from mixprec.compat.poptorch._losses import MarkedLoss, mark_loss
from mixprec.compat.poptorch._modes import Mode
from mixprec.compat.poptorch._options import (
    Options,
    OutputMode,
    ReductionType,
    check_options,
    freeze,
)
from mixprec.compat.poptorch._scaling import scaler_for

_OUTPUTS = {
    OutputMode.Final: "final",
    OutputMode.EveryN: "every_n",
    OutputMode.All: "all",
    OutputMode.Sum: "sum",
}


class Error(RuntimeError):
    """The model, its inputs or the ranks do not suit the options."""


class _BatchSizeError(Error, AssertionError):
    """PopTorch raises an ``AssertionError`` on a model's first call, and an ``Error`` later."""


@contextlib.contextmanager
def _poptorch_errors() -> Iterator[None]:
    try:
        yield
    except ExecutorError as error:
        kind = _BatchSizeError if isinstance(error, BatchError) else Error
        raise kind(str(error)) from None


class PoplarExecutor:
    """Calls ``executor``, a ``mixprec.Executor``. Other attributes are the model's."""

    def __init__(self, model: Module, options: Options | None, optimizer: Optimizer | None) -> None:
        given = Options() if options is None else options
        check_options(given)
        self.model, self.options = model, given.clone()
        if given.output_mode is OutputMode.Default:
            self.options.outputMode(OutputMode.All if optimizer is None else OutputMode.Final)
        training = given.Training
        summed = training.accumulation_and_replication_reduction_type is ReductionType.Sum
        self.scaler = scaler_for(optimizer, given, None)
        self._mode = Mode(model, trains=optimizer is not None)
        self._round_stochastically(optimizer, 0)
        with _poptorch_errors():
            self.executor = mixprec.Executor(
                model,
                optimizer,
                iterations=given.device_iterations,
                accumulation=training.gradient_accumulation,
                replicas=given.replication_factor,
                outputs=_OUTPUTS[self.options.output_mode],
                period=given.output_return_period,
                loss=None if optimizer is None else MarkedLoss(),
                reduction="sum" if summed else "mean",
                scaler=self.scaler,
                seed=getattr(given, "random_seed", None),
                broadcast_buffers=given.broadcast_buffers,
            )
        freeze(given, self.options.output_mode)
        freeze(self.options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The optimizer, or its loss_scaling, may have changed.
        self.scaler = scaler_for(self.executor.optimizer, self.options, self.scaler)
        self.executor._scaler = self.scaler
        with _poptorch_errors(), self._mode.in_force():
            return self.executor(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.model, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_mode" not in state:  # An older pickle.
            self._mode = Mode(self.model, trains=self.executor.optimizer is not None)

    def setOptimizer(self, optimizer: Optimizer) -> None:
        """One of the same class that has no state yet goes on from the old one's."""
        old = self.executor.optimizer
        if old is not None:
            self._round_stochastically(optimizer, self.executor.step)
            if type(optimizer) is type(old) and not any(optimizer.state.values()):
                before, now = _kinds_of_state(old), _kinds_of_state(optimizer)
                kept = [p for p in now if p in old.state and before.get(p) == now[p]]
                optimizer.state.update({p: old.state[p] for p in kept})
        with _poptorch_errors():
            self.executor.optimizer = optimizer

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to compile, but it fixes the layers' modes as a first call does."""
        self._mode.fix()

    def isCompiled(self) -> bool:
        return self._mode.is_fixed()

    def isAttachedToDevice(self) -> bool:
        return self.isCompiled()

    def attachToDevice(self) -> None:
        """There is no device to take."""

    def detachFromDevice(self) -> None:
        """There is no device to give up."""

    def copyWeightsToHost(self) -> None:
        """There is one copy of the weights, the model's own."""

    def copyWeightsToDevice(self) -> None:
        """Gives every replica the model's buffers."""
        self.executor._replica_buffers = ReplicaBuffers({}, {})

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        result = self.model.load_state_dict(*args, **kwargs)
        self.copyWeightsToDevice()
        return result

    def destroy(self) -> None:
        """Drops the gradients. A later call goes on from the same weights and optimizer state."""
        if self.executor.optimizer is not None:
            self.executor.optimizer.zero_grad(set_to_none=True)
        self.copyWeightsToDevice()
        self._mode.release()

    def _round_stochastically(self, optimizer: Any, step: int) -> None:
        """Without it, a half model loses the small updates that an IPU keeps on average."""
        if optimizer is None or not self.options.Precision.stochastic_rounding:
            return
        dtypes = {layer: {p.dtype for p in layer.parameters()} for layer in self.model.modules()}
        if torch.float16 in dtypes[self.model] and not masters_in(optimizer):
            wide = [layer for layer, own in dtypes.items() if own and torch.float16 not in own]
            mixprec.master_weights(
                self.model,
                optimizer,
                torch.float16,
                stochastic_rounding=True,
                seed=getattr(self.options, "random_seed", 0) + step,
                exclude=(lambda layer: layer in wide) if wide else None,
            )


def _kinds_of_state(optimizer: Optimizer) -> dict[torch.Tensor, list[bool]]:
    """For each parameter, the options that decide which moments it has."""
    return {
        parameter: [bool(group.get(option)) for option in ("amsgrad", "centered", "momentum")]
        for group in optimizer.param_groups
        for parameter in group["params"]
    }


def trainingModel(
    model: Module, options: Options | None = None, optimizer: Optimizer | None = None
) -> PoplarExecutor:
    """Each call trains ``model``. The default optimizer is SGD with a rate of 0.01."""
    model = _unwrapped(model)
    if optimizer is None:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return PoplarExecutor(model, options, optimizer)


def inferenceModel(model: Module, options: Options | None = None) -> PoplarExecutor:
    """Each call runs ``model`` with its present weights, and no gradients."""
    return PoplarExecutor(_unwrapped(model), options, None)


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    """Marks ``x`` as a loss, after a ``reduction`` of "sum", "mean" or "none"."""
    if reduction not in ("sum", "mean", "none"):
        raise AssertionError(f"reduction must be 'sum', 'mean' or 'none', got {reduction!r}")
    return mark_loss(x.clone() if reduction == "none" else getattr(x, reduction)())


def _unwrapped(model: Module | PoplarExecutor) -> Module:
    model = model.model if isinstance(model, PoplarExecutor) else model
    check_model(model)
    return model
