"""Cutting a call's arguments into micro-batches."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from mixprec._tools.executor.errors import BatchError
from mixprec._tools.executor.schedule import Schedule
from mixprec._torch import pytree

_SAMPLED_VALUES = 64


class Batch:
    """Each tensor is cut along dim 0. Anything else goes whole to every micro-batch."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], schedule: Schedule) -> None:
        self._arguments = args, kwargs
        self._count = schedule.per_call
        # Most calls pass only tensors, and need no slow walk of a tree.
        if not kwargs and all(isinstance(value, Tensor) for value in args):
            self._leaves, self._structure = list(args), None
        else:
            self._leaves, self._structure = pytree.tree_flatten(self._arguments)
        if self._count > 1:
            for position, leaf in enumerate(self._leaves):
                if fault := _fault(leaf, schedule):
                    raise BatchError(f"{self._name_of(position)} {fault}")

    def part(self, index: int) -> tuple[Any, dict[str, Any]]:
        leaves = [self._cut(x, index) if isinstance(x, Tensor) else x for x in self._leaves]
        if self._structure is None:
            return leaves, {}
        return pytree.tree_unflatten(leaves, self._structure)

    def shapes(self) -> list[list[int]]:
        return [list(leaf.shape) for leaf in self._leaves if isinstance(leaf, Tensor)]

    def fingerprint(self) -> int:
        """A hash of a few values of each input, to notice that ranks load different samples."""
        samples = []
        for leaf in self._leaves:
            if isinstance(leaf, Tensor) and leaf.layout == torch.strided and leaf.numel():
                places = torch.arange(_SAMPLED_VALUES) * (leaf.numel() - 1) // (_SAMPLED_VALUES - 1)
                samples.append(leaf.detach()[torch.unravel_index(places, leaf.shape)].tolist())
        return zlib.crc32(repr(samples).encode())

    def _cut(self, tensor: Tensor, index: int) -> Tensor:
        if tensor.requires_grad:
            tensor = tensor.detach().requires_grad_()
        if self._count == 1:
            return tensor
        rows = tensor.shape[0] // self._count
        return tensor[index * rows : (index + 1) * rows]

    def _name_of(self, position: int) -> str:
        path, _ = pytree.tree_flatten_with_path(self._arguments)[0][position]
        first, *rest = map(str, path)
        return ("kwargs" if first == "[1]" else "args") + "".join(rest)


def _fault(leaf: object, schedule: Schedule) -> str | None:
    if isinstance(leaf, Tensor):
        if leaf.layout != torch.strided:
            return f"has layout {leaf.layout}, and only dense tensors are cut into micro-batches"
        rows = leaf.shape[0] if leaf.dim() else 1
        if rows == 0 or rows % schedule.per_call:
            return (
                f"has shape {list(leaf.shape)}, and its batch size {rows} is not a positive "
                f"multiple of {schedule.per_call} = {schedule.iterations} iterations x "
                f"{schedule.accumulation} accumulation steps x {schedule.replicas} replicas"
            )
    elif isinstance(leaf, (numpy.ndarray, Mapping)) or (
        dataclasses.is_dataclass(leaf) and any(map(torch.is_tensor, _fields_of(leaf)))
    ):
        return (
            f"is a {type(leaf).__name__}, which cannot be cut into micro-batches: pass tensors, "
            "alone or in tuples, lists and dicts"
        )
    return None


def _fields_of(record: Any) -> list[object]:
    return [getattr(record, field.name, None) for field in dataclasses.fields(record)]
