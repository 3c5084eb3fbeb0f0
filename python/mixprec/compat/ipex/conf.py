"""``ipex.AmpConf``."""

import torch

__all__ = ["AmpConf"]


class AmpConf:
    """Names the dtype of a region. ``torch.float32`` means stock maths."""

    def __init__(
        self, mixed_dtype: torch.dtype = torch.bfloat16, configure_file: str | None = None
    ) -> None:
        if mixed_dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(
                f"mixed_dtype must be torch.float32, bfloat16 or float16, got {mixed_dtype!r}"
            )
        self.dtype = mixed_dtype
        self.configure_file = configure_file
