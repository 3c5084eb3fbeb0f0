"""``Executor``: the loop over steps, replicas and micro-batches."""

import contextlib
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._arguments import check_model
from .._autocast import autocast
from .._autocast.regions import regions
from .._optim.checkpoints import masters_of
from .._value_checks import check_between
from ..distributed import reduce_amax
from . import gradients, outputs, randomness, start
from .batch import Batch
from .errors import ExecutorError
from .losses import MarkedLoss, ReturnedLoss
from .ranks import DEFAULT_TIMEOUT, Ranks, count_ranks
from .schedule import Schedule
from .snapshot import Changes, Snapshot, histories_of

_STATE_VERSION = 1


class Executor:
    """Runs ``iterations`` steps in a call, each of ``accumulation`` x ``replicas`` micro-batches.

    With an ``optimizer`` it trains ``model``, whose forward returns its loss. Without one it
    runs inference. Dim 0 of every input is read as [iterations, accumulation, replicas, rows].
    Under ``torchrun`` the ranks share the replicas, start from rank 0's state, and each pass the
    whole batch. The results are those of one process.

    ``outputs`` is "final" (the default in training), "all" (in inference), "sum", or "every_n"
    with a ``period``. ``loss`` picks the loss from forward's outputs where that is ambiguous.
    ``reduction`` is "mean" or "sum", over a step's gradients. ``seed`` fixes the random numbers
    of every micro-batch. A rank waits ``timeout`` seconds for the others.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        iterations: int = 1,
        accumulation: int = 1,
        replicas: int = 1,
        outputs: str | None = None,
        period: int = 1,
        loss: Callable[[Any], Tensor] | MarkedLoss | None = None,
        reduction: str = "mean",
        scaler: torch.amp.GradScaler | None = None,
        seed: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        training = optimizer is not None
        if outputs is None:
            outputs = "final" if training else "all"
        self._schedule = Schedule(iterations, accumulation, replicas, outputs, period)
        _check_model(model)
        _check_options(loss, reduction, scaler, seed, timeout)
        if optimizer is not None:
            _check_optimizer(optimizer, model)
            if replicas % count_ranks():
                raise ExecutorError(
                    f"{replicas} replicas cannot be trained on {count_ranks()} ranks: the number "
                    "of replicas must be a multiple of the number of ranks"
                )
        elif accumulation != 1:
            raise ExecutorError(f"inference accumulates no gradients, got {accumulation=}")
        elif loss is not None or scaler is not None:
            raise ValueError("loss and scaler apply only to training: pass an optimizer")

        self._model, self._optimizer, self._scaler = model, optimizer, scaler
        self._loss = loss if isinstance(loss, MarkedLoss) else ReturnedLoss(loss)
        self._loss_weight = 1 / self._schedule.per_step if reduction == "mean" else 1.0
        self._gradient_sum = gradients.GradientSum()
        self._step = 0
        # One replica has nothing to share, so a rank may also run it while the others do not.
        self._ranks = ranks = Ranks(timeout, alone=replicas == 1)
        if ranks.count > 1:
            settings = self._schedule, self._loss_weight, training, scaler is not None, seed
            start.compare(ranks.gather({"executor settings": settings}))
            start.copy_from_first(ranks, model, optimizer, scaler)
        if seed is None:
            seed = randomness.draw_seed() if training else randomness.peek_seed()
        self._seed = seed

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def optimizer(self) -> Optimizer | None:
        """A training executor's may be replaced between calls."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        if self._optimizer is None:
            raise ExecutorError("an inference executor takes no optimizer")
        _check_optimizer(optimizer, self._model)
        self._optimizer = optimizer

    @property
    def step(self) -> int:
        """The iterations done so far, with any that the scaler skipped."""
        return self._step

    def state_dict(self) -> dict[str, int]:
        """The step and the random state, for any number of ranks. It holds no weights."""
        return {"version": _STATE_VERSION, "step": self._step, "seed": self._seed}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping) or state_dict.keys() != self.state_dict().keys():
            raise ValueError("state_dict must be an Executor's, with version, step and seed")
        version, step, seed = (state_dict[key] for key in ("version", "step", "seed"))
        if version != _STATE_VERSION:
            raise ValueError(f"state_dict has version {version!r}, not {_STATE_VERSION}")
        if type(step) is not int or type(seed) is not int or step < 0:
            raise ValueError(f"state_dict needs a step count and a seed, got {step!r} and {seed!r}")
        self._step, self._seed = step, seed

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        batch = self._agreed_batch(args, kwargs)
        kept = outputs.Outputs(self._schedule)
        training = self._optimizer is not None
        with randomness.borrowed_generator(), torch.set_grad_enabled(training):
            shares = self._train(batch, kept) if training else self._infer(batch, kept)
        return outputs.join(shares)

    def _agreed_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        if self._optimizer is not None and torch.is_inference_mode_enabled():
            raise ExecutorError("a training executor cannot run under torch.inference_mode")
        if self._ranks.count == 1:
            return Batch(args, kwargs, self._schedule)
        facts, error = {}, None
        try:
            batch = Batch(args, kwargs, self._schedule)
            optimizer, modules = self._optimizer, self._model.modules()
            trained = [] if optimizer is None else gradients.receivers(optimizer, modules)
            layout = zlib.crc32(repr([(p.shape, p.stride(), p.dtype) for p in trained]).encode())
            facts = {
                "executor settings": self._schedule,
                "step and seed": (self._step, self._seed),
                "trained parameters": f"{len(trained)} with layout {layout:08x}",
                "input shapes": batch.shapes(),
                "samples": batch.fingerprint(),
            }
        except Exception as failure:
            error = failure
        everyone = self._ranks.gather(facts, error)
        samples = {other.pop("samples", None) for other in everyone if isinstance(other, dict)}
        start.compare(everyone)
        if len(samples) > 1:
            warnings.warn(
                "the ranks passed different batches, and each runs only its replicas' rows of "
                "its own: give every rank the whole batch, with no DistributedSampler",
                stacklevel=3,
            )
        return batch

    def _own_replicas(self) -> range:
        return self._schedule.replicas_of(self._ranks.own, self._ranks.count)

    def _infer(self, batch: Batch, kept: outputs.Outputs) -> list[outputs.Kept]:
        schedule, first_step = self._schedule, self._step
        snapshot = Snapshot(list(self._model.modules()) if schedule.replicas > 1 else [])
        changes: Changes = {}
        error = None
        try:
            for replica in self._own_replicas():
                for iteration in range(schedule.iterations):
                    for index in schedule.turns_of(iteration, replica):
                        randomness.start_stream(self._seed, first_step + iteration, replica)
                        args, kwargs = batch.part(index)
                        kept.add(index, self._model(*args, **kwargs))
                changed = snapshot.take_changes()
                changes = changed if replica == 0 else changes
        except Exception as failure:
            snapshot.restore()
            error = failure
        everyone = self._ranks.gather(None if error else (kept.share(), changes), error)
        snapshot.apply(everyone[0][1])
        self._step += schedule.iterations
        return [share for share, _ in everyone]

    def _train(self, batch: Batch, kept: outputs.Outputs) -> list[outputs.Kept]:
        assert self._optimizer is not None
        modules = list(self._model.modules())
        # An error waits for the next collective, where the other ranks hear of it.
        error: Exception | None = None
        for iteration in range(self._schedule.iterations):
            parameters = gradients.receivers(self._optimizer, modules)
            narrow = [p for p in parameters if p.itemsize == 2 and self._schedule.per_step > 1]
            snapshot = Snapshot(modules)
            changes: Changes = {}
            try:
                if error is None:
                    gradients.clear(parameters, self._optimizer)
                    changes = self._run_replicas(batch, iteration, kept, snapshot, narrow)
            except Exception as failure:
                error = failure
            try:
                changes = self._combine_ranks(parameters, modules, changes, error)
            except Exception:
                snapshot.restore()
                gradients.clear(parameters, self._optimizer)
                raise
            try:
                snapshot.apply(changes)
                gradients.narrow_again(narrow, self._optimizer)
                self._update(self._optimizer)
            except Exception as failure:
                error = failure
        return self._ranks.gather(kept.share(), error)

    def _run_replicas(
        self,
        batch: Batch,
        iteration: int,
        kept: outputs.Outputs,
        snapshot: Snapshot,
        narrow: list[Tensor],
    ) -> Changes:
        """Each replica starts from the same buffers. Returns what replica 0 made of them."""
        schedule = self._schedule
        changes: Changes = {}
        for replica in self._own_replicas():
            for index in schedule.turns_of(iteration, replica):
                randomness.start_stream(self._seed, self._step, index % schedule.per_step)
                output, loss = self._loss.run(self._model, *batch.part(index))
                kept.add(index, output)
                del output  # Backward may free it.
                self._backward(loss)
                gradients.widen(narrow)
            if schedule.replicas > 1:
                changed = snapshot.take_changes()
                changes = changed if replica == 0 else changes
        return changes

    def _backward(self, loss: Tensor) -> None:
        if self._scaler is not None:
            loss = self._scaler.scale(loss.float() if loss.itemsize < 4 else loss)
        weight = torch.full_like(loss, self._loss_weight)
        if torch.is_autocast_enabled("cpu"):  # A region around the call is meant for forward.
            with torch.autocast("cpu", enabled=False):
                loss.backward(weight)
        else:
            loss.backward(weight)

    def _combine_ranks(
        self,
        parameters: list[Tensor],
        modules: list[nn.Module],
        changes: Changes,
        error: Exception | None,
    ) -> Changes:
        """Leaves all ranks with the same gradients and amax values, or raises on all of them."""
        ranks = self._ranks
        if ranks.count == 1:
            ranks.gather(None, error)
            return changes
        flags = [error is not None, bool(changes), bool(histories_of(modules))]
        failed, changed, delayed = self._gradient_sum.add_up(parameters, flags, ranks)
        if failed:
            ranks.gather(None, error)
        if delayed:
            reduce_amax(self._model, ranks.group)
        return ranks.broadcast(changes) if changed else changes

    def _update(self, optimizer: Optimizer) -> None:
        randomness.start_stream(self._seed, self._step, "update")
        in_region = regions.innermost is not None or torch.is_autocast_enabled("cpu")
        with autocast(enabled=False) if in_region else contextlib.nullcontext():
            if self._scaler is None:
                optimizer.step()
            else:
                _scaled_step(self._scaler, optimizer)
        # torch.autocast would go on using its casts of the old weights.
        torch.clear_autocast_cache()
        self._step += 1


def _scaled_step(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> None:
    try:
        scaler.step(optimizer)
        scaler.update()
    except BaseException:
        if scaler.is_enabled():  # It would take the next step's gradients as unscaled already.
            scaler._per_optimizer_states.clear()
        raise


def _check_model(model: nn.Module) -> None:
    check_model(model)
    if any(isinstance(m, nn.parallel.DistributedDataParallel) for m in model.modules()):
        raise ValueError("the executor sums gradients itself: pass the model without DDP")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is not initialised yet: call the model once first")
        if hasattr(tensor, "device_mesh"):
            raise ValueError(f"{name} is sharded, and the executor needs whole weights")


def _check_optimizer(optimizer: Optimizer, model: nn.Module) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an Optimizer, got {type(optimizer).__name__}")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS needs a closure, and the executor runs each micro-batch once")
    held = {p for group in optimizer.param_groups for p in group["params"]}
    if held.isdisjoint(model.parameters()):
        raise ValueError("optimizer holds none of the model's parameters")
    mastered = {m.parameter for part in model.modules() for m in masters_of(part) if m.is_live()}
    if (held & mastered).difference(gradients.masters_in(optimizer)):
        raise ValueError(
            "the model has master weights, and this optimizer would update only their 16 bits: "
            "call master_weights with it first"
        )


def _check_options(loss: Any, reduction: Any, scaler: Any, seed: Any, timeout: Any) -> None:
    if not (loss is None or callable(loss) or isinstance(loss, MarkedLoss)):
        raise TypeError(f"loss must be a function of forward's outputs, got {loss!r}")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', got {reduction!r}")
    if not (scaler is None or isinstance(scaler, torch.amp.GradScaler)):
        raise TypeError(f"scaler must be a GradScaler, got {type(scaler).__name__}")
    if not (seed is None or type(seed) is int):
        raise TypeError(f"seed must be an integer or None, got {seed!r}")
    check_between("timeout", timeout, 0.001, 1e9)
