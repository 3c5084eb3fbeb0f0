"""Measures each way on a copy of the model. No two copies exist at once."""

import contextlib
import copy
import math
import statistics
import time
import warnings
from functools import partial

import torch
from torch.nn import Module

from mixprec._core.checks import gist
from mixprec._tools import timing
from mixprec._tools.compare import calls
from mixprec._tools.compare.memory import let_go, memory_of
from mixprec._tools.compare.outcomes import Outcome
from mixprec._tools.compare.pace import Sample, steadied, stretch
from mixprec._tools.compare.result import Candidate
from mixprec._tools.compare.ways import COMPILE, TO_BF16, Way
from mixprec._tools.compare.work import Work

BUDGET_SECONDS = 2.0  # for the timed runs of each copy
# A run is far too slow at so many times fp32's, and so many seconds more.
SLOWEST_FACTOR, GRACE_SECONDS = 3, 1.0
_MOST_FP32_ERROR = 1e-3  # between two runs, which may add in different orders


def _side(work: Work, model: Module) -> timing.Side:
    return timing.Side(partial(work.call, model), work.setting)


def _samples(side: timing.Side, limit: float = math.inf) -> list[Sample]:
    samples: list[Sample] = []
    deadline = time.perf_counter() + BUDGET_SECONDS
    while len(samples) < timing.MIN_ROUNDS or time.perf_counter() < deadline:
        samples += stretch(side)
        if min(samples).seconds > limit:
            raise calls.TooSlow
    return samples


class Trials:
    """It starts by measuring `fp32`, whose errors are the user's and so are raised."""

    def __init__(self, model: Module, work: Work, fp32: Way) -> None:
        self._model, self._work, self._fp32 = model, work, fp32
        work.rehearse(self._copy(fp32))
        self._reference = work.observe(self._copy(fp32))
        _check_reference(self._reference, work.training)
        stock = self._copy(fp32)
        if work.observe(stock).error(self._reference)[0] > _MOST_FP32_ERROR:
            raise ValueError("run gives different results each time; fix its inputs and its seeds")
        memory = memory_of(stock, partial(timing.sample, _side(work, stock)))
        samples = _samples(_side(work, stock))
        self._recent, self._all_fp32 = samples, list(samples)
        self._seconds = statistics.median(x.seconds for x in samples)
        self._limit = SLOWEST_FACTOR * max(self._reference.seconds, self._seconds) + GRACE_SECONDS
        self.stock = Candidate(fp32, memory_bytes=memory, error=0.0)
        self._note_times(self.stock, samples, [samples], self._reference.seconds)

    def measure(self, way: Way) -> Candidate:
        candidate = Candidate(way)
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("default", UserWarning)  # Such as that no layer was converted.
            try:
                samples, first_seconds = self._try(candidate, way)
            except calls.TooSlow:
                times = f"{self._limit:.1f} s, against fp32's {self._seconds:.2g} s"
                return Candidate(way, f"Abandoned: a run took over {times}.")
            except Exception as error:
                hints = ["It needs float inputs in the model's dtype."] * (TO_BF16 in way.steps)
                reason = f"It failed with {type(error).__name__}: {gist(error)}"
                return Candidate(way, reason, hints)
        candidate.notes += dict.fromkeys(gist(each.message) for each in heard)
        # A machine's speed drifts, so fp32 is timed just before and just after.
        after = _samples(_side(self._work, self._copy(self._fp32)))
        self._all_fp32 += after
        self._note_times(candidate, samples, [self._recent, after], first_seconds)
        self._recent = after
        return candidate

    def note_seconds(self, candidates: list[Candidate]) -> None:
        """Last, since fp32's first runs fault in the most pages and would set the scale badly."""
        fp32_seconds = statistics.median(x.seconds for x in self._all_fp32)
        for each in candidates:
            if each.speedup is not None:
                each.seconds = fp32_seconds / each.speedup

    def _try(self, candidate: Candidate, way: Way) -> tuple[list[Sample], float]:
        model = self._copy()
        autocast = torch.autocast("cpu", torch.bfloat16)
        work = self._work.inside(autocast) if way.is_autocast else self._work
        side, start = _side(work, model), time.perf_counter()
        way.apply(model)
        first_seconds = time.perf_counter() - start
        # A capture may take long, and would see the checks.
        limit = calls.time_limit(model, self._limit)
        with contextlib.nullcontext() if COMPILE in way.steps else limit:
            if work.has_dropout:
                first_seconds += timing.sample(side)
            else:  # First, since a run may change the model's state.
                first_seconds += self._judge(candidate, work.observe(model))
        candidate.memory_bytes = memory_of(model, partial(timing.sample, side))
        samples = _samples(side, self._limit)
        if work.has_dropout:  # Last, since a compiled model then starts over.
            self._judge(candidate, work.observe(model))
        return samples, first_seconds

    def _copy(self, way: Way | None = None) -> Module:
        let_go()
        try:
            model = copy.deepcopy(self._model)
        except Exception as error:
            raise ValueError(f"compare cannot copy the model: {gist(error)}") from error
        model.train(self._work.training)
        for parameter in model.parameters():
            if not parameter.is_leaf:  # A scripted part's would pass its gradient to the original.
                parameter.detach_().requires_grad_()
        if way is not None:
            way.apply(model)
        return model

    def _judge(self, candidate: Candidate, outcome: Outcome) -> float:
        candidate.error, remark = outcome.error(self._reference)
        candidate.notes += [remark] if remark else []
        return outcome.seconds

    def _note_times(
        self,
        candidate: Candidate,
        samples: list[Sample],
        around: list[list[Sample]],
        first_seconds: float,
    ) -> None:
        own = steadied(samples, self._all_fp32)
        fp32 = [statistics.median(steadied(each, self._all_fp32)) for each in around]
        candidate._speedups = [theirs / ours for theirs in fp32 for ours in own]
        candidate.speedup = statistics.mean(fp32) / statistics.median(own)
        usual_seconds = statistics.median(x.seconds for x in samples)
        candidate.startup_seconds = max(first_seconds - usual_seconds, 0.0)


def _check_reference(outcome: Outcome, training: bool) -> None:
    if training and not outcome.gradients:
        raise ValueError("the loss gives no parameter of the model a gradient")
    floats = [*outcome.gradients.values(), *outcome.values.floats()]
    if any(x.isnan().any() for x in floats):
        raise ValueError("run gives NaN in stock fp32, so there is nothing to compare with")
    if not (floats or outcome.scores.calls):
        raise ValueError("neither run nor the model returns floats whose error could be measured")
