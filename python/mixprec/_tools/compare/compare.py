"""The call itself."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module

from mixprec._compile import CompiledForward
from mixprec._core.checks import check_flag, check_model
from mixprec._core.commits import afterwards
from mixprec._core.methods import MethodInAutocast
from mixprec._core.state import process, thread
from mixprec._tools.compare import ways
from mixprec._tools.compare.memory import let_go
from mixprec._tools.compare.result import Comparison
from mixprec._tools.compare.trials import Trials
from mixprec._tools.compare.work import Work
from mixprec.nn._layer import OwnLayer

# Outputs keep a cosine of 0.995 with fp32's. int8 training converges with such gradients.
INFERENCE_TOLERANCE, TRAINING_TOLERANCE = 0.1, 0.2


def compare(
    model: Module,
    run: Callable[[Any], object],
    training: bool = False,
    tolerance: float | None = None,
) -> Comparison:
    """Times ``run`` on copies of a stock model, in stock's precisions and in ours.

    ``run(copy)`` does the real work and returns its result, or with ``training`` its loss. Print
    what this returns. Its ``best`` is the fastest candidate whose relative error against fp32 is
    within ``tolerance``, and ``best.apply(model)`` adopts it. The model itself is never run.
    """
    check_model(model)
    if not callable(run):
        raise TypeError(f"run must be a function of the model, got {type(run).__name__}")
    check_flag("training", training)
    if tolerance is None:
        tolerance = TRAINING_TOLERANCE if training else INFERENCE_TOLERANCE
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not tolerance >= 0:
        raise ValueError(f"tolerance must be None or a number from 0 up, got {tolerance!r}")
    _check_is_stock(model)
    is_fp32 = all(x.dtype is torch.float32 for x in model.parameters() if x.is_floating_point())
    start: tuple[ways.Step, ...] = () if is_fp32 else (ways.TO_FP32,)
    work = Work(run, training)
    if not training and any(x.training for x in model.modules()):
        work.remarks.append("The copies ran in eval mode, and the model is not in it.")
    with afterwards(work.reset_random_state), _progress() as bar:
        bar.set_postfix_str("stock fp32")
        trials = Trials(model, work, ways.Way("stock fp32", start))
        candidates, others = [trials.stock], ways.ways_for(model, training, work.called)
        bar.total = len(others) + 1
        for way in others:
            bar.set_postfix_str(way.name, refresh=False)
            bar.update()
            candidates.append(tried := trials.measure(way.after(*start)))
            is_gain = way is ways.CHANNELS_LAST and tried.error is not None and tried.error < 1e-3
            if is_gain and tried._is_clearly_faster_than(trials.stock):
                start += (ways.TO_CHANNELS_LAST,)
        bar.update()
    trials.note_seconds(candidates)
    del trials
    let_go()
    return Comparison(candidates, tolerance, training, work.remarks)


def _check_is_stock(model: Module) -> None:
    for name, module in model.named_modules(prefix="model"):
        # A trace keeps its attributes in an inner module.
        is_script = isinstance(module, torch.jit.ScriptModule)
        forward = getattr(module, "forward", None) if is_script else vars(module).get("forward")
        if isinstance(module, OwnLayer) or isinstance(forward, CompiledForward):
            raise ValueError(
                f"compare needs a stock model, but {name} is converted, quantized or compiled; "
                "load it again, or call mixprec.revert"
            )
        if isinstance(forward, MethodInAutocast):
            raise ValueError(
                f"compare needs a stock model, but autocast was applied to {name}; load it again"
            )
        if inspect.isfunction(forward):
            raise ValueError(
                f"{name}.forward was replaced by a function, through which a copy would run the "
                "original; compare the model before you wrap or compile it"
            )
    for name, tensor in model.named_parameters():
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is lazy; call the model once first")
        if not tensor.is_cpu:
            raise ValueError(f"compare needs a model on the CPU, but {name} is on {tensor.device}")
    if process.state.replacements or thread.state.region or torch.is_autocast_enabled("cpu"):
        raise RuntimeError("compare cannot time stock under accelerate() or in an autocast block")


@contextlib.contextmanager
def _progress() -> Iterator[Any]:
    from tqdm.auto import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # Its thread would outlive the bar.

    log = logging.getLogger("mixprec")

    def is_news(record: logging.LogRecord) -> bool:
        return "is capturing" not in record.getMessage()  # The bar says so.

    with afterwards(lambda: log.removeFilter(is_news)):
        log.addFilter(is_news)
        with Bar(desc="Comparing", unit=" candidates", leave=False, mininterval=0) as bar:
            yield bar
