"""What a forward pass may change in a model: its buffers and its pending amax values."""

from collections.abc import Iterable, Iterator
from typing import TypeGuard

import torch
from torch import Tensor
from torch.nn import Module

from mixprec._torch.modules import non_persistent_buffers
from mixprec.nn import _history

# New values of buffers, by their module's position and their name.
Changes = dict[tuple[int, str], Tensor | None]


class BufferSnapshot:
    """The values before a step, to which each replica and a failed step return.

    Non-persistent buffers are taken for caches, and left alone. With ``all_buffers`` they are
    restored too, unless the module has replaced them.
    """

    def __init__(self, modules: list[Module], all_buffers: bool = False) -> None:
        self._modules = modules
        self._originals: Changes = {
            (position, name): buffer
            for position, module in enumerate(modules)
            if module._buffers
            for name, buffer in module._buffers.items()
            if all_buffers or name not in non_persistent_buffers(module)
        }
        self.values: Changes = {
            key: buffer.detach().clone() if _is_plain(buffer) else buffer
            for key, buffer in self._originals.items()
        }
        self._histories = {
            (layer, name): (history, history[:, 0].clone())
            for layer in filter(_history.names_for, modules)
            for name, history in _history.held_by(layer).items()
        }

    def take_changes(self) -> Changes:
        """Puts the buffers back, and returns the values that they had reached."""
        changes: Changes = {}
        for position, name in self._changed():
            now = self._modules[position]._buffers[name]
            changes[position, name] = None if now is None else now.detach().clone()
            self._put_back(position, name)
        return changes

    def apply(self, changes: Changes) -> None:
        for (position, name), value in changes.items():
            set_buffer(self._modules[position], name, value)

    def restore(self) -> None:
        """Undoes a step that failed."""
        for position, name in self._changed():
            self._put_back(position, name)
        for layer in self._modules:
            for name in _history.held_by(layer):
                history, pending = self._histories.get((layer, name), (None, None))
                if history is not None and pending is not None:
                    history[:, 0] = pending
                vars(layer)[_history.attribute_for(name)] = history

    def _changed(self) -> Iterator[tuple[int, str]]:
        for (position, name), original in self._originals.items():
            module, value = self._modules[position], self.values[position, name]
            if module._buffers[name] is not original:
                if name not in non_persistent_buffers(module):
                    yield position, name
            # BatchNorm's kernel writes without moving the version counter, so compare values.
            elif _is_plain(original) and value is not None and not original.equal(value):
                yield position, name

    def _put_back(self, position: int, name: str) -> None:
        module, value = self._modules[position], self.values[position, name]
        original = module._buffers[name] = self._originals[position, name]
        if _is_plain(original) and value is not None:
            set_buffer(
                module, name, value if _signature(original) == _signature(value) else value.clone()
            )


def histories_of(modules: Iterable[Module]) -> list[Tensor]:
    layers = filter(_history.names_for, modules)
    return [history for layer in layers for history in _history.held_by(layer).values()]


def set_buffer(module: Module, name: str, value: Tensor | None) -> None:
    """In place where that is possible, so that references to the buffer stay good."""
    old = module._buffers[name]
    if old is None or value is None or not _is_plain(old) or _signature(old) != _signature(value):
        module._buffers[name] = value
    elif not old.equal(value):
        old.data.copy_(value)


def _signature(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.layout


def _is_plain(buffer: Tensor | None) -> TypeGuard[Tensor]:
    return type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.is_meta
