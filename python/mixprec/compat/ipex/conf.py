"""``ipex.AmpConf``."""

import os
from typing import Any

import torch

from mixprec import Calibration
from mixprec.compat.ipex import _toggles

__all__ = ["AmpConf"]

INT8_DTYPES = (torch.int8, torch.uint8)


class AmpConf:
    """Names the dtype of a region. ``torch.float32`` means stock maths.

    For int8 it holds scales: those of ``configure_file``, or those of a later calibration. As in
    IPEX, they also become the ones that the toggles use.
    """

    def __init__(
        self,
        mixed_dtype: torch.dtype = torch.bfloat16,
        configure_file: str | os.PathLike[str] | None = None,
    ) -> None:
        if mixed_dtype not in (torch.float32, torch.bfloat16, torch.float16, *INT8_DTYPES):
            raise ValueError(
                f"mixed_dtype must be torch.float32, bfloat16, float16 or int8, got {mixed_dtype!r}"
            )
        self.dtype = mixed_dtype
        self.configure_file = configure_file
        self._table = _toggles.ScaleTable()
        if mixed_dtype in INT8_DTYPES:
            if configure_file is not None:
                self._table = _toggles.read_table(configure_file)
            _toggles.change(table=self._table)

    def save(self, configure_file: str | os.PathLike[str]) -> None:
        _toggles.write_table(self._table, configure_file)

    def to_calibration(
        self, model: torch.nn.Module, /, *example_inputs: Any, **kwargs: Any
    ) -> Calibration:
        """The scales by layer, for ``mixprec.quantize``. The model runs once, to match them."""
        return _toggles.calibration_by_running(self._table, model, example_inputs, kwargs)
