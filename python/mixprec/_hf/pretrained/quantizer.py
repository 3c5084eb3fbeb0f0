"""The quantization method "mixprec" of transformers.

This is imported while transformers is still importing its models, so it must not import them.
"""

import json
import os
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mixprec._core.numerics import Precision
from mixprec._core.selection import Patterns
from mixprec._hf.pretrained.request import HALF_DTYPES, Request, check_packages, parse_request
from mixprec._hf.quantization_config import METHOD, UNRENAMED
from mixprec._quantization import Calibration


@register_quantization_config(METHOD)
class QuantizationConfig(QuantizationConfigMixin):
    """For the ``quantization_config`` of any ``from_pretrained`` in transformers.

    The arguments are those of ``mixprec.from_pretrained``.
    """

    quant_method = METHOD
    _loader: Any = None  # from mixprec.from_pretrained, which checks more than transformers does
    group_size: int | None = None

    def __init__(
        self,
        precision: Precision | None = "int8",
        activations: str | None = "auto",
        calibration: Calibration | str | os.PathLike[str] | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        *,
        group_size: int | None = None,
    ) -> None:
        request = parse_request(precision, activations, calibration, include, exclude, group_size)
        self.precision, self.activations, self.calibration = precision, activations, calibration
        self.include, self.exclude = request.include, request.exclude
        self.group_size = group_size

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        arguments = {k: v for k, v in config_dict.items() if k not in ("quant_method", UNRENAMED)}
        config = cls(**arguments, **kwargs)
        setattr(config, UNRENAMED, config_dict.get(UNRENAMED))
        return config

    def to_dict(self) -> dict[str, Any]:
        """What JSON cannot hold is given as text. A loaded model gets a section of its own."""
        public = {name: x for name, x in vars(self).items() if not name.startswith("_")}
        return json.loads(json.dumps({"quant_method": METHOD, **public}, default=str))

    def __deepcopy__(self, memo: Any) -> "QuantizationConfig":
        return self  # A predicate may not be copyable.


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    def __init__(self, config: QuantizationConfig, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        check_packages()
        from mixprec._hf.pretrained.loader import Loader

        request, section = Request(), None
        if self.pre_quantized:  # A saved folder comes back as it was.
            section = config.to_dict()
        else:
            request = parse_request(
                config.precision,
                config.activations,
                config.calibration,
                config.include,
                config.exclude,
                config.group_size,
            )
        self._loader = config._loader or Loader(request, section, None)

    def update_device_map(self, device_map: Any) -> Any:
        devices = device_map.values() if isinstance(device_map, dict) else ()
        if others := set(map(str, devices)) - {"cpu", "cpu:0"}:
            raise ValueError(
                f"mixprec loads a model into the CPU's memory, not onto {sorted(others)};"
                " accelerate.disk_offload can move it to a disk afterwards"
            )
        return None

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        wanted = self._loader.request.dtype
        return wanted if wanted in HALF_DTYPES and self._loader.checkpoint is None else dtype

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        self._files = kwargs["checkpoint_files"]

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        """The first call that knows how the file's keys are renamed, so reading starts here."""
        self._loader.read(model, self._files, weight_conversions)
        return weight_conversions

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        """The result is an ordinary model, as from ``quantize``: it can be cast and trained."""
        del model.hf_quantizer, model.config.quantization_config
        self._loader.finish(model)
        if self._loader.checkpoint is None:
            self._loader.warn(model, stacklevel=3)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True
