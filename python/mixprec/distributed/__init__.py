"""Training across processes, on ``torch.distributed``."""

from mixprec.distributed._amax import reduce_amax, reduce_amax_at_each_step
from mixprec.distributed._compression import GradientCompression, compress_gradients

__all__ = ["GradientCompression", "compress_gradients", "reduce_amax", "reduce_amax_at_each_step"]
