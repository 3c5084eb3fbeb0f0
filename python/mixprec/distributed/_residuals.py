"""Error feedback: what rounding has kept back from each parameter's gradient.

It is held by parameter, since DistributedDataParallel rearranges its buckets.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.futures import Future

_VERSION = 1


class _Residual(NamedTuple):
    values: Tensor  # Flat, in the order of the parameter's memory.
    loss_scale: float


class Residuals:
    def __init__(self, names: dict[Tensor, str]) -> None:
        self._names = names
        self._kept: dict[str, _Residual] = {}
        # Those of the latest backward pass, which count only if all its buckets are finite.
        self._staged: dict[str, _Residual] = {}
        self._finite = True

    def add_to(
        self, gradients: Tensor, parameters: list[Tensor], loss_scale: float, sums: Tensor
    ) -> dict[str, _Residual]:
        """Write gradients plus residuals to ``sums``.

        Once the caller has left the rounding errors there, it gives the result to ``stage``.
        """
        if any(self._names[parameter] in self._staged for parameter in parameters):
            self.end_pass()
        errors = {}
        for name, place in self._places(parameters):
            if (kept := self._kept.get(name)) is None:
                sums[place] = gradients[place]
            else:
                ratio = loss_scale / kept.loss_scale
                torch.add(gradients[place], kept.values, alpha=ratio, out=sums[place])
            errors[name] = _Residual(sums[place], loss_scale)
        return errors

    def stage(self, errors: dict[str, _Residual]) -> None:
        self._staged |= errors

    def note_result(self, done: Future[Tensor]) -> Tensor:
        mean = done.value()
        if mean.numel() and not all(bound.isfinite() for bound in mean.aminmax()):
            self._finite = False
        return mean

    def end_pass(self) -> None:
        # A step that overflowed is skipped, and even its finite errors may be huge.
        if self._finite:
            self._kept |= self._staged
        self._staged, self._finite = {}, True

    def save(self, rank: int, ranks: int) -> dict[str, Any]:
        self.end_pass()
        residuals = {name: values / scale for name, (values, scale) in self._kept.items()}
        return {"version": _VERSION, "rank": rank, "ranks": ranks, "residuals": residuals}

    def load(self, states: Sequence[Mapping[str, Any]], rank: int, ranks: int) -> None:
        for state in states:
            self._check(state)
        places = {(state["rank"], state["ranks"]) for state in states}
        if len(places) < len(states) or len({count for _, count in places}) != 1:
            raise ValueError("expected the states of different ranks of one run")
        saved_ranks = states[0]["ranks"]
        if saved_ranks == ranks:
            states, saved_ranks = [state for state in states if state["rank"] == rank], 1
        # Only the mean over ranks reaches the weights, so every new rank can start from that.
        means: dict[str, Tensor] = {}
        for state in states:
            for name, values in state["residuals"].items():
                means[name] = values.detach().to("cpu", torch.float32) / saved_ranks + means.get(
                    name, 0
                )
        self.end_pass()
        self._kept = {name: _Residual(values, 1.0) for name, values in means.items()}

    def _check(self, state: object) -> None:
        if not isinstance(state, Mapping) or state.get("version") != _VERSION:
            raise ValueError(f"expected a state dict of gradient compression, version {_VERSION}")
        rank, ranks, residuals = (state.get(key) for key in ("rank", "ranks", "residuals"))
        if not (type(rank) is int and type(ranks) is int and 0 <= rank < ranks):
            raise ValueError(f"the state dict claims to be of rank {rank!r} of {ranks!r}")
        if not isinstance(residuals, Mapping):
            raise ValueError("the state dict has no residuals")
        lengths = {name: _length(parameter) for parameter, name in self._names.items()}
        for name, values in residuals.items():
            if name not in lengths:
                raise ValueError(f"the state dict has a residual for {name!r}, not in this model")
            fits = isinstance(values, Tensor) and values.shape == (lengths[name],)
            if not fits or not values.isfinite().all():
                raise ValueError(f"the residual of {name!r} must be {lengths[name]} finite values")

    def _places(self, parameters: list[Tensor]) -> Iterator[tuple[str, slice]]:
        end = 0
        for parameter in parameters:
            start, end = end, end + _length(parameter)
            yield self._names[parameter], slice(start, end)


def _length(parameter: Tensor) -> int:
    return parameter.numel() * (2 if parameter.is_complex() else 1)
