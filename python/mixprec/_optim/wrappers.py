"""Master weights under DistributedDataParallel, in either order, and not under FSDP."""

import functools
import gc
import weakref
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mixprec._core.commits import Action
from mixprec._optim.checkpoints import masters_of
from mixprec._optim.masters import Storage, is_distributed
from mixprec._torch.fsdp import is_managed

_with_masters: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
# Wrappers that await new buckets, with their communication hooks and their static_graph.
_outdated: weakref.WeakKeyDictionary[DistributedDataParallel, tuple[list[Any], bool]]
_outdated = weakref.WeakKeyDictionary()


def refuse_sharded(model: Module) -> None:
    if any(map(is_managed, model.modules())):
        raise ValueError(
            "master_weights does not work with fully_shard, which keeps fp32 shards itself: "
            "give it mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16) instead"
        )


def refuse_later_sharding(model: Module) -> None:
    """``fully_shard`` has no hook. It makes new parameters, which a new optimizer would train."""
    _with_masters.update({id(module): module for module in model.modules() if masters_of(module)})
    _install_step_hook()


@functools.cache
def _install_step_hook() -> None:
    register_optimizer_step_pre_hook(torch._disable_dynamo(_refuse_narrow_shards))


def _refuse_narrow_shards(optimizer: Optimizer, *_: object) -> None:
    if not is_distributed():
        return
    # valuerefs() is a snapshot, so other threads may go on adding modules.
    modules = (reference() for reference in _with_masters.valuerefs())
    sharded = {
        parameter: module
        for module in modules
        if module is not None and is_managed(module)
        for parameter in module.parameters(recurse=False)
        if parameter.itemsize == 2
    }
    for group in optimizer.param_groups if sharded else ():
        for parameter in sharded.keys() & group["params"]:
            refuse_sharded(sharded[parameter])


def prepare_renewal(parameters: Collection[Tensor], storage: Storage) -> Action:
    """The result renews the wrappers of the parameters, once those have been narrowed."""
    for wrapper in _wrappers_of({p for p in parameters if p.dtype != storage.dtype}, storage):
        _outdated.setdefault(wrapper, (list(wrapper._comm_hooks), wrapper.static_graph))
    wrappers = [w for w in _outdated if any(p in parameters for p in w.parameters())]

    def renew() -> None:
        for wrapper in filter(_outdated.__contains__, wrappers):
            _renew_buckets(wrapper)

    return renew


def _wrappers_of(parameters: Collection[Tensor], storage: Storage) -> list[DistributedDataParallel]:
    """Those that average any of the parameters. It raises if one cannot follow their narrowing."""
    if not parameters or not is_distributed():
        return []
    # A model has no link to its wrapper, which would silently stop averaging if it were missed.
    wrappers = [
        candidate
        for candidate in gc.get_objects()
        if issubclass(type(candidate), DistributedDataParallel)
        and "_comm_hooks" in vars(candidate)
        and any(parameter in parameters for parameter in candidate.parameters())
    ]
    for wrapper in wrappers:
        _check_storage(storage)
        if wrapper.mixed_precision or wrapper._delay_all_reduce_params or wrapper._accum_grad_hooks:
            raise ValueError(
                "this DistributedDataParallel has gradient hooks of its own: call master_weights "
                "before wrapping the model"
            )
    return wrappers


def _renew_buckets(wrapper: DistributedDataParallel) -> None:
    """Its buckets and autograd hooks belong to the parameters' old dtype."""
    hooks, static_graph = _outdated[wrapper]
    wrapper._remove_autograd_hooks()
    parameters, sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    wrapper._ddp_init_helper(parameters, sparse, names, static_graph)
    wrapper._has_rebuilt_buckets = False
    if static_graph:
        wrapper.static_graph = False
        wrapper._set_static_graph()
    wrapper._comm_hooks = []
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)
    del _outdated[wrapper]


@functools.cache
def follow_later_wrappers() -> None:
    register_module_module_registration_hook(_broadcast_masters)


def _broadcast_masters(wrapper: Module, name: str, model: Module | None) -> None:
    """Runs in the wrapper's constructor, whose own broadcast carries only the 16-bit weights."""
    # The name comes first, since torch.compile cannot look at a module that is half made.
    if name != "module" or model is None or not isinstance(wrapper, DistributedDataParallel):
        return
    if "reducer" in vars(wrapper):  # Not the constructor, so other ranks may be elsewhere.
        return
    live = {m.parameter: m for module in model.modules() for m in masters_of(module) if m.is_live()}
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
    dist._verify_params_across_processes(group, [master.parameter for master in masters], None)
    for master in masters:
        value = master.read().contiguous()
        dist.broadcast(value, group=group, group_src=0)
        master.write(value)


def _check_storage(storage: Storage) -> None:
    if storage.fp32_gradients:
        raise ValueError(
            "fp32_gradients does not work with DistributedDataParallel, whose buckets have the "
            "parameters' dtype; for fp32 gradients, use convert or autocast without master_weights"
        )
