"""Lets a compiled model append to a ``DynamicCache`` in place, rather than copy it for each token.

The cache stays transformers' own. Its keys and values become views of one tensor with room to
spare, and only during a call are its layers swapped for ones that write into that room.
"""

import contextlib
import operator
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from mixprec._core.commits import finish
from mixprec._ops.recycling import recycled

_ROOM_UNIT = 256  # positions


@dataclass
class _Memory:
    """[keys and values of each layer, batch, heads, positions, features], filled to ``length``."""

    tensor: Tensor
    length: int


class _Store:
    """The layers do not refer to it, so that no cycle keeps its memory."""

    def __init__(self, layers: dict[int, Any], new_positions: int) -> None:
        held = _tensors_of(layers.values())
        batch, heads, length, features = held[0].shape
        # Never full, since a compiler treats a full tensor as another case.
        room = (length + new_positions) * 3 // 2 // _ROOM_UNIT * _ROOM_UNIT + _ROOM_UNIT
        tensor = recycled(held[0].new_empty(len(held), batch, heads, room, features))
        torch.stack(held, out=tensor[:, :, :, :length])
        self.memory = _Memory(tensor, length)
        self.views: list[Tensor] = []  # what the cache's layers were given last
        self.stand_ins = {
            at: _AppendingLayer(self.memory, index) for index, at in enumerate(layers)
        }

    def serves(self, layers: list[Any], new_positions: int) -> bool:
        """Cropping or reordering a cache replaces its tensors, and it then gets a new store."""
        own = [layers[at] for at in self.stand_ins if at < len(layers)]
        return (
            [*map(type, own)] == [DynamicLayer] * len(self.stand_ins)
            and all(map(operator.is_, _tensors_of(own), self.views))
            and self.memory.length + new_positions < self.memory.tensor.shape[3]
            and self.memory.tensor.is_inference() == torch.is_inference_mode_enabled()
        )


def _tensors_of(layers: Iterable[Any]) -> list[Tensor]:
    return [x for layer in layers for x in (layer.keys, layer.values)]


class _AppendingLayer(DynamicLayer):
    def __init__(self, memory: _Memory, index: int) -> None:
        self.memory, self.is_initialized = memory, True
        self.dtype, self.device = memory.tensor.dtype, memory.tensor.device
        self.index = str(index)  # Dynamo would make a symbol of an integer.
        self.added: int | None = None

    def get_seq_length(self) -> int:
        return self.memory.length + (0 if self.added is None else self.added)

    @property
    def keys(self) -> Tensor:
        return self.memory.tensor[2 * int(self.index)].narrow(2, 0, self.get_seq_length())

    @property
    def values(self) -> Tensor:
        return self.memory.tensor[2 * int(self.index) + 1].narrow(2, 0, self.get_seq_length())

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start, count = self.get_seq_length(), key_states.shape[2]
        self.added = count if self.added is None else self.added + count
        keys, values = self.keys, self.values
        for whole, new in (keys, key_states), (values, value_states):
            place = whole.narrow(2, start, count)
            if place.shape != new.shape or place.dtype != new.dtype:
                raise RuntimeError("the new keys or values do not match the cache")
            place.copy_(new)
        return keys, values


_stores: weakref.WeakKeyDictionary[Any, _Store] = weakref.WeakKeyDictionary()


def _alike_layers(cache: Any) -> dict[int, Any]:
    """The ordinary layers that hold tensors like the first one's, by their index."""
    filled = {
        at: x
        for at, x in enumerate(cache.layers)
        if type(x) is DynamicLayer and x.is_initialized and x.keys.dim() == 4
    }
    forms = [
        (x.shape, x.dtype, x.is_cpu and type(x) is Tensor and not x.requires_grad)
        for x in _tensors_of(filled.values())
    ]
    return {
        at: x
        for (at, x), keys, values in zip(filled.items(), forms[::2], forms[1::2], strict=True)
        if keys == values == forms[0] and keys[2]
    }


@contextlib.contextmanager
def appending(cache: Any, new_positions: int) -> Iterator[None]:
    own, store = cache.layers, _stores.pop(cache, None)
    if store is None or not store.serves(own, new_positions):
        if not (layers := _alike_layers(cache)):
            yield
            return
        store = _Store(layers, new_positions)
    try:
        cache.layers = [store.stand_ins.get(at, layer) for at, layer in enumerate(own)]
        yield
    finally:
        own.extend(cache.layers[len(own) :])  # The call may have added some.
        cache.layers = own
    lengths = [layer.get_seq_length() for layer in store.stand_ins.values()]
    views = list(store.memory.tensor[:, :, :, : max(lengths)].unbind())
    if is_even := len(set(lengths)) == 1:
        store.memory.length, store.views = lengths[0], views
    else:  # Some layers borrow the keys of others.
        views = [x[:, :, : lengths[at // 2]] for at, x in enumerate(views)]

    def commit() -> None:
        for (at, stand_in), keys, values in zip(
            store.stand_ins.items(), views[::2], views[1::2], strict=True
        ):
            own[at].keys, own[at].values, stand_in.added = keys, values, None

    finish(commit)
    if is_even:
        _stores[cache] = store
