"""Checks of the arguments that the public functions share."""

import torch

from ._ops import Numerics
from ._recipes import BlockScaling, CurrentScaling, DelayedScaling, Format, Recipe

Precision = str | torch.dtype

_DTYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e5m2: "fp8",
    torch.int8: "int8",
}


def parse_numerics(precision: Precision, recipe: Recipe | None) -> Numerics:
    name = _DTYPE_NAMES.get(precision) if isinstance(precision, torch.dtype) else precision
    if name == "int8":
        raise ValueError(
            "precision 'int8' needs frozen, quantized weights: call mixprec.quantize(model, "
            "'int8'), or use 'bf16', 'fp16' or 'fp8' for a trainable layer or a region"
        )
    if name not in ("bf16", "fp16", "fp8"):
        raise ValueError(
            f"precision must be 'bf16', 'fp16', 'fp8' or a matching torch dtype, got {precision!r}"
        )
    if not isinstance(recipe, (CurrentScaling, DelayedScaling, BlockScaling, type(None))):
        raise TypeError(
            "recipe must be a CurrentScaling, DelayedScaling or BlockScaling object, "
            f"got {recipe!r}"
        )
    if name != "fp8":
        if recipe is not None:
            raise ValueError(f"recipe applies only to precision 'fp8', got {precision!r}")
        return Numerics(name)

    wants_e5m2 = precision == torch.float8_e5m2
    if recipe is None:
        recipe = CurrentScaling(fp8_format=Format.E5M2 if wants_e5m2 else Format.HYBRID)
    elif isinstance(precision, torch.dtype) and wants_e5m2 != (recipe.fp8_format is Format.E5M2):
        raise ValueError(f"precision {precision} contradicts the recipe's {recipe.fp8_format}")
    return Numerics(name, recipe)


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
