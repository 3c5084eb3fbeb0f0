"""``autotune``, whose only choice is how much to calibrate."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from mixprec.compat.ipex.quantization._preparation import convert, prepare
from mixprec.compat.ipex.quantization._qconfigs import (
    default_static_qconfig,
    get_smooth_quant_qconfig_mapping,
)


def autotune(
    model: nn.Module,
    calib_dataloader: Any,
    calib_func: Callable[[nn.Module], object] | None = None,
    eval_func: Callable[[nn.Module], float] | None = None,
    op_type_dict: Any = None,
    smoothquant_args: dict[str, Any] | None = None,
    sampling_sizes: list[int] | None = None,
    accuracy_criterion: dict[str, float] | None = None,
    tuning_time: float = 0,
) -> Any:
    """A prepared copy, from the first of the ``sampling_sizes`` that is accurate enough."""
    if op_type_dict:
        raise NotImplementedError("mixprec has no op_type_dict: pass a QConfig to prepare")
    criterion = accuracy_criterion or {"relative": 0.01}
    if list(criterion) not in (["relative"], ["absolute"]):
        raise ValueError(f"accuracy_criterion has 'relative' or 'absolute', got {criterion!r}")
    qconfig = get_smooth_quant_qconfig_mapping() if smoothquant_args else default_static_qconfig
    baseline = 0.0 if eval_func is None else float(eval_func(model))
    needed = baseline - criterion.get("absolute", 0) - criterion.get("relative", 0) * abs(baseline)
    scores = []
    for size in sampling_sizes or [100]:
        prepared = prepare(model, qconfig)
        with torch.no_grad():
            if calib_func is None:
                _run(prepared, calib_dataloader, size)
            else:
                calib_func(prepared)
        if eval_func is None:
            return prepared
        scores.append(float(eval_func(convert(prepared))))
        if scores[-1] >= needed:
            return prepared
    raise RuntimeError(
        f"int8 scores {scores} where {needed} is needed, and mixprec tries no other recipe: use "
        "default_dynamic_qconfig_mapping, or exclude the worst layers in mixprec.quantize"
    )


def _run(model: nn.Module, loader: Any, samples: int) -> None:
    """A batch is the inputs, or a pair of those and the labels."""
    batches = math.ceil(samples / (getattr(loader, "batch_size", None) or 1))
    for batch in itertools.islice(loader, batches):
        inputs = batch[0] if isinstance(batch, tuple | list) and len(batch) == 2 else batch
        if isinstance(inputs, Mapping):
            model(**inputs)
        else:
            model(*inputs if isinstance(inputs, tuple | list) else [inputs])
