"""Refusing master weights under FSDP2's ``fully_shard``, whichever of the two comes first."""

import functools
import weakref

from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mixprec._optim.masters import is_distributed
from mixprec._optim.optimizer import parameters_of
from mixprec._optim.state_dicts import masters_of
from mixprec._torch.dynamo import disable
from mixprec._torch.fsdp import is_managed

_with_masters: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
_models_of: weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[Module]]
_models_of = weakref.WeakKeyDictionary()


def refuse_sharded(model: Module) -> None:
    if any(map(is_managed, model.modules())):
        raise ValueError(
            "master_weights does not work with fully_shard, which keeps fp32 shards itself: "
            "give it mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16) instead"
        )


def refuse_later_sharding(model: Module, optimizer: Optimizer) -> None:
    """``fully_shard`` runs no hook, so the error comes at the next step."""
    _with_masters.update({id(module): module for module in model.modules() if masters_of(module)})
    _models_of.setdefault(optimizer, weakref.WeakSet()).add(model)
    _install_step_hook()


@functools.cache
def _install_step_hook() -> None:
    """The hook stays for good, and on all optimizers: shards are usually given to a new one."""
    register_optimizer_step_pre_hook(disable(_check_step))


def _check_step(optimizer: Optimizer, *_: object) -> None:
    if not is_distributed():
        return
    held = parameters_of(optimizer)
    # The old optimizer's parameters have been replaced by shards, and get no more gradients.
    if optimizer in _models_of and any(parameter.grad is None for parameter in held):
        for model in _models_of[optimizer]:
            refuse_sharded(model)
    # A new optimizer would train 16-bit shards. valuerefs() copies, so threads may add modules.
    modules = (reference() for reference in _with_masters.valuerefs())
    shards = {
        parameter: module
        for module in modules
        if module is not None and is_managed(module)
        for parameter in module.parameters(recurse=False)
        if parameter.itemsize == 2
    }
    for parameter in shards.keys() & held if shards else ():
        refuse_sharded(shards[parameter])
