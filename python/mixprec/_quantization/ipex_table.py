"""The input scales of a model's Linear and convolution calls, in the order of a forward pass."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from mixprec._quantization.observers import MinMax, MovingAverage
from mixprec._quantization.ranges import Step

LINEAR, CONVOLUTION = "Linear", "Convolution"
OBSERVERS = {"min_max": MinMax, "moving_averager_min_max": MovingAverage}  # As IPEX spells it.


def _step(observer: MinMax, unsigned: bool) -> Step | None:
    """By IPEX's rule, so that a saved file means the same to both."""
    if (seen := observer.range()) is None:
        return None
    amax = max(-seen.min, seen.max)
    return Step(amax / 255.5, 0) if unsigned else Step(amax / 127.5)


@dataclass(eq=False)
class Entry:
    """One call. A step of None means that calibration saw only zeros."""

    kind: str
    label: str
    layer: str | None = None
    input: Step | None = None
    output: Step | None = None
    quantized: bool = True
    unsigned: bool = False
    algorithm: str = "min_max"
    # The leading sizes of the weight, as many as are known.
    weight_shape: list[int] = field(default_factory=list)
    observers: tuple[MinMax, MinMax] | None = None
    # The names of the layer that used it last.
    met: list[str] = field(default_factory=list)

    def fits(self, kind: str, weight: Tensor) -> bool:
        return (
            kind == self.kind and list(weight.shape[: len(self.weight_shape)]) == self.weight_shape
        )

    def __str__(self) -> str:
        details = [self.kind]
        if self.layer is not None:
            details.append(f"layer {self.layer!r}")
        if self.weight_shape:
            details.append(f"weight sizes {self.weight_shape}")
        return f"{self.label} ({', '.join(details)})"


class ScaleTable:
    """``source`` names it in errors. ``document`` is the JSON it came from, until it changes."""

    def __init__(
        self, entries: Iterable[Entry] = (), source: str = "the calibration", document: Any = None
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

    def add(self, kind: str, weight: Tensor, names: list[str]) -> Entry:
        """``names`` are those of all layers that share the weight."""
        entry = Entry(kind, f"entry {len(self.entries)}", weight_shape=list(weight.shape))
        if names and self._takes_names:
            taken = {other.layer for other in self.entries}
            entry.layer = next((name for name in names if name not in taken), names[0])
        self.entries.append(entry)
        return entry

    def observe(self, entry: Entry, input: Tensor, output: Tensor) -> None:
        if entry.observers is None:
            entry.observers = OBSERVERS[entry.algorithm](), OBSERVERS[entry.algorithm]()
        for observer, tensor in zip(entry.observers, (input, output), strict=True):
            observer.observe(tensor)
        entry.input = _step(entry.observers[0], entry.unsigned)
        entry.output = _step(entry.observers[1], False)
        self.document = None

    def settle(self) -> None:
        """Keep the scales, and let the next calibration start afresh."""
        with self.lock:
            for entry in self.entries:
                entry.observers = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())
