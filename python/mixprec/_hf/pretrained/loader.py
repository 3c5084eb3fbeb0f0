"""Our part in transformers' loading.

transformers would map all files at once and widen each tensor whole. So the stored tensors are
read here, one at a time. transformers deals only with those that are missing or do not fit.
"""

import re
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, initialization

from mixprec._core.selection import scope
from mixprec._hf.models import unsupported
from mixprec._hf.pretrained.files import open_files
from mixprec._hf.pretrained.fill import choose, fill, fit, rounds_floats
from mixprec._hf.pretrained.names import renamed
from mixprec._hf.pretrained.plan import Checkpoint, plan
from mixprec._hf.pretrained.request import HALF_DTYPES, Request
from mixprec._hf.quantization_config import is_ours, update_configs
from mixprec._ops.frozen import INT4
from mixprec._quantization import layers, quantize
from mixprec.nn._conversion.convert import convert
from mixprec.nn._conversion.coverage import warn_if_much_is_left
from mixprec.nn._conversion.kinds import has_quantized_form


class Loader:
    """Loads one model. Without a ``checkpoint`` it opens the files that transformers found."""

    def __init__(self, request: Request, section: Any, checkpoint: Checkpoint | None) -> None:
        self.request, self.section, self.checkpoint = request, section, checkpoint
        self.has_model = False
        # The model's attributes that `read` replaced. It is None if nothing was read.
        self._originals: dict[str, Any] | None = None
        self._notes: list[str] = []
        self._files = ExitStack()  # They stay open until `finish`, since int4 reads them twice.
        self._rounds = False

    def read(self, model: PreTrainedModel, files: list[str] | None, conversions: list[Any]) -> None:
        """Fills the model from the files, before transformers would."""
        self.has_model = True
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("mixprec cannot load a model in shards; pass no distributed_config")
        if files is None:  # The user's state dict is in memory already.
            return
        with torch.inference_mode(False), torch.no_grad():
            checkpoint = self.checkpoint
            if checkpoint is None:
                paths = list(map(Path, files))
                checkpoint = Checkpoint(paths[0], open_files(paths, self._files), False)
            keep_in_fp32(model)
            planned, unused, self._notes = plan(model, checkpoint, self.section, conversions)
            is_frozen = is_ours(self.section) or any(item.rounded for item in planned)
            if self.request.dtype is None and not (is_frozen and self.request.include is None):
                raise ValueError(
                    f"{checkpoint.listing.parent} has float weights to round, so precision must"
                    " be 'int8', 'int4', 'fp8', 'bf16' or 'fp16'"
                )
            self._rounds = rounds_floats(planned, self.request)
            self._choices = choose(model, planned, self.request)
            self._planned = planned
            stored = [item for item in planned if not item.is_computed]
            left = model.state_dict()
            fill(model, stored, self._choices)

        filled = [name for item in stored for name in item.names]
        for name in filled:
            del left[name]
        keep_values(map(model.get_parameter_or_buffer, filled))
        if unused and checkpoint.is_strict:
            self._notes.append(
                f"{type(model).__name__} does not use {list(unused)} of {checkpoint.listing}"
            )
        reported = [] if checkpoint.is_strict else [renamed(key, conversions) for key in unused]
        # Until `finish`, hide the filled tensors and their keys from transformers.
        overrides = {
            "state_dict": left.copy,
            "all_tied_weights_keys": {
                key: x for key, x in model.all_tied_weights_keys.items() if key in left
            },
            "_keys_to_ignore_on_load_unexpected": {
                f"^(?!(?:{'|'.join(map(re.escape, reported))})$)"
            },
        }
        self._originals = {name: vars(model).get(name) for name in overrides}
        vars(model).update(overrides)

    def finish(self, model: PreTrainedModel) -> None:
        """Runs after transformers has initialised the tensors that were missing."""
        dtype, activations, calibration, include, exclude, group_size = self.request
        for name, value in (self._originals or {}).items():
            delattr(model, name) if value is None else setattr(model, name, value)
        with self._files, torch.inference_mode(False), torch.no_grad():
            if self._originals is not None:
                planned, self._planned = self._planned, []
                fill(model, [item for item in planned if item.is_computed], self._choices)
                fit(model, planned, self._choices, self.request)
            if dtype in HALF_DTYPES:
                update_configs(convert(model, dtype, None, include, exclude))
            elif self._originals is not None:
                layers.adapt_model(model)
            elif dtype is not None:
                activations = "dynamic" if activations == "auto" else activations
                size = group_size if dtype is INT4 else None
                quantize(model, dtype, activations, calibration, include, exclude, group_size=size)

    def warn(self, model: PreTrainedModel, stacklevel: int) -> None:
        """It is a separate step, so that the warnings can point at the user's call."""
        for note in self._notes:
            warnings.warn(note, stacklevel=stacklevel + 1)
        if not self._rounds:
            return
        if not self._choices.dtypes:
            message = "mixprec found no layer to quantize; print(mixprec.report(model)) says why"
            warnings.warn(message, stacklevel=stacklevel + 1)
        else:
            filters = self.request.include, self.request.exclude
            wanted = scope(model, has_quantized_form, *filters)
            warn_if_much_is_left(model, wanted, stacklevel=stacklevel + 1)


def keep_values(tensors: Iterable[Any]) -> None:
    """Marks them so that transformers does not initialise them at random."""
    probe: Any = torch.ones(1, device="cpu")
    for tensor in (probe, *tensors):
        tensor._is_hf_initialized = True
    if not initialization.zeros_(probe):
        raise RuntimeError(unsupported("from_pretrained", "it would overwrite loaded weights"))


def keep_in_fp32(model: PreTrainedModel) -> None:
    """Some models overflow in 16 bits, and name the layers that must stay in fp32."""
    for pattern, dtype in model._get_dtype_plan(model.config.dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(dtype)
