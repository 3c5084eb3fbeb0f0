"""Master weights under DistributedDataParallel, whichever of the two comes first.

A wrapper hooks each parameter's gradient accumulator. A change of dtype gives the parameter a new
accumulator, so a wrapper that is already there would silently stop averaging without a new reducer.
"""

import functools
import weakref
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from mixprec._core.commits import Action, afterwards
from mixprec._optim.masters import Storage, is_distributed
from mixprec._optim.state_dicts import live_masters
from mixprec._torch import ddp
from mixprec._torch.dynamo import disable

_TOO_LATE = (
    ". The model has been narrowed already, since master_weights was not given this wrapper: "
    "to go on, load the model's state_dict() and the optimizer's into new ones"
)


class _DtypeChange:
    """One call's narrowing of parameters, which earlier wrappers have to follow.

    A model has no link to its wrapper, so a hook on all wrappers waits for their next call. Only
    the old accumulators refer to this object, and only a reducer or an old graph keeps those
    alive. So the hook is removed once no wrapper can be out of date, which is usually at once.
    """

    def __init__(self, model: Module, parameters: Collection[Tensor], storage: Storage) -> None:
        self._parameters, self._storage = set(parameters), storage
        self._frozen = {p for p in model.parameters() if not p.requires_grad}
        self.up_to_date: weakref.WeakSet[Module] = weakref.WeakSet()
        weakref.finalize(self, ddp.register_pre_hook(_update).remove)

    def check(self, wrapper: DistributedDataParallel, advice: str = "") -> bool:
        """Whether the wrapper needs a new reducer. It raises if that would not be enough."""
        if wrapper in self.up_to_date or self._parameters.isdisjoint(wrapper.parameters()):
            return False
        _check_storage(self._storage, advice)
        if ddp.reduces_outside_buckets(wrapper):
            raise ValueError(
                "this DistributedDataParallel has gradient hooks of its own: call master_weights "
                f"before wrapping the model{advice}"
            )
        return True

    def apply_to(self, wrapper: DistributedDataParallel) -> None:
        if self.check(wrapper, _TOO_LATE):
            # A reducer skips frozen parameters for good, and these may be frozen for one pass only.
            reduced = ddp.reduced_parameters(wrapper)
            frozen_since = [p for p in reduced if not p.requires_grad and p not in self._frozen]
            with afterwards(functools.partial(_set_requires_grad, frozen_since, False)):
                _set_requires_grad(frozen_since, True)
                ddp.replace_reducer(wrapper)
        self.up_to_date.add(wrapper)


_changes: weakref.WeakSet[_DtypeChange] = weakref.WeakSet()


def prepare_narrowing(
    model: Module, parameters: Collection[Tensor], storage: Storage, narrow: Action
) -> Action:
    """The result calls ``narrow``, and has the parameters' wrappers follow. Safe to repeat."""
    if not parameters or not is_distributed():
        return narrow
    change = _DtypeChange(model, parameters, storage)
    wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    wrappers += ddp.delaying_wrappers(model)  # These may have no reducer.
    for wrapper in wrappers:
        change.check(wrapper)
    with torch.inference_mode(False):
        accumulators: list[Any] = [get_gradient_edge(parameter).node for parameter in parameters]

    def run() -> None:
        for accumulator in accumulators:
            accumulator.metadata["mixprec"] = change
        _changes.add(change)
        narrow()
        for wrapper in wrappers:
            change.apply_to(wrapper)

    return run


def _set_requires_grad(parameters: list[Tensor], value: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad = value


@disable
def _update(wrapper: DistributedDataParallel) -> None:
    for change in list(_changes):
        change.apply_to(wrapper)


@functools.cache
def follow_later_wrappers() -> None:
    """The hook stays for good. It runs only when a module is given a submodule."""
    register_module_module_registration_hook(_broadcast_masters)


def _broadcast_masters(wrapper: Module, name: str, model: Module | None) -> None:
    """Runs in the wrapper's constructor, whose own broadcast carries only the 16-bit weights."""
    # The name comes first, since torch.compile cannot look at a module that is half made.
    if name != "module" or model is None or not isinstance(wrapper, DistributedDataParallel):
        return
    if "reducer" in vars(wrapper):  # Not the constructor, so other ranks may be elsewhere.
        return
    for change in list(_changes):
        change.up_to_date.add(wrapper)
    live = live_masters(model)
    masters = [
        live[parameter]
        for key, parameter in model.named_parameters()
        if parameter in live and key not in wrapper.parameters_to_ignore
    ]
    if not masters:
        return
    for master in masters:
        _check_storage(master.storage)
    group = wrapper.process_group
    ddp.check_same_shapes(group, [master.parameter for master in masters], None)
    for master in masters:
        value = master.read().contiguous()
        dist.broadcast(value, group=group, group_src=0)
        master.write(value)


def _check_storage(storage: Storage, advice: str = "") -> None:
    if storage.fp32_gradients:
        raise ValueError(
            "fp32_gradients does not work with DistributedDataParallel, whose buckets have the "
            "parameters' dtype; for fp32 gradients, use convert or autocast without master_weights"
            + advice
        )
