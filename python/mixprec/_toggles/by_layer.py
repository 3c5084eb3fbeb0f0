"""A scale table as a ``Calibration``, which ``quantize`` takes."""

import copy
from typing import Any

from torch import nn

from .._arguments import check_model
from .._dry_run import dry_run
from .._quantization.calibration import Calibration, Step
from .._quantization.static import takes_scale
from .layouts import parse_table, resembles_table
from .switch import changed
from .table import Entry, ScaleTable


def _covering(steps: list[Step]) -> Step | None:
    """One grid for all calls of a layer."""
    if len(set(steps)) < 2 or all(step.zero_point is None for step in steps):
        return max(steps, key=lambda step: step.scale, default=None)
    grids = [(scale, 128 if zero is None else zero) for scale, zero in steps]
    below = max(scale * zero for scale, zero in grids)
    scale = (below + max(scale * (255 - zero) for scale, zero in grids)) / 255
    return Step(scale, round(below / scale))


def _by_layer(source: str, named: list[tuple[str, Entry]]) -> Calibration:
    """A layer that is marked as not quantized gets no scale, so it has to be excluded."""
    calibration = Calibration(source=source)
    calls: dict[str, list[Entry]] = {}
    for name, entry in named:
        calls.setdefault(name, []).append(entry)
    for name, entries in calls.items():
        if all(entry.quantized for entry in entries):
            calibration.layers[name] = _covering([e.input for e in entries if e.input is not None])
            if entries[0].weight_shape:
                calibration.shapes[name] = entries[0].weight_shape
    return calibration


def calibration_from_ipex(document: Any, source: str) -> Calibration | None:
    """None if the JSON is in no layout of IPEX's."""
    if not resembles_table(document):
        return None
    table = parse_table(document, source)
    if not table.has_names():
        raise ValueError(
            f"{table.source} lists calls without the names of their layers; match them to a model"
            " with mixprec.compat.ipex.AmpConf(torch.int8, path).to_calibration(model, example)"
        )
    return _by_layer(table.source, [(e.layer, e) for e in table.entries if e.layer is not None])


def calibration_by_running(
    table: ScaleTable, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Calibration:
    """One forward pass tells the layer of each entry. It changes no state."""
    check_model(model)
    table.check_filled()
    table = copy.deepcopy(table)
    for entry in table.entries:
        entry.met = [] if entry.layer is None else [entry.layer]
    flags = {"int8": True, "bf16": False, "calibrating": False, "uses_our_kernels": True}
    with dry_run(model), changed(table=table, **flags):
        model(*args, **kwargs)
    modules = dict(model.named_modules(remove_duplicate=False))
    first_names = {id(module): name for name, module in model.named_modules()}
    met = [(modules[name], entry) for entry in table.entries for name in entry.met]
    named = [(first_names[id(layer)], entry) for layer, entry in met if takes_scale(layer)]
    return _by_layer(table.source, named)
