"""``ipex.llm``."""

import copy
import os
import warnings
from typing import Any

import torch

import mixprec
from mixprec._core.checks import check_model
from mixprec.compat._narrowing import narrow_for_inference
from mixprec.compat.ipex import _optimize
from mixprec.compat.ipex._settings import check_device
from mixprec.compat.ipex.quantization._preparation import quantize, read_summary, scaled_shapes
from mixprec.compat.ipex.quantization._qconfigs import recipe_of
from mixprec.nn._conversion.kinds import has_converted_form
from mixprec.nn._frozen.base import QuantizedLayer

__all__ = ["optimize"]


def optimize(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    dtype: torch.dtype = torch.float32,
    inplace: bool = False,
    device: str = "cpu",
    quantization_config: Any = None,
    qconfig_summary_file: str | os.PathLike[str] | None = None,
    low_precision_checkpoint: Any = None,
    sample_inputs: Any = None,
    deployment_mode: bool = True,
    cache_weight_for_large_batch: bool = False,
) -> Any:
    """The model in ``dtype``, quantized if configured, and compiled if ``deployment_mode``.

    With a configuration that needs a calibration but no file, it stays in float, for ``prepare``.
    """
    check_model(model)
    check_device(device)
    _optimize.check_dtype(dtype)
    if isinstance(model, torch.jit.ScriptModule):
        return model
    if model.training or optimizer is not None:
        warnings.warn("llm.optimize changes only an eval model with no optimizer", stacklevel=2)
        return model, optimizer
    if low_precision_checkpoint is not None:
        raise NotImplementedError(
            "mixprec takes no low_precision_checkpoint: load its folder with "
            "mixprec.from_pretrained, which reads GPTQ and AWQ"
        )
    recipe = None if quantization_config is None else recipe_of(quantization_config)
    calibration = mixprec.Calibration()
    if qconfig_summary_file is not None:
        if recipe is None:
            raise ValueError("qconfig_summary_file needs a quantization_config")
        calibration = read_summary(recipe, qconfig_summary_file, scaled_shapes(model))
    if "_mp_preparation" in vars(model):
        raise ValueError("the model is prepared: pass it to convert, or optimize the original")
    if not inplace:
        model = copy.deepcopy(model)
    if recipe is None:
        _optimize.optimize(model, dtype, inplace=True)
    elif recipe.calibrates and qconfig_summary_file is None:
        warnings.warn("with no qconfig_summary_file, the model stays in float", stacklevel=2)
        return model
    else:
        quantize(model, recipe, calibration)
        if dtype in (torch.bfloat16, torch.float16):
            _narrow_quantized(model, dtype)
    return mixprec.compile(model) if deployment_mode else model


def _narrow_quantized(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """``model.to`` would also round buffers, such as rotary frequencies."""
    narrow_for_inference(model, dtype)
    for layer in model.modules():
        if isinstance(layer, QuantizedLayer):
            layer.to(dtype)  # Its codes stay, but an embedding's output follows.
    if any(has_converted_form(x) and not isinstance(x, QuantizedLayer) for x in model.modules()):
        mixprec.convert(model, dtype)
