"""``prepare`` and ``convert``: torch's observers find the scales for ``mixprec.quantize``."""

import copy
import os
import warnings
from typing import Any

import torch
from torch import Tensor, nn

import mixprec
from mixprec._core.checks import check_model
from mixprec._core.commits import finish
from mixprec._quantization.ranges import Step
from mixprec._quantization.static import takes_scale, weight_shape
from mixprec._torch.modules import AnyConvolution
from mixprec.compat.ipex._folding import fold_batch_norms, remove_dropouts
from mixprec.compat.ipex.quantization._qconfigs import Recipe, recipe_of

_Path = str | os.PathLike[str]
_Shapes = dict[str, list[int] | None]


class _Watcher:
    """The hook that shows one layer's input to its observer."""

    def __init__(self, observer: Any, shape: list[int] | None) -> None:
        self.shape = shape
        self.restart(observer)

    def restart(self, observer: Any) -> None:
        self._observer, self.has_data = copy.deepcopy(observer), False

    def __call__(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        input = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        for part in () if input is None else input.unbind() if input.is_nested else [input]:
            self._observer(part.detach().float())
            self.has_data = self.has_data or bool(part.any())

    def step(self) -> Step | None:
        if not self.has_data:
            return None
        scale, zero_point = self._observer.calculate_qparams()
        return Step(float(scale), int(zero_point) + 128 * (self._observer.dtype == torch.qint8))


class _Preparation:
    """What a prepared model carries. A copy of the model has one of its own."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.recipe, self._shapes = recipe, scaled_shapes(model)
        layers = _layers_with_scales(model) if recipe.observer else {}
        self._watchers = {k: _Watcher(recipe.observer, weight_shape(x)) for k, x in layers.items()}
        self._handles = [
            layer.register_forward_pre_hook(self._watchers[name], with_kwargs=True)
            for name, layer in layers.items()
        ]
        self._summary: mixprec.Calibration | None = None
        vars(model).update(
            _mp_preparation=self, save_qconf_summary=self.save, load_qconf_summary=self.load
        )

    def remove_from(self, model: nn.Module) -> None:
        for handle in self._handles:
            handle.remove()
        for name in ("save_qconf_summary", "load_qconf_summary", "_mp_preparation"):
            vars(model).pop(name, None)

    def calibration(self) -> mixprec.Calibration:
        """As in IPEX, a summary's scales hold until the model runs again."""
        watchers = self._watchers
        if watchers and not any(watcher.has_data for watcher in watchers.values()):
            if self._summary is None:
                raise RuntimeError(
                    "the prepared model has no scales: run it on typical inputs, or call its "
                    "load_qconf_summary"
                )
            return self._summary
        if self._summary is not None:
            watchers = {name: x for name, x in watchers.items() if name in self._summary.layers}
        result = mixprec.Calibration({name: x.step() for name, x in watchers.items()})
        result.shapes = {name: x.shape for name, x in watchers.items() if x.shape}
        return result

    def save(self, qconf_summary: _Path) -> None:
        self.calibration().save(qconf_summary)

    def load(self, qconf_summary: _Path) -> None:
        self._summary = read_summary(self.recipe, qconf_summary, self._shapes)
        for watcher in self._watchers.values():
            watcher.restart(self.recipe.observer)


def _layers_with_scales(model: nn.Module) -> dict[str, nn.Module]:
    with mixprec.calibrate(model) as empty:
        return {name: model.get_submodule(name) for name in empty.layers}


def scaled_shapes(model: nn.Module) -> _Shapes:
    """The weight's shape under each name that a summary may have."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: weight_shape(layer) for name, layer in modules if takes_scale(layer)}


def read_summary(recipe: Recipe, path: _Path, shapes: _Shapes) -> mixprec.Calibration:
    """It is checked now, since only its names are used if the model runs again."""
    if not recipe.observer:
        os.stat(path)  # Dynamic scales need nothing from it, but a wrong path is still a mistake.
        return mixprec.Calibration()
    summary = mixprec.Calibration.load(path)
    if shapes and not summary.layers:
        raise ValueError(f"{os.fspath(path)} has no static scales: calibrate with this mapping")
    for name in summary.layers:
        if name not in shapes:
            raise summary.fault(name, "the model has no such layer")
        summary._check_shape(name, shapes[name])
    return summary


def quantize(model: nn.Module, recipe: Recipe, calibration: mixprec.Calibration) -> None:
    """In place. It leaves in float the kinds of layer that IPEX would."""
    # A head cannot be quantized without the embedding that is tied to it.
    heads = {id(x.weight) for x in model.modules() if isinstance(x, nn.Linear)}
    left: set[nn.Module] = {
        layer
        for layer in model.modules()
        if (isinstance(layer, nn.Embedding) and id(layer.weight) not in heads)
        or (isinstance(layer, AnyConvolution) and not recipe.calibrates)
    }
    layers = _layers_with_scales(model) if recipe.observer else {}
    unlisted = {name: x for name, x in layers.items() if name not in calibration.layers}
    left.update(unlisted.values())
    if unlisted:
        message = f"the layers {list(unlisted)} stay in float: the summary has no scale for them"
        warnings.warn(message, stacklevel=3)
    mixprec.quantize(
        model,
        recipe.precision,
        recipe.activations,
        calibration if recipe.observer else None,
        exclude=(lambda layer: layer in left) if left else None,
        group_size=recipe.group_size,
    )


def prepare(
    model: nn.Module,
    configure: Any,
    example_inputs: Any = None,
    inplace: bool = False,
    bn_folding: bool = True,
    example_kwarg_inputs: Any = None,
) -> Any:
    """The model, ready for calibration and ``convert``. Nothing is traced, so it needs no example.

    It gains the methods ``save_qconf_summary`` and ``load_qconf_summary``.
    """
    check_model(model)
    recipe = recipe_of(configure)
    if not inplace:
        model = copy.deepcopy(model)
    if earlier := vars(model).get("_mp_preparation"):
        earlier.remove_from(model)
    if not model.training:
        if bn_folding:
            fold_batch_norms(model)
        remove_dropouts(model)
    _Preparation(model, recipe)
    return model


def convert(model: nn.Module, inplace: bool = False) -> Any:
    """The quantized form of a prepared model. It is fast without ``torch.jit.trace``."""
    check_model(model)
    if "_mp_preparation" not in vars(model):
        raise ValueError("the model is not prepared: pass what prepare returned")
    if not inplace:
        model = copy.deepcopy(model)
    preparation: _Preparation = vars(model)["_mp_preparation"]
    quantize(model, preparation.recipe, preparation.calibration())
    finish(lambda: preparation.remove_from(model))
    return model
