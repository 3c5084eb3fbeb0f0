"""A scale table as a ``Calibration``, which ``quantize`` takes."""

import copy
from typing import Any

from torch import nn

from mixprec._core.checks import check_model
from mixprec._quantization.calibration import Calibration
from mixprec._quantization.static import takes_scale
from mixprec._tools.dry_run import dry_run
from mixprec.compat.ipex._toggles.switch import changed
from mixprec.compat.ipex._toggles.table import ScaleTable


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
    return Calibration._from_calls(named, table.source)
