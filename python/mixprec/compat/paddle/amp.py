"""``paddle.amp``."""

import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch.nn import Module

import mixprec
from mixprec._core.checks import check_model
from mixprec._core.commits import finish
from mixprec._optim.attach import check_optimizer
from mixprec._torch.modules import state_dict_hooks
from mixprec.compat._narrowing import narrow_for_inference
from mixprec.compat.paddle._operators import PROMOTING, translate
from mixprec.compat.paddle._scaler import GradScaler

__all__ = ["GradScaler", "amp_guard", "auto_cast", "decorate"]

_NARROW = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_SAVED = {**_NARROW, "float32": torch.float32, "float64": torch.float64}
_LEVELS = {"O0": "O0", "OD": "O1", "O1": "O1", "O2": "O2"}


def _look_up(argument: str, name: object, table: dict[str, Any]) -> Any:
    for key, value in table.items():
        if key.lower() == str(name).lower().removeprefix("torch."):
            return value
    raise ValueError(f"{argument} must be one of {list(table)}, got {name!r}")


def auto_cast(
    enable: bool = True,
    custom_white_list: Collection[str] | None = None,
    custom_black_list: Collection[str] | None = None,
    level: str = "O1",
    dtype: str = "float16",
    use_promote: bool = True,
) -> mixprec.autocast:
    """``mixprec.autocast``, with Paddle's names for levels and operators."""
    our_level = _look_up("level", level, _LEVELS)
    if not enable or our_level == "O0":
        return mixprec.autocast(enabled=False)
    deny = translate("custom_black_list", custom_black_list)
    # Two of Paddle's operators may be one of torch's, which then stays in fp32.
    allow = translate("custom_white_list", custom_white_list) - deny
    if both := set(custom_white_list or ()) & set(custom_black_list or ()):
        raise ValueError(f"custom_white_list and custom_black_list both name {sorted(both)}")
    if level.upper() == "OD":
        deny |= PROMOTING - allow
    elif our_level == "O2" and not use_promote:
        allow |= PROMOTING - deny
    precision = _look_up("dtype", dtype, _NARROW)
    return mixprec.autocast(precision, level=our_level, allow=sorted(allow), deny=sorted(deny))


amp_guard = auto_cast


def decorate(
    models: Any,
    optimizers: Any = None,
    level: str = "O1",
    dtype: str = "float16",
    master_weight: bool | None = None,
    save_dtype: str | None = None,
    master_grad: bool = False,
    excluded_layers: Any = None,
) -> Any:
    """At O2, ``mixprec.master_weights`` in place. O1 changes nothing."""
    narrows = _look_up("level", level, {"O1": False, "O2": True})
    narrow = _look_up("dtype", dtype, _NARROW)
    if narrows:
        saved: Any = None if save_dtype is None else _look_up("save_dtype", save_dtype, _SAVED)
        for model in _listed(models):
            check_model(model)
        together = torch.nn.ModuleList(_listed(models))
        for optimizer in _listed(optimizers):
            check_optimizer(optimizer, together)
        exclude = _exclusion(together, _listed(excluded_layers))
        mastered = [] if master_weight is False else _listed(optimizers)
        if master_grad and not mastered:
            warnings.warn(
                "master_grad=True has no effect without master weights, so gradients stay 16-bit: "
                "pass optimizers, without master_weight=False",
                stacklevel=2,
            )

        def change() -> None:
            if not mastered:
                narrow_for_inference(together, narrow, exclude)
            for optimizer in mastered:
                mixprec.master_weights(
                    together, optimizer, narrow, fp32_gradients=master_grad, exclude=exclude
                )
            for model in together if saved is not None else ():
                for layer in model.modules():
                    _save_as(layer, saved)

        finish(change)
    return models if optimizers is None else (models, optimizers)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return list(value)
    return [] if value is None else [value]


def _exclusion(model: Module, entries: list[Any]) -> list[Any]:
    """``excluded_layers`` as our ``exclude``. Paddle lets it match nothing, and we do not."""
    excluded: set[Module] = set()
    for entry in entries:
        if isinstance(entry, Module):
            excluded.update(entry.modules())
        elif isinstance(entry, type) and issubclass(entry, Module):
            excluded.update(module for module in model.modules() if isinstance(module, entry))
        else:
            raise TypeError(f"excluded_layers takes layers and their classes, got {entry!r}")
    matches = any(module._parameters for module in excluded.intersection(model.modules()))
    return [lambda module: module in excluded] if matches else []


def _save_as(layer: Module, dtype: torch.dtype) -> None:
    """Adds the hook that casts the state dict, last, and removes one from an earlier call."""
    hooks = state_dict_hooks(layer)
    for key in [key for key, hook in hooks.items() if isinstance(hook, _SaveAs)]:
        del hooks[key]
    layer.register_state_dict_post_hook(_SaveAs(dtype))


class _SaveAs:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __call__(self, module: Module, state: dict[str, Any], prefix: str, _: object) -> None:
        for name, tensor in (
            *module.named_parameters(prefix.removesuffix("."), remove_duplicate=False),
            *module.named_buffers(prefix.removesuffix("."), remove_duplicate=False),
        ):
            value = state.get(name, tensor)
            # The 8-bit codes of a quantized weight are not its values.
            if value is not tensor and value.is_floating_point() and value.itemsize > 1:
                state[name] = value.to(self._dtype)
