"""Keeping the micro-batches' outputs, and joining them into a call's result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mixprec._tools.executor.errors import ExecutorError
from mixprec._tools.executor.schedule import Schedule
from mixprec._torch import pytree
from mixprec._torch.tensors import is_view

# Outputs by their place in the result.
Kept = dict[int, Any]


class Outputs:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.kept: Kept = {}

    def add(self, index: int, output: Any) -> None:
        schedule = self._schedule
        if schedule.per_call == 1:  # Nothing is joined, so any object will do.
            self.kept[index] = _map(_detached, output)
        elif schedule.outputs == "sum":
            replica, part = index % schedule.replicas, _map(_Total, output)
            if replica in self.kept:
                part = _combine(_Total.merge, [self.kept[replica], part])
            self.kept[replica] = part
        elif schedule.returns(index):
            self.kept[index] = _map(_copied, output)
        elif index < schedule.replicas:  # Refuse what cannot be joined before the first step.
            _map(_joinable, output)

    def share(self) -> Kept:
        """This rank's part of the result."""
        if self._schedule.outputs == "sum" and self._schedule.per_call > 1:
            return {index: _map(_Total.value, part) for index, part in self.kept.items()}
        return self.kept


def join(shares: list[Kept]) -> Any:
    parts = [part for _, part in sorted(item for share in shares for item in share.items())]
    return parts[0] if len(parts) == 1 else _combine(_concatenated, parts)


def _map(function: Callable[[Any], Any], output: Any) -> Any:
    """``tree_map``, with a shortcut for the usual outputs."""
    if isinstance(output, Tensor):
        return function(output)
    if type(output) is tuple:
        return tuple([_map(function, item) for item in output])
    return pytree.tree_map(function, output)


class _Total:
    """A running sum, in at least 32 bits."""

    def __init__(self, leaf: Any) -> None:
        self._sum = leaf = _copied(leaf)
        self._dtype = None
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            self._sum, self._dtype = leaf.float() if leaf.itemsize < 4 else leaf, leaf.dtype
        elif isinstance(leaf, Tensor) and not leaf.is_complex():
            self._sum = leaf.long()

    @staticmethod
    def merge(totals: list["_Total"]) -> "_Total":
        total, other = totals
        if _are_tensors(sums := [total._sum, other._sum], agree_from=0):
            total._sum = sums[0] + sums[1]
        return total

    def value(self) -> Any:
        return self._sum if self._dtype is None else self._sum.to(self._dtype)


def _joinable(leaf: Any) -> Any:
    if leaf is None or isinstance(leaf, (Tensor, str)):
        return leaf
    if isinstance(leaf, (int, float)):
        return torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
    raise ExecutorError(
        f"forward returned a {type(leaf).__name__}, which cannot be joined across micro-batches: "
        "return tensors or numbers, alone or in tuples, lists and dicts (to a transformers "
        "model, pass use_cache=False)"
    )


def _copied(leaf: Any) -> Any:
    # It may be a view of a parameter or a buffer, which later micro-batches change.
    return leaf.detach().clone() if isinstance(leaf, Tensor) else _joinable(leaf)


def _detached(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    # In training, only the fresh result of an operator is sure not to be a weight's memory.
    shared = torch.is_grad_enabled() and (leaf.is_leaf or is_view(leaf))
    return leaf.detach().clone() if shared else leaf.detach()


def _combine(function: Callable[[list[Any]], Any], parts: list[Any]) -> Any:
    columns, structures = zip(*map(pytree.tree_flatten, parts), strict=True)
    for part, structure in zip(parts, structures, strict=True):
        if structure != structures[0]:
            first, other = pytree.tree_map(lambda _: "...", (parts[0], part))
            raise ExecutorError(f"forward returned {first} for one micro-batch, then {other}")
    leaves = [function(list(column)) for column in zip(*columns, strict=True)]
    return pytree.tree_unflatten(leaves, structures[0])


def _are_tensors(leaves: list[Any], agree_from: int) -> bool:
    """They must be equal constants, or tensors of one shape from dimension ``agree_from`` on."""
    first = leaves[0]
    for leaf in leaves:
        if isinstance(first, Tensor) and isinstance(leaf, Tensor):
            agree = (
                leaf.dim() == first.dim() and leaf.shape[agree_from:] == first.shape[agree_from:]
            )
        else:
            agree = type(leaf) is type(first) and leaf == first
        if not agree:
            one, other = (list(x.shape) if isinstance(x, Tensor) else x for x in (first, leaf))
            raise ExecutorError(
                f"an output cannot be joined: it is {one!r} for one micro-batch, then {other!r}"
            )
    return isinstance(first, Tensor)


def _concatenated(leaves: list[Any]) -> Any:
    if not _are_tensors(leaves, agree_from=1):
        return leaves[0]
    return torch.cat(leaves) if leaves[0].dim() else torch.stack(leaves)
