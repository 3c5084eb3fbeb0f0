"""``calibrate``: watching the inputs of a model's layers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mixprec._autocast import call_unintercepted
from mixprec._core.checks import check_model
from mixprec._core.selection import Patterns, select
from mixprec._quantization.calibration import Calibration
from mixprec._quantization.observers import MeanSquares, MinMax, MovingAverage, Percentile
from mixprec._quantization.static import takes_scale, weight_shape
from mixprec.nn._conversion.bypasses import never_called
from mixprec.nn._conversion.kinds import may_be_int4


@contextlib.contextmanager
def calibrate(
    model: nn.Module,
    observer: str = "minmax",
    *,
    percentile: float | None = None,
    momentum: float | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> Iterator[Calibration]:
    """Record each layer's input while the block runs the model, for static scales or for int4.

    ``observer`` is "minmax", "moving_average" (``momentum``, by default 0.01) or "percentile"
    (``percentile``, by default 99.99). The model computes as it does outside the block.
    """
    check_model(model)
    new_observer = _observer_factory(observer, percentile, momentum)
    watched = select(model, lambda x: takes_scale(x) or may_be_int4(x), include, exclude)
    chosen = set(map(id, watched)) - never_called(model).keys()
    layers = {name: layer for name, layer in model.named_modules() if id(layer) in chosen}
    calibration = Calibration({name: None for name, layer in layers.items() if takes_scale(layer)})
    hooks = contextlib.ExitStack()
    try:
        for name, layer in layers.items():
            hook = _InputHook(calibration, name, new_observer())
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield calibration
        hooks.close()
    except BaseException:  # Unlike `with`, this also covers an interrupt on the way out.
        hooks.close()
        raise


class _InputHook:
    """A hook that keeps one layer's entry up to date, so a calibration can be saved at any time."""

    def __init__(self, calibration: Calibration, name: str, observer: MinMax) -> None:
        self._calibration, self._name, self._observer = calibration, name, observer
        self._squares = MeanSquares()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_squares": MeanSquares()} | state)  # Version 1 had none.

    def __call__(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        input = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if input is not None:
            record = self._record
            if torch.compiler.is_compiling():
                record = torch.compiler.disable(record)
            record(layer, input)

    def _record(self, layer: nn.Module, input: Tensor) -> None:
        if may_be_int4(layer) and (squares := call_unintercepted(self._squares.observe, input)):
            self._calibration.mean_squares[self._name] = squares
        if not takes_scale(layer):
            return
        call_unintercepted(self._observer.observe, input)
        self._calibration.layers[self._name] = self._observer.range()
        if (shape := weight_shape(layer)) is not None:
            self._calibration.shapes[self._name] = shape


def _observer_factory(
    observer: str, percentile: float | None, momentum: float | None
) -> Callable[[], MinMax]:
    kinds = {"minmax": MinMax, "moving_average": MovingAverage, "percentile": Percentile}
    if not isinstance(observer, str) or observer not in kinds:
        raise ValueError(f"observer must be one of {list(kinds)}, got {observer!r}")
    options = {}
    for name, value, owner, limit in (
        ("percentile", percentile, "percentile", 100),
        ("momentum", momentum, "moving_average", 1),
    ):
        if value is None:
            continue
        if observer != owner:
            raise ValueError(f"{name} needs observer={owner!r}, got {observer!r}")
        if not isinstance(value, int | float) or not 0 < value <= limit:
            raise ValueError(f"{name} must be above 0 and at most {limit}, got {value!r}")
        options[name] = value
    return functools.partial(kinds[observer], **options)
