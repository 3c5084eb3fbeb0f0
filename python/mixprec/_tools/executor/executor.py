"""``Executor``: the loop over steps, replicas and micro-batches."""

import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mixprec._core.checks import check_between, check_flag, check_model
from mixprec._core.commits import afterwards, ctrl_c_postponed
from mixprec._optim.optimizer import masters_in, parameters_of
from mixprec._optim.state_dicts import live_masters
from mixprec._tools.executor import gradients, outputs, randomness, start
from mixprec._tools.executor.batch import Batch
from mixprec._tools.executor.errors import ExecutorError
from mixprec._tools.executor.launch import DEFAULT_TIMEOUT, count_ranks, join_ranks
from mixprec._tools.executor.losses import LossFinder, ReturnedLoss
from mixprec._tools.executor.replica_buffers import ReplicaBuffers
from mixprec._tools.executor.schedule import Schedule
from mixprec._tools.executor.snapshot import BufferSnapshot, Changes, histories_of
from mixprec._tools.executor.update import Update
from mixprec._tools.ranks import Ranks
from mixprec.distributed import reduce_amax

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
    of every micro-batch. A rank waits ``timeout`` seconds for the others. Without
    ``broadcast_buffers``, each replica keeps buffers of its own, and the model holds replica 0's.
    """

    # Older pickles lack these.
    _separate_buffers = False
    _replica_buffers = ReplicaBuffers({}, {})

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
        loss: Callable[[Any], Tensor] | LossFinder | None = None,
        reduction: str = "mean",
        scaler: torch.amp.GradScaler | None = None,
        seed: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        broadcast_buffers: bool = True,
    ) -> None:
        training = optimizer is not None
        if outputs is None:
            outputs = "final" if training else "all"
        self._schedule = Schedule(iterations, accumulation, replicas, outputs, period)
        _check_model(model)
        _check_options(loss, reduction, scaler, seed, timeout)
        check_flag("broadcast_buffers", broadcast_buffers)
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
        self._loss = loss if isinstance(loss, LossFinder) else ReturnedLoss(loss)
        self._loss_weight = 1 / self._schedule.per_step if reduction == "mean" else 1.0
        self._gradient_sum = gradients.GradientSum()
        self._step = 0
        self._separate_buffers = replicas > 1 and not broadcast_buffers
        # One replica has nothing to share, so a rank may also run it while the others do not.
        self._ranks = ranks = Ranks() if replicas == 1 else join_ranks(timeout)
        if ranks.count > 1:
            settings = self._schedule, self._loss_weight, training, scaler is not None, seed
            start.check_agreement(
                ranks.all_gather({"executor settings": (*settings, broadcast_buffers)})
            )
            start.broadcast_state(ranks, model, optimizer, scaler)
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
        batch = self._checked_batch(args, kwargs)
        kept = outputs.Outputs(self._schedule)
        training = self._optimizer is not None
        with randomness.forked_rng(), torch.set_grad_enabled(training):
            shares = self._train(batch, kept) if training else self._infer(batch, kept)
        return outputs.join(shares)

    def _checked_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        if self._optimizer is not None and torch.is_inference_mode_enabled():
            raise ExecutorError("a training executor cannot run under torch.inference_mode")
        if self._ranks.count == 1:
            return Batch(args, kwargs, self._schedule)
        facts, error = {}, None
        try:
            batch = Batch(args, kwargs, self._schedule)
            optimizer, modules = self._optimizer, self._model.modules()
            trained = (
                [] if optimizer is None else gradients.trainable_parameters(optimizer, modules)
            )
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
        everyone = self._ranks.all_gather(facts, error)
        samples = {other.pop("samples", None) for other in everyone if isinstance(other, dict)}
        start.check_agreement(everyone)
        if len(samples) > 1:
            warnings.warn(
                "the ranks passed different batches, and each runs only its replicas' rows of "
                "its own: give every rank the whole batch, with no DistributedSampler",
                stacklevel=3,
            )
        return batch

    def _own_replicas(self) -> range:
        return self._schedule.replicas_of(self._ranks.rank, self._ranks.count)

    def _infer(self, batch: Batch, kept: outputs.Outputs) -> list[outputs.Kept]:
        schedule, first_step = self._schedule, self._step
        snapshot = BufferSnapshot(list(self._model.modules()), self._separate_buffers)
        changes: dict[int, Changes] = {}
        error = None

        def undo_unless_done() -> None:
            if self._step == first_step:
                snapshot.restore()

        with afterwards(undo_unless_done):
            try:
                for replica in self._own_replicas():
                    self._replica_buffers.swap_in(replica, snapshot)
                    for iteration in range(schedule.iterations):
                        for index in schedule.micro_batches_of(iteration, replica):
                            randomness.seed_rng(self._seed, first_step + iteration, replica)
                            args, kwargs = batch.part(index)
                            kept.add(index, self._model(*args, **kwargs))
                    self._end_replica(replica, snapshot, changes)
            except Exception as failure:
                error = failure
            own = None if error else (kept.share(), changes.get(0, {}))
            everyone = self._ranks.all_gather(own, error)
            buffers = self._keep_buffers(snapshot, changes | {0: everyone[0][1]})
            self._step, self._replica_buffers = first_step + schedule.iterations, buffers
        return [share for share, _ in everyone]

    def _train(self, batch: Batch, kept: outputs.Outputs) -> list[outputs.Kept]:
        modules = list(self._model.modules())
        # An error waits for the next collective, where the other ranks hear of it.
        error: Exception | None = None
        for iteration in range(self._schedule.iterations):
            error = self._take_step(batch, iteration, kept, modules, error)
        return self._ranks.all_gather(kept.share(), error)

    def _take_step(
        self,
        batch: Batch,
        iteration: int,
        kept: outputs.Outputs,
        modules: list[nn.Module],
        error: Exception | None,
    ) -> Exception | None:
        """The step is taken whole, or undone. Returns the error of its update, if any."""
        optimizer, step, buffers = self._optimizer, self._step, self._replica_buffers
        assert optimizer is not None
        parameters = gradients.trainable_parameters(optimizer, modules)
        half_precision = [p for p in parameters if p.itemsize == 2 and self._schedule.per_step > 1]
        snapshot = BufferSnapshot(modules, self._separate_buffers)
        update = Update(optimizer, self._scaler, parameters)
        changes: dict[int, Changes] = {}

        def finish_or_undo() -> None:
            # Among several ranks, a failed update is not counted. The next call then sees that
            # their steps differ, and refuses to go on with weights that do.
            if update.returned or (self._ranks.count == 1 and update.has_moved_weights()):
                self._step, self._replica_buffers = step + 1, buffers
                update.finish()
            else:
                update.undo()
                snapshot.restore()
                gradients.clear(parameters, optimizer)

        with afterwards(finish_or_undo):
            try:
                if error is None:
                    gradients.clear(parameters, optimizer)
                    changes = self._run_replicas(batch, iteration, kept, snapshot, half_precision)
            except Exception as failure:
                error = failure
            changes[0] = self._combine_ranks(parameters, modules, changes.get(0, {}), error)
            try:
                buffers = self._keep_buffers(snapshot, changes)
                gradients.downcast(half_precision, optimizer)
                randomness.seed_rng(self._seed, step, "update")
                with ctrl_c_postponed():
                    update.run()
            except Exception as failure:
                return failure
        return None

    def _run_replicas(
        self,
        batch: Batch,
        iteration: int,
        kept: outputs.Outputs,
        snapshot: BufferSnapshot,
        half_precision: list[Tensor],
    ) -> dict[int, Changes]:
        """Accumulates this rank's gradients. Returns the new values of buffers, by replica."""
        schedule = self._schedule
        changes: dict[int, Changes] = {}
        for replica in self._own_replicas():
            self._replica_buffers.swap_in(replica, snapshot)
            for index in schedule.micro_batches_of(iteration, replica):
                randomness.seed_rng(self._seed, self._step, index % schedule.per_step)
                output, loss = self._loss.run(self._model, *batch.part(index))
                kept.add(index, output)
                del output  # Backward may free it.
                self._backward(loss)
                gradients.upcast(half_precision)
            self._end_replica(replica, snapshot, changes)
        return changes

    def _end_replica(
        self, replica: int, snapshot: BufferSnapshot, changes: dict[int, Changes]
    ) -> None:
        """Restores the buffers for the next replica, and keeps this one's in ``changes``."""
        if self._schedule.replicas > 1:
            changed = snapshot.take_changes()
            if replica == 0 or self._separate_buffers:
                changes[replica] = changed

    def _keep_buffers(
        self, snapshot: BufferSnapshot, changes: dict[int, Changes]
    ) -> ReplicaBuffers:
        """Gives the model the buffers of replica 0, and returns those of the others."""
        snapshot.apply(changes[0])
        if not self._separate_buffers:
            return self._replica_buffers
        return ReplicaBuffers.after(snapshot, changes)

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
            ranks.all_gather(None, error)
            return changes
        flags = [error is not None, bool(changes), bool(histories_of(modules))]
        failed, changed, delayed = self._gradient_sum.all_reduce(parameters, flags, ranks)
        if failed:
            ranks.all_gather(None, error)
        if delayed:
            reduce_amax(self._model, ranks.group)
        return ranks.broadcast(changes) if changed else changes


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
    held = set(parameters_of(optimizer))
    if held.isdisjoint(model.parameters()):
        raise ValueError("optimizer holds none of the model's parameters")
    mastered = live_masters(model).keys()
    if (held & mastered).difference(masters_in(optimizer)):
        raise ValueError(
            "the model has master weights, and this optimizer would update only their 16 bits: "
            "call master_weights with it first"
        )


def _check_options(loss: Any, reduction: Any, scaler: Any, seed: Any, timeout: Any) -> None:
    if not (loss is None or callable(loss) or isinstance(loss, LossFinder)):
        raise TypeError(f"loss must be a function of forward's outputs, got {loss!r}")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', got {reduction!r}")
    if not (scaler is None or isinstance(scaler, torch.amp.GradScaler)):
        raise TypeError(f"scaler must be a GradScaler, got {type(scaler).__name__}")
    if not (seed is None or type(seed) is int):
        raise TypeError(f"seed must be an integer or None, got {seed!r}")
    check_between("timeout", timeout, 0.001, 1e9)
