"""What ``compare`` returns."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from torch.nn import Module

from mixprec._core.checks import check_model
from mixprec._tools import layout
from mixprec._tools.compare.ways import Way

_Model = TypeVar("_Model", bound=Module)
_LEAST_NOISE = 0.03
_MOST_NOISE = 1.5  # between speed-ups that cannot be told apart


@dataclass(repr=False)
class Candidate:
    """One way to run the model. It has figures unless it has a `problem`."""

    _way: Way
    problem: str | None = None
    notes: list[str] = field(default_factory=list)
    seconds: float | None = None
    speedup: float | None = None
    memory_bytes: int | None = None
    startup_seconds: float | None = None
    error: float | None = None
    _speedups: list[float] = field(default_factory=list)  # of each timed run

    @property
    def name(self) -> str:
        return self._way.name

    @property
    def code(self) -> str:
        return self._way.code

    @property
    def is_stock(self) -> bool:
        return self.name.startswith("stock")

    def apply(self, model: _Model) -> _Model:
        """Changes the model in place, as `code` does, and returns it."""
        check_model(model)
        if self.problem is not None:
            raise ValueError(f"{self.name} cannot be applied. {self.problem}")
        self._way.apply(model)
        return model

    def _is_clearly_faster_than(self, other: "Candidate") -> bool:
        slow = statistics.quantiles(self._speedups, method="inclusive")[0]
        fast = statistics.quantiles(other._speedups, method="inclusive")[2]
        return slow > fast * (1 + _LEAST_NOISE)

    def __repr__(self) -> str:
        figures = self.problem or f"{self.speedup:.2f}x, error {self.error:.2g}"
        return f"Candidate({self.name}: {figures})"


@dataclass(repr=False)
class Comparison:
    """Iterate over it for the candidates, or index it by name. The first is stock fp32."""

    _candidates: list[Candidate]
    tolerance: float
    training: bool
    _remarks: list[str]

    def __iter__(self) -> Iterator[Candidate]:
        return iter(self._candidates)

    def __getitem__(self, name: str) -> Candidate:
        return {each.name: each for each in self}[name]

    @property
    def best(self) -> Candidate:
        """The fastest one whose error is within the tolerance."""
        return self._ranked()[0]

    def _ranked(self) -> list[Candidate]:
        allowed = (x for x in self if x.error is not None and x.error <= self.tolerance)
        return sorted(allowed, key=lambda x: -(x.speedup or 0))

    def _verdict(self) -> Iterator[str]:
        best, *others = self._ranked()
        within = f"an error of at most {self.tolerance:g}"
        if best.is_stock:
            yield f"Stock PyTorch is the fastest here with {within}: {best.name}."
        else:
            stock = next(x for x in others if x.is_stock)
            assert best.speedup and stock.speedup
            gains = f"{best.speedup:.2f}x as fast as stock fp32"
            if stock is not self._candidates[0]:
                gains += f", and {best.speedup / stock.speedup:.2f}x as fast as {stock.name}"
            yield f"The fastest with {within} is {best.name}: {gains}."

    def _doubts(self) -> Iterator[str]:
        best, *others = self._ranked()
        near = [x for x in others if not best._is_clearly_faster_than(x)]
        if near:
            yield f"Within noise of it: {'; '.join(x.name for x in near)}."
        if any(_MOST_NOISE * (x.speedup or 0) < (best.speedup or 0) for x in near):
            yield "The times varied too much to trust. Compare again while nothing else runs."

    def __repr__(self) -> str:
        notes = layout.Notes()
        error = "Gradients' error" if self.training else "Error"
        headings = ["Candidate", "Time", "Speed-up", "Memory", "Start-up", error, "Notes"]
        rows = [[x.name, *_figures(x), notes.cite(x.problem, *x.notes)] for x in self]
        width = max(len(x.name) for x in self)
        code = [f"{x.name:{width}}  {x.code}" for x in self if x.problem is None]
        parts = [
            layout.table(headings, rows),
            layout.paragraphs(self._remarks) + notes.lines(),
            code,  # Unwrapped, so that it can be copied.
            [*layout.paragraphs(self._verdict()), f"  {self.best.code}"],
            layout.paragraphs(self._doubts()),
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _figures(candidate: Candidate) -> list[str]:
    if (seconds := candidate.seconds) is None:
        return ["-"] * 5
    return [
        f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms",
        f"{candidate.speedup:.2f}x",
        layout.size(candidate.memory_bytes or 0),
        f"{candidate.startup_seconds:.1f} s",
        f"{candidate.error:.4f}",
    ]
