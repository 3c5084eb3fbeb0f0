"""Module hooks that put fp32 values in a model's state dict, and take them from one."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from mixprec._optim.masters import Master
from mixprec._optim.tensors import connect, entry_for
from mixprec._torch.modules import state_dict_hooks

# The key and the tensor that each master last gave, so that tied weights stay tied when saved.
_last_saved: weakref.WeakKeyDictionary[Master, tuple[str, weakref.ref[Tensor]]]
_last_saved = weakref.WeakKeyDictionary()


class _Hook:
    """An object, unlike a closure, follows its module through deepcopy and pickle."""

    def __init__(self, masters: list[Master]) -> None:
        self.masters = masters

    def _live(self, module: Module, prefix: str) -> Iterator[tuple[str, Master]]:
        by_id = {id(master.parameter): master for master in self.masters if master.is_live()}
        for name, parameter in module._parameters.items():
            if id(parameter) in by_id:
                yield prefix + name, by_id[id(parameter)]


class _Save(_Hook):
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for master in self.masters:
            connect(master)

    def __call__(self, module: Module, state: dict[str, Any], prefix: str, _: object) -> None:
        for key, master in self._live(module, prefix):
            # keep_vars=True asks for the Parameter itself.
            if key not in state or state[key] is master.parameter:
                continue
            twin_key, twin = _last_saved.get(master, (key, lambda: None))
            if twin_key in state and state[twin_key] is twin():
                state[key] = state[twin_key]
            else:
                state[key] = entry_for(master)
                _last_saved[master] = key, weakref.ref(state[key])


class _Load(_Hook):
    def __call__(
        self, module: Module, state: dict[str, Any], prefix: str, metadata: Any, *_: object
    ) -> None:
        if metadata.get("assign_to_params_buffers"):
            return
        for key, master in self._live(module, prefix):
            value = state.get(key)
            # torch reports whatever does not fit.
            if (
                isinstance(value, Tensor)
                and value.shape == master.parameter.shape
                and value.layout == torch.strided
                and not value.is_meta
            ):
                master.write(value.detach().to("cpu", torch.float32))
                state[key] = master.parameter.detach()  # torch's own copy now changes nothing.


def masters_of(module: Module) -> list[Master]:
    """Those of the module's own parameters."""
    hooks = state_dict_hooks(module).values()
    return next((hook.masters for hook in hooks if isinstance(hook, _Save)), [])


def live_masters(model: Module) -> dict[Tensor, Master]:
    """Those in use anywhere in the model, by parameter."""
    return {m.parameter: m for module in model.modules() for m in masters_of(module) if m.is_live()}


def save_in_fp32(module: Module, masters: list[Master]) -> None:
    if known := masters_of(module):
        known[:] = masters or known
    elif masters:
        # `masters_of` looks for the second hook, so a call after an interrupt adds both.
        module.register_load_state_dict_pre_hook(_Load(masters))
        module.register_state_dict_post_hook(_Save(masters))
