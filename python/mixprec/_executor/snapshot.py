"""What a forward pass may change in a model: its buffers and its pending amax values."""

from collections.abc import Iterable
from typing import TypeGuard

import torch
from torch import Tensor
from torch.nn import Module

from .. import _history

# New values of buffers, by their module's position and their name.
Changes = dict[tuple[int, str], Tensor | None]


class Snapshot:
    """Buffers outside ``state_dict()`` are caches, which each process keeps as it likes."""

    def __init__(self, modules: list[Module]) -> None:
        self._modules = modules
        self._buffers = [
            (position, name, buffer, buffer.detach().clone() if _is_plain(buffer) else None)
            for position, module in enumerate(modules)
            if module._buffers
            for name, buffer in module._buffers.items()
            if name not in module._non_persistent_buffers_set
        ]
        self._pending = {id(history): history[:, 0].clone() for history in histories_of(modules)}

    def take_changes(self) -> Changes:
        """Puts the buffers back, and returns the values that they had reached."""
        changes: Changes = {}
        for position, name, original, value in self._buffers:
            slots = self._modules[position]._buffers
            now = slots[name]
            # BatchNorm's kernel writes without moving the version counter, so compare values.
            edited = value is not None and original is not None and not original.equal(value)
            if edited or now is not original:
                changes[position, name] = None if now is None else now.detach().clone()
                slots[name] = original
            if edited and value is not None:
                set_buffer(self._modules[position], name, value.clone())
        return changes

    def apply(self, changes: Changes) -> None:
        for (position, name), value in changes.items():
            set_buffer(self._modules[position], name, value)

    def restore(self) -> None:
        """Undoes a step that failed."""
        self.take_changes()
        for module in self._modules:
            for name, history in _history.held_by(module).items():
                if id(history) in self._pending:
                    history[:, 0] = self._pending[id(history)]
                else:
                    vars(module)[_history.attribute_for(name)] = None


def histories_of(modules: Iterable[Module]) -> list[Tensor]:
    layers = filter(_history.names_for, modules)
    return [history for layer in layers for history in _history.held_by(layer).values()]


def set_buffer(module: Module, name: str, value: Tensor | None) -> None:
    """In place where that is possible, so that references to the buffer stay good."""
    old = module._buffers[name]
    if old is None or value is None or not _is_plain(old) or _form(old) != _form(value):
        module._buffers[name] = value
    elif not old.equal(value):
        old.data.copy_(value)


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.layout


def _is_plain(buffer: Tensor | None) -> TypeGuard[Tensor]:
    return type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.is_meta
