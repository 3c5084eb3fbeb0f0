"""The loss scaling that the options and the optimizer ask for."""

import warnings

import torch
from torch.optim import Optimizer

import mixprec
from mixprec._optim.optimizer import parameters_of
from mixprec._torch.scaler import StepRecord, overflow_flags
from mixprec.compat.poptorch import _optimizer
from mixprec.compat.poptorch._options import Options, ReductionType


class _FixedScaler(mixprec.GradScaler):
    def unscale_(self, optimizer: Optimizer) -> None:
        super().unscale_(optimizer)
        if any(overflow_flags(StepRecord(self, optimizer).fields)):
            warnings.warn(
                "a step is skipped, since its gradients are not finite: lower loss_scaling",
                RuntimeWarning,
                stacklevel=1,
            )


def scaler_for(
    optimizer: Optimizer | None, options: Options, present: mixprec.GradScaler | None
) -> mixprec.GradScaler | None:
    """``present`` is kept if it still serves."""
    training, asked, scale = options.Training, 1.0, 1.0
    if isinstance(optimizer, _optimizer.Optimizer):
        asked = scale = optimizer.loss_scaling
        # An IPU takes the mean after backward, and the executor before it: fp16 may underflow.
        is_mean = training.accumulation_and_replication_reduction_type is ReductionType.Mean
        has_half = any(p.dtype == torch.float16 for p in parameters_of(optimizer))
        if is_mean and (asked != 1 or has_half):
            scale *= training.gradient_accumulation * options.replication_factor
    if optimizer is not None and training.automatic_loss_scaling:
        return present or mixprec.GradScaler(init_scale=2.0**16 if asked == 1 else scale)
    return None if scale == 1 else _FixedScaler(init_scale=scale, dynamic=False)
