"""What a run gave, and how far that is from fp32's."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

# A call's scores are thinned out to about this many, and a run keeps about 16 times as many.
_MOST_SCORES = 1 << 20
_MASKED = -1e38  # A lower score stands for minus infinity.
_PIECE = 1 << 20  # values that are widened to float64 at a time


def _leaves(value: Any) -> Iterator[Any]:
    """Arrays of numbers come as dense, real tensors."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, SimpleNamespace | Mapping):
        value = list((value if isinstance(value, Mapping) else vars(value)).values())
    elif isinstance(value, numpy.ndarray | numpy.generic):
        value = torch.tensor(value.copy()) if value.dtype.kind in "bifc" else value.tolist()
    elif isinstance(value, Tensor) and value.is_nested:
        value = value.unbind()
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, Tensor):
        value = value.detach().to_dense()
        yield torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
    else:
        yield value


def _tensors(value: object) -> list[Tensor]:
    return [x for x in _leaves(value) if isinstance(x, Tensor)]


class Values(NamedTuple):
    """A copy of all that a result holds."""

    arrays: list[Tensor]  # of floats
    numbers: list[float]  # single ones, such as a loss
    tokens: list[Tensor]  # of integers, flat
    others: list[object]  # texts, and Python's integers

    @staticmethod
    def of(result: object) -> "Values":
        values = Values([], [], [], [])
        for leaf in _leaves(result):
            if isinstance(leaf, Tensor) and not leaf.is_floating_point():
                values.tokens.append(leaf.flatten().clone())
            elif isinstance(leaf, Tensor) and leaf.numel() != 1:
                values.arrays.append(leaf.clone())
            elif isinstance(leaf, Tensor | float):
                values.numbers.append(float(leaf))
            elif isinstance(leaf, int | str | bytes):
                values.others.append(leaf)
        return values

    def floats(self) -> list[Tensor]:
        """Single numbers go together, since one alone may be near zero."""
        numbers = torch.tensor(self.numbers, dtype=torch.float64)
        return [*self.arrays, numbers] if self.numbers else self.arrays

    def count_discrete(self) -> int:
        return len(self.others) + sum(map(len, self.tokens))

    def count_equal(self, other: "Values") -> int:
        tokens = zip(self.tokens, other.tokens, strict=False)
        same = sum(int((a[: len(b)] == b[: len(a)]).sum()) for a, b in tokens)
        return same + sum(a == b for a, b in zip(self.others, other.others, strict=False))


class Scores:
    """Records the first float array that calls make, such as the logits behind generated tokens."""

    def __init__(self) -> None:
        self.calls: dict[str, list[tuple[list[Tensor], Tensor]]] = {}
        self._count = 0

    def __call__(self, name: str, call: Callable[[], Any], arguments: object) -> Any:
        given = _tensors(arguments)
        tokens = [x.clone() for x in given if not x.is_floating_point()]
        result = call()
        made = [
            x
            for x in _tensors(result)
            if x.is_floating_point() and x.numel() and not any(map(x.is_set_to, given))
        ]
        if made and (name not in self.calls or self._count < 16 * _MOST_SCORES):
            first = torch.atleast_2d(min(made, key=lambda x: x.numel() == 1)).flatten(0, -2)
            scores = first[:: 1 + first.numel() // _MOST_SCORES].to(torch.float32, copy=True)
            if scores.shape[1] > 1:  # An offset of all logits means nothing.
                scores -= scores.where(scores > _MASKED, math.nan).nanmean(1, keepdim=True)
            self.calls.setdefault(name, []).append((tokens, scores))
            self._count += scores.numel()
        return result

    def distance(self, reference: "Scores") -> float:
        """For the worst module, over its calls until their tokens first differ."""
        distances = []
        for name in self.calls.keys() & reference.calls.keys():
            pairs: list[tuple[Tensor, Tensor]] = []
            for (tokens, ours), (given, theirs) in zip(
                self.calls[name], reference.calls[name], strict=False
            ):
                if len(tokens) != len(given) or not all(map(torch.equal, tokens, given)):
                    break
                if pairs and ours.shape != theirs.shape:
                    break
                pairs.append((ours, theirs))
            distances.append(distance(pairs) if pairs else math.inf)
        return max(distances, default=math.inf)


def distance(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The relative L2 distance of all first tensors from all second ones, or infinity."""
    error = size = 0.0
    for ours, theirs in pairs:
        if ours.shape != theirs.shape:
            return math.inf
        for a, b in zip(
            *(x.to_dense().flatten().split(_PIECE) for x in (ours, theirs)), strict=True
        ):
            a, b = a.double(), b.double()
            masked = (a == b) & b.isinf() | (a < _MASKED) & (b < _MASKED) | a.isnan() & b.isnan()
            error += float((a - b).masked_fill_(masked, 0).square_().sum())
            size += float(b.masked_fill(masked, 0).square_().sum())
    if error == 0:
        return 0.0
    return math.sqrt(error / size) if 0 < size < math.inf and error < math.inf else math.inf


class Outcome(NamedTuple):
    """The gradients of a training run, or else the results and the scores behind them."""

    gradients: dict[str, Tensor]
    values: Values
    scores: Scores
    seconds: float

    def error(self, reference: "Outcome") -> tuple[float, str | None]:
        """With a remark, if it is not simply that of the results."""
        if lost := sorted(reference.gradients.keys() - self.gradients.keys()):
            return math.inf, f"It gives no gradient for {lost[0]}."
        if reference.gradients:
            return distance((self.gradients[x], y) for x, y in reference.gradients.items()), None
        ours, theirs = self.values, reference.values
        count, same = max(ours.count_discrete(), theirs.count_discrete()), ours.count_equal(theirs)
        own = 0.0
        if same == count:  # Otherwise its floats may belong to other tokens.
            if len(ours.floats()) != len(theirs.floats()):
                return math.inf, "It gives other results than fp32."
            pairs = zip(ours.floats(), theirs.floats(), strict=True)
            own = max((distance([pair]) for pair in pairs), default=0.0)
            if theirs.arrays or not reference.scores.calls:
                return own, None
        # A loss or an accuracy hardly moves, even if the outputs are far off.
        remark = "The error counts the model's own outputs, up to the first token that differs."
        if same < count:
            remark += f" {count - same} of {count} tokens, labels or texts differ from fp32's."
        return max(own, self.scores.distance(reference.scores)), remark
