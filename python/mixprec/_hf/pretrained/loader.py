"""Our part in transformers' loading.

transformers would map all files at once and widen each tensor whole. So the stored tensors are
read here, one at a time, and it is left those that are missing or do not fit.
"""

import re
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from mixprec._core.selection import scope
from mixprec._hf.label import is_label, update_labels
from mixprec._hf.pretrained.files import open_files
from mixprec._hf.pretrained.fill import choose, fill, rounds_floats
from mixprec._hf.pretrained.names import renamed
from mixprec._hf.pretrained.plan import Checkpoint, plan
from mixprec._hf.pretrained.request import HALVES, Request
from mixprec._quantization import layers, quantize
from mixprec.nn._conversion.convert import convert
from mixprec.nn._conversion.coverage import warn_if_much_is_left


class Loader:
    """Loads one model. Without a ``checkpoint`` it opens the files that transformers found."""

    def __init__(self, request: Request, section: Any, checkpoint: Checkpoint | None) -> None:
        self.request, self.section, self.checkpoint = request, section, checkpoint
        self.has_model = False
        self._lent: dict[str, Any] | None = None
        self._unused_warning = ""
        self._rounds = False

    def read(self, model: PreTrainedModel, files: list[str] | None, conversions: list[Any]) -> None:
        """Before transformers loads."""
        self.has_model = True
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("mixprec cannot load a model in shards; pass no distributed_config")
        if files is None:  # The user's state dict is in memory already.
            return
        with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
            checkpoint = self.checkpoint
            if checkpoint is None:
                paths = list(map(Path, files))
                checkpoint = Checkpoint(paths[0], open_files(paths, stack), False)
            _widen_delicate(model)
            steps, unused = plan(model, checkpoint, self.section, conversions)
            is_8_bit = is_label(self.section) or any(step.rounded for step in steps)
            if self.request.dtype is None and not (is_8_bit and self.request.include is None):
                raise ValueError(
                    f"{checkpoint.listing.parent} has float weights to round, so precision must"
                    " be 'int8', 'fp8', 'bf16' or 'fp16'"
                )
            self._rounds = rounds_floats(steps, self.request)
            self._choices = choose(model, steps, self.request)
            self._computed = [step for step in steps if step.is_computed]
            stored = [step for step in steps if not step.is_computed]
            left = model.state_dict()
            fill(model, stored, self._choices)

        filled = [name for step in stored for name in step.names]
        for name in filled:
            model.get_parameter_or_buffer(name)._is_hf_initialized = True
            del left[name]
        if unused and checkpoint.is_strict:
            self._unused_warning = (
                f"{type(model).__name__} does not use {list(unused)} of {checkpoint.listing}"
            )
        reported = [] if checkpoint.is_strict else [renamed(key, conversions) for key in unused]
        # For transformers the filled tensors do not exist, and their keys are no surprise.
        lent = {
            "state_dict": left.copy,
            "all_tied_weights_keys": {
                key: x for key, x in model.all_tied_weights_keys.items() if key in left
            },
            "_keys_to_ignore_on_load_unexpected": {
                f"^(?!(?:{'|'.join(map(re.escape, reported))})$)"
            },
        }
        self._lent = {name: vars(model).get(name) for name in lent}
        vars(model).update(lent)

    def finish(self, model: PreTrainedModel) -> None:
        """After transformers has made up what was missing."""
        dtype, _, _, include, exclude = self.request
        for name, value in (self._lent or {}).items():
            delattr(model, name) if value is None else setattr(model, name, value)
        with torch.inference_mode(False), torch.no_grad():
            if self._lent is not None:
                fill(model, self._computed, self._choices)
            if dtype in HALVES:
                update_labels(convert(model, dtype, None, include, exclude))
            elif self._lent is not None:
                layers.finish(model)
            elif dtype is not None:
                quantize(model, dtype, *self.request.for_quantize())

    def warn(self, model: PreTrainedModel, stacklevel: int) -> None:
        """Apart from the rest, so that the warnings can point at the user's call."""
        if self._unused_warning:
            warnings.warn(self._unused_warning, stacklevel=stacklevel + 1)
        if not self._rounds:
            return
        if not self._choices.dtypes:
            message = "mixprec found no layer to quantize; print(mixprec.report(model)) says why"
            warnings.warn(message, stacklevel=stacklevel + 1)
        else:
            filters = self.request.include, self.request.exclude
            wanted = scope(model, layers.has_quantized_form, *filters)
            warn_if_much_is_left(model, wanted, stacklevel=stacklevel + 1)


def _widen_delicate(model: PreTrainedModel) -> None:
    """Some models overflow unless a few of their layers stay wide."""
    for pattern, wide in model._get_dtype_plan(model.config.dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(wide)
