"""The input scales of a model's Linear and convolution calls, in the order of a forward pass."""

import copy
import json
import math
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mixprec._core.atomic_files import write_atomically
from mixprec._quantization.ipex_format import MIN_MAX, MOVING_AVERAGE, CallScales, read_scales
from mixprec._quantization.json_files import read_json
from mixprec._quantization.observers import MinMax, MovingAverage
from mixprec._quantization.ranges import Step

OBSERVERS = {MIN_MAX: MinMax, MOVING_AVERAGE: MovingAverage}


def _step(observer: MinMax, unsigned: bool) -> Step | None:
    """By IPEX's rule, so that a saved file means the same to both."""
    if (seen := observer.range()) is None:
        return None
    amax = max(-seen.min, seen.max)
    return Step(amax / 255.5, 0) if unsigned else Step(amax / 127.5)


@dataclass(eq=False)
class ScaleEntry(CallScales):
    """A call's scales, and what is noted about it while a model runs."""

    observers: tuple[MinMax, MinMax] | None = None
    # The names of the layer that used it last.
    met: list[str] = field(default_factory=list)

    def fits(self, kind: str, weight: Tensor) -> bool:
        return (
            kind == self.kind and list(weight.shape[: len(self.weight_shape)]) == self.weight_shape
        )


class ScaleTable:
    """``source`` names it in errors. ``document`` is the JSON it came from, until it changes."""

    def __init__(
        self,
        entries: Iterable[ScaleEntry] = (),
        source: str = "the calibration",
        document: Any = None,
    ) -> None:
        self.entries, self.source, self.document = list(entries), source, document
        self.lock = threading.RLock()
        self.is_in_order = True
        self._takes_names = self.has_names() or not self.entries

    def check_filled(self) -> None:
        if not self.entries:
            raise RuntimeError("there are no int8 scales: run the model in calibration mode first")

    def has_names(self) -> bool:
        return any(entry.layer is not None for entry in self.entries)

    def forget_names(self) -> None:
        self._takes_names = False
        for entry in self.entries:
            entry.layer = None

    def add(self, kind: str, weight: Tensor, names: list[str]) -> ScaleEntry:
        """``names`` are those of all layers that share the weight."""
        entry = ScaleEntry(kind, f"entry {len(self.entries)}", weight_shape=list(weight.shape))
        if names and self._takes_names:
            taken = {other.layer for other in self.entries}
            entry.layer = next((name for name in names if name not in taken), names[0])
        self.entries.append(entry)
        return entry

    def observe(self, entry: ScaleEntry, input: Tensor, output: Tensor) -> None:
        if entry.observers is None:
            entry.observers = OBSERVERS[entry.algorithm](), OBSERVERS[entry.algorithm]()
        for observer, tensor in zip(entry.observers, (input, output), strict=True):
            observer.observe(tensor)
        entry.input = _step(entry.observers[0], entry.unsigned)
        entry.output = _step(entry.observers[1], False)
        self.document = None

    def drop_ranges(self) -> None:
        """Keep the scales, and let the next calibration start afresh."""
        with self.lock:
            for entry in self.entries:
                entry.observers = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())


def parse_table(document: Any, source: str) -> ScaleTable:
    document = copy.deepcopy(document)
    entries = [ScaleEntry(**vars(call)) for call in read_scales(document, source)]
    table = ScaleTable(entries, source, document)
    if isinstance(document, dict):
        table.is_in_order = sum(bool(parent["q_op_infos"]) for parent in document.values()) == 1
    return table


def read_table(path: str | os.PathLike[str]) -> ScaleTable:
    return parse_table(read_json(path), os.fspath(path))


def _multiplier(step: Step | None) -> float:
    if step is None:
        return math.inf
    if not step.zero_point:
        return min(1 / step.scale, torch.finfo(torch.float32).max)
    return 127.5 / (step.scale * max(step.zero_point, 255 - step.zero_point))


def _listed_call(position: int, entry: ScaleEntry) -> dict[str, Any]:
    return {
        "id": position,
        "name": entry.kind,
        **({} if entry.layer is None else {"layer": entry.layer}),
        "algorithm": entry.algorithm,
        "weight_granularity": "per_channel",
        "inputs_scale": [_multiplier(entry.input)],
        "outputs_scale": [_multiplier(entry.output)],
        "inputs_uint8_used": [
            entry.unsigned if entry.input is None else entry.input.zero_point == 0
        ],
        "outputs_uint8_used": [False],
        "quantized": entry.quantized,
        "weight_shape": list(entry.weight_shape),
    }


def table_document(table: ScaleTable) -> Any:
    """The JSON that the table was read from, or else the list that IPEX 1.x wrote."""
    with table.lock:
        table.check_filled()
        if table.document is not None:
            return copy.deepcopy(table.document)
        return [_listed_call(*numbered) for numbered in enumerate(table.entries)]


def write_table(table: ScaleTable, path: str | os.PathLike[str]) -> None:
    write_atomically(path, json.dumps(table_document(table), indent=4) + "\n")
