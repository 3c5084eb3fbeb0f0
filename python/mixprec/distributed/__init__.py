"""Training across processes, on ``torch.distributed``."""

from ._amax import reduce_amax, reduce_amax_at_each_step

__all__ = ["reduce_amax", "reduce_amax_at_each_step"]
