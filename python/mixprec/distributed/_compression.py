"""``compress_gradients``: a communication hook for DistributedDataParallel."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from mixprec._core.numerics import Precision
from mixprec._torch.ddp import communication_hooks
from mixprec.distributed._codecs import ScaledFp8, SixteenBits
from mixprec.distributed._exchange import average, new_shards
from mixprec.distributed._residuals import Residuals

_IS_FP8 = {"bf16": False, torch.bfloat16: False, "fp8": True, torch.float8_e4m3fn: True}


def compress_gradients(
    model: DistributedDataParallel,
    precision: Precision = "bf16",
    *,
    scaler: GradScaler | None = None,
) -> "GradientCompression":
    """Make the model's gradients travel as ``"bf16"``, or as ``"fp8"`` with error feedback.

    Every rank calls it before the first backward pass. Sums are fp32, and all ranks get
    the same bits. With a loss scale that changes, fp8 needs the ``scaler``.
    """
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"model must be a DistributedDataParallel, got {type(model).__name__}")
    if not isinstance(precision, (str, torch.dtype)) or precision not in _IS_FP8:
        raise ValueError(f"precision must be 'bf16' or 'fp8', got {precision!r}")
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler must be a GradScaler, got {type(scaler).__name__}")
    if model.device_type != "cpu":
        raise ValueError(f"model must be on the CPU, not on {model.device_type}")
    state: Any
    for _, state in communication_hooks(model):
        ours = isinstance(state, GradientCompression)
        if ours and state._fp8 == _IS_FP8[precision] and state._scaler is scaler:
            return state
        raise ValueError("model already has a communication hook, and can have only one")
    compression = GradientCompression(model, _IS_FP8[precision], scaler)
    model.register_comm_hook(compression, _compression_hook)
    return compression


class GradientCompression:
    """What ``compress_gradients`` returns: this rank's error feedback, which bf16 leaves empty."""

    def __init__(
        self, model: DistributedDataParallel, fp8: bool, scaler: GradScaler | None
    ) -> None:
        # A group cannot be copied with the model, so None stands for the default one.
        self._group = None if model.process_group is dist.group.WORLD else model.process_group
        self._rank, self._ranks = model.process_group.rank(), model.process_group.size()
        self._fp8, self._scaler = fp8, scaler
        self._residuals = Residuals({p: name for name, p in model.module.named_parameters()})

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. It involves no other rank."""
        return self._residuals.save(self._rank, self._ranks)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Takes one rank's state, or a list of them, from a run with any number of ranks.

        With as many ranks as before, each picks its own. Otherwise they share out what is given.
        """
        states: Any = state_dict if isinstance(state_dict, (list, tuple)) else [state_dict]
        self._residuals.load(states, self._rank, self._ranks)

    def _average(self, bucket: "dist.GradBucket") -> Future[Tensor]:
        gradients = bucket.buffer()
        if gradients.is_sparse or self._ranks == 1:
            work = dist.all_reduce(gradients.div_(self._ranks), group=self._group, async_op=True)
            return work.get_future().then(lambda done: done.value()[0])
        shards = new_shards(len(gradients), self._ranks)
        if not self._fp8:
            shards.view(-1)[: len(gradients)] = gradients
            dtype = torch.float16 if gradients.dtype == torch.float16 else torch.bfloat16
            return average(shards, gradients, SixteenBits(dtype), self._group, keep_errors=False)

        # A scale that has decayed to zero leaves no gradient, and nothing to divide by.
        loss_scale = 1.0 if self._scaler is None else self._scaler.get_scale() or 1.0
        errors = self._residuals.add_to(gradients, bucket.parameters(), loss_scale, shards.view(-1))
        mean = average(shards, gradients, ScaledFp8(), self._group, keep_errors=True)
        self._residuals.stage(errors)
        # A callback must not hold the group, which aborts if one of its own threads frees it.
        return mean.then(self._residuals.note_result)


# Not annotated: torch accepts only GradBucket, which a build without torch.distributed lacks.
def _compression_hook(state, bucket):  # type: ignore[no-untyped-def]
    with torch.no_grad():
        return state._average(bucket)
