"""Choosing the weights that take 4 bits, and fitting their groups to the inputs that they meet.

The inputs are measured on the model after a plain rounding, so it never has to exist in floats.
"""

import copy
import math
import os
import statistics
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mixprec._core import integration
from mixprec._ops.frozen import INT4, int4
from mixprec._quantization.calibrate import calibrate
from mixprec._quantization.calibration import Calibration, as_calibration
from mixprec._quantization.layers import InputMode, freeze, round_weight, rows_of
from mixprec._quantization.observers import MeanSquares
from mixprec.nn._conversion.kinds import is_mixture, may_be_int4
from mixprec.nn._frozen.int4 import store_int4

DEFAULT_GROUP_SIZE = 32
_FLOOR = 0.01  # of an input's importance, as a share of the mean
_STANDS_OUT = 1.5  # times the median error. In GPT-2 and SmolLM2, no layer passes 1.35.
_INNER = "down_proj"  # Inside a mixture, each expert has features of its own.
_UNREACHED = "rounded without knowing its inputs"
_NO_DATA = (
    "so int4 weights are rounded without knowing their inputs, which is less accurate; "
    "pass a calibration from mixprec.calibrate"
)


class Fitted(NamedTuple):
    """A weight that has been frozen with a plain rounding."""

    name: str
    layers: list[nn.Module]
    read: Callable[[], Tensor]  # its float values


def precision_for(
    layers: Sequence[nn.Module], name: str, wanted: torch.dtype, group_size: int, heads: set[int]
) -> torch.dtype:
    """What an int4 model does not hold at 4 bits, it holds in int8."""
    if wanted is not INT4:
        return wanted
    if not all(may_be_int4(layer) and id(layer) not in heads for layer in layers):
        return torch.int8
    shape = getattr(layers[0], name).shape
    rows, experts = rows_of(layers[0], torch.empty(shape, device="meta"))
    codes, scales = map(math.prod, int4.packed_shapes(rows.shape, group_size, experts or 1))
    is_smaller = 0 < codes + 2 * scales < rows.numel()  # A narrow matrix is mostly padding.
    return INT4 if is_smaller and rows.shape[1] <= int4.MAX_DEPTH else torch.int8


def head_ids(model: nn.Module) -> set[int]:
    """With the routers of mixtures, whose errors would change which experts run."""
    routers = [
        layer
        for parent in model.modules()
        for experts in filter(is_mixture, parent.children())
        for layer in parent.modules()
        if getattr(layer, "out_features", None) == len(experts.down_proj)  # type: ignore[arg-type]
    ]
    return set(map(id, [*integration.active.heads(model), *routers]))


def fit(
    model: nn.Module,
    weights: list[Fitted],
    group_size: int,
    calibration: Calibration | str | os.PathLike[str] | None,
    modes: Mapping[int, InputMode],
    progress: Callable[[list[Fitted]], Iterable[Fitted]] = iter,
) -> None:
    weights = [x for x in weights if not getattr(x.layers[0], x.name).is_meta]
    if not weights:
        return
    known = (
        _random_calibration(model, weights) if calibration is None else as_calibration(calibration)
    )
    importances = _importances(model, weights, known, is_given=calibration is not None)
    errors = []

    def noted(layers: list[nn.Module], note: str | None) -> dict[int, InputMode]:
        return {id(x): modes[id(x)]._replace(note=note) for x in layers}

    with torch.inference_mode(False), torch.no_grad():
        for (name, layers, read), importance in zip(progress(weights), importances, strict=True):
            rows, experts = rows_of(layers[0], read())
            note = _UNREACHED if importance is None and name != _INNER else None
            even = rows.new_ones(rows.shape[1], dtype=torch.float32)
            matrix, error = int4.round_to_groups(
                rows, group_size, even if importance is None else importance
            )
            freeze(layers, name, store_int4(matrix, group_size, experts), noted(layers, note))
            errors.append(error)
            del rows, matrix
    usual = statistics.median(errors)
    for (name, layers, read), error in zip(weights, errors, strict=True):
        if error > _STANDS_OUT * usual > 0:
            note = f"its {name} is int8, for {error / usual:.1f} times the usual error in int4"
            freeze(layers, name, round_weight(layers, read(), torch.int8), noted(layers, note))


def _random_calibration(model: nn.Module, weights: list[Fitted]) -> Calibration:
    """On copies, since some models change themselves or their weights as they run."""
    result, parts = Calibration(), integration.active.language_models(model)
    if not parts:
        warnings.warn(f"the model is no language model, {_NO_DATA}", stacklevel=1)
    # These are about to be replaced, so the copies may share them.
    shared = [getattr(layers[0], name).stored for name, layers, _ in weights]
    for path, part in parts.items():
        found = Calibration()
        try:
            twin = copy.deepcopy(part, {id(x): x for x in shared}).eval()
            with (
                calibrate(twin) as found,
                torch.no_grad(),
                torch.autocast("cpu", enabled=False),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                integration.active.run_on_random_tokens(twin)
        except Exception as error:
            warnings.warn(f"the model fails on random tokens ({error!r}), {_NO_DATA}", stacklevel=1)
        result.mean_squares |= {f"{path}.{k}".strip("."): x for k, x in found.mean_squares.items()}
    return result


def _importances(
    model: nn.Module, weights: list[Fitted], calibration: Calibration, is_given: bool
) -> list[Tensor | None]:
    """Of each weight's columns, if they are known."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in calibration.mean_squares if is_given else ():
        if name not in modules or not may_be_int4(modules[name]):
            raise calibration.fault(
                name, "its mean squares are unused: the model has no such layer"
            )
    if is_given and not calibration.mean_squares:
        warnings.warn(f"the calibration has no mean squares, {_NO_DATA}", stacklevel=1)
    names = {id(modules.get(name)): name for name in calibration.mean_squares}
    importances = []
    for name, layers, _ in weights:
        depth = getattr(layers[0], name).stored.shape[1]
        importance = None
        if name != _INNER and (entry := names.get(id(layers[0]))) is not None:
            squares = MeanSquares.decoded(calibration.mean_squares[entry])
            if len(squares) != depth:
                raise calibration.fault(entry, f"it has {len(squares)} mean squares, not {depth}")
            importance = squares + _FLOOR * squares.mean()
        importances.append(importance)
    return importances
