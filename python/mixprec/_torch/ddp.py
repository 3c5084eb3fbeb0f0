"""The parts of ``DistributedDataParallel`` that a change of its parameters' dtype touches."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from mixprec._torch.dynamo import never_compiled_alone
from mixprec._torch.lookup import private, unsupported

_FEATURE = "master weights under DistributedDataParallel"
# They note what the present reducer has done, and a new one has done neither.
_REBUILT, _TRACED = "_has_rebuilt_buckets", "_static_graph_delay_allreduce_enqueued"

# A collective. Given a group, tensors and None, it raises if the ranks' shapes differ.
check_same_shapes = private("torch.distributed:_verify_params_across_processes", _FEATURE)

_pre_hooks: OrderedDict[int, Callable[[DistributedDataParallel], None]] = OrderedDict()


def register_pre_hook(hook: Callable[[DistributedDataParallel], None]) -> RemovableHandle:
    """Calls the hook at the start of every wrapper's forward pass.

    torch's global hook would slow all other modules, make ``torch.compile`` warn, and miss a direct
    call of ``forward``.
    """
    _wrap_pre_forward()
    handle = RemovableHandle(_pre_hooks)
    _pre_hooks[handle.id] = hook
    return handle


@functools.cache
def _wrap_pre_forward() -> None:
    if "_pre_forward" not in vars(DistributedDataParallel):
        raise unsupported(_FEATURE, "the wrapper has no _pre_forward")
    stock = DistributedDataParallel._pre_forward

    @never_compiled_alone
    def pre_forward(wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        for hook in list(_pre_hooks.values()):
            hook(wrapper)
        return stock(wrapper, *args, **kwargs)

    DistributedDataParallel._pre_forward = pre_forward  # type: ignore[assignment]


def reduced_parameters(wrapper: DistributedDataParallel) -> list[torch.Tensor]:
    """Those in the reducer's buckets, even if they have been frozen since it was built."""
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return [parameter for bucket in buckets for parameter in bucket.parameters()]


def communication_hooks(wrapper: DistributedDataParallel) -> list[tuple[Callable[..., Any], Any]]:
    """The wrapper's own list of its hooks, each with its state. It can have only one."""
    return wrapper._comm_hooks


def reduces_outside_buckets(wrapper: DistributedDataParallel) -> bool:
    """Whether it has buffers or hooks that a new reducer would not replace."""
    return bool(
        wrapper.mixed_precision or wrapper._delay_all_reduce_params or wrapper._accum_grad_hooks
    )


def delaying_wrappers(model: torch.nn.Module) -> list[DistributedDataParallel]:
    """Those whose ``param_to_hook_all_reduce`` is in the model."""
    hooks = (hook for p in model.parameters() for hook in (p._backward_hooks or {}).values())
    owners = (getattr(hook, "__self__", None) for hook in hooks)
    return [owner for owner in owners if isinstance(owner, DistributedDataParallel)]


def replace_reducer(wrapper: DistributedDataParallel) -> None:
    """New buckets and autograd hooks, for the parameters as they are now. Safe to repeat."""
    flags = dict.fromkeys([_REBUILT, _TRACED] if wrapper.static_graph else [_REBUILT], False)
    if missing := flags.keys() - vars(wrapper).keys():
        raise unsupported(_FEATURE, f"the wrapper has no {min(missing)}")
    old, group, hooks = wrapper.reducer, wrapper.process_group, communication_hooks(wrapper)
    # Unpickling builds a reducer. Its buckets must be writable outside inference mode.
    with torch.inference_mode(False):
        DistributedDataParallel.__setstate__(wrapper, {"process_group": group, **flags})
    if wrapper.reducer is old or wrapper.process_group is not group:
        raise unsupported(_FEATURE, "__setstate__ builds no reducer for the wrapper's group")
    for hook, state in hooks[:1]:
        wrapper.register_comm_hook(state, hook)
    del hooks[1:]  # Registering has listed it again.
