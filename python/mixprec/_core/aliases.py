"""Where the classes and functions that released pickles name live now."""

import functools
import pkgutil
import sys
from types import ModuleType

from mixprec._core import recipes

# Relative to the package. A "module:name" entry takes precedence over its module's.
MOVED = {
    "_autocast.regions": "_core.precedence",
    "_backends": "_core.backends",
    "_checkpoints.load": "_tools.checkpoints.load",
    "_checkpoints.ranks": "_tools.ranks",
    "_checkpoints.save": "_tools.checkpoints.save",
    "_convert": "nn._conversion.convert",
    "_executor.errors": "_tools.executor.errors",
    "_executor.executor": "_tools.executor.executor",
    "_executor.gradients": "_tools.executor.gradients",
    "_executor.losses": "_tools.executor.losses",
    "_executor.losses:MarkedLoss": "compat.poptorch._losses:MarkedLoss",
    "_executor.ranks": "_tools.ranks",
    "_executor.schedule": "_tools.executor.schedule",
    "_ops.numerics": "_core.numerics",
    "_ops.state:exact": "_autocast:exact",
    "_optim.checkpoints": "_optim.state_dicts",
    "_optim.masters:CopyMaster": "_optim.masters:Master",
    "_pretrained.entry": "_hf.pretrained.entry",
    "_quantization.calibrate:_Watcher": "_quantization.calibrate:_InputHook",
    "_quantization.ipex_table": "compat.ipex._toggles.table",
    "_quantization.ipex_table:Entry": "compat.ipex._toggles.table:ScaleEntry",
    "_report.op_log": "_tools.report.op_log",
    "_report.report": "_tools.report.report",
    "_report.rows": "_tools.report.rows",
    "_scale_updates": "nn._scale_updates",
    "nn._classes": "nn._conversion.classes",
    "nn._frozen_weight": "nn._frozen.weight",
    "nn._loading": "nn._conversion.loading",
    "nn._quantized": "nn._frozen.layers",
    "nn._quantized_attention": "nn._frozen.attention",
    "nn._quantized_layer": "nn._frozen.base",
}


def _find(module: str, name: str) -> object:
    place = MOVED.get(f"{module}:{name}") or (module in MOVED and f"{MOVED[module]}:{name}")
    if not place or name.startswith("__"):  # Tools ask every module for its `__file__`.
        raise AttributeError(f"module 'mixprec.{module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"mixprec.{place}")


def install() -> None:
    """Call it last: an old module that still exists must have been imported."""
    for old in MOVED:
        parts = old.partition(":")[0].split(".")
        for end in range(1, len(parts) + 1):
            name = ".".join(["mixprec", *parts[:end]])
            module = sys.modules.setdefault(name, ModuleType(name))
        vars(module)["__getattr__"] = functools.partial(_find, ".".join(parts))
    # torch.load(weights_only=True) matches an allowed class by its `__module__`, and imports
    # nothing. So the recipes keep the one that released files name.
    sys.modules["mixprec._recipes"] = recipes
    for cls in (
        recipes.Format,
        recipes.Int8Recipe,
        recipes.Recipe,
        *recipes.Recipe.__subclasses__(),
    ):
        cls.__module__ = "mixprec._recipes"
