"""IPEX's ``FP8Linear`` and ``prepare_fp8``."""

from typing import Any

import torch

import mixprec
from mixprec._core.checks import check_model
from mixprec.compat.ipex._copies import copy_together
from mixprec.compat.ipex.quantization.fp8._checkpoints import translate_extra_state
from mixprec.compat.ipex.quantization.fp8._regions import check_device
from mixprec.nn._layer import ConvertedLayer


class FP8Linear(mixprec.nn.Linear):
    """A Linear that runs in fp8 inside ``fp8_autocast``. Its output has its input's dtype."""

    _mp_generated_from = torch.nn.Linear  # What mixprec.revert makes of it.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str = "cpu",
        params_dtype: torch.dtype | None = None,
        activation_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, params_dtype)
        self._mp_unconfigure()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        try:
            translate_extra_state(state_dict, prefix)
        except ValueError as fault:
            error_messages = rest[-1]
            error_messages.append(str(fault))
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)


def prepare_fp8(
    m: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    device: torch.device | str = "cpu",
) -> Any:
    """A copy of the model whose layers follow ``fp8_autocast``.

    Given an optimizer, it returns the model and a copy of the optimizer that trains it.
    """
    check_model(m)
    check_device(device)
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}"
        )
    model, optimizer = copy_together(m, optimizer)
    for layer in mixprec.convert(model).modules():
        if isinstance(layer, ConvertedLayer):
            layer._mp_unconfigure()  # It computes as stock does outside regions.
        if type(layer) is mixprec.nn.Linear:
            layer.__class__ = FP8Linear
    return model if optimizer is None else (model, optimizer)
