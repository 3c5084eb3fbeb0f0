"""The parts of ``DistributedDataParallel`` that a change of its parameters' dtype touches."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from mixprec._torch.lookup import private, unsupported

_FEATURE = "master weights under DistributedDataParallel"
# They note what the present reducer has done, and a new one has done neither.
_REBUILT, _TRACED = "_has_rebuilt_buckets", "_static_graph_delay_allreduce_enqueued"

# Returns the wrapper whose forward pass is running, or None.
running_wrapper = private(
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module", _FEATURE
)
# A collective. Given a group, tensors and None, it raises if the ranks' shapes differ.
check_same_shapes = private("torch.distributed:_verify_params_across_processes", _FEATURE)


def communication_hooks(wrapper: DistributedDataParallel) -> list[tuple[Callable[..., Any], Any]]:
    """The wrapper's own list of its hooks, each with its state. It can have only one."""
    return wrapper._comm_hooks


def reduces_outside_buckets(wrapper: DistributedDataParallel) -> bool:
    """Whether it has buffers or hooks that a new reducer would not replace."""
    return bool(
        wrapper.mixed_precision or wrapper._delay_all_reduce_params or wrapper._accum_grad_hooks
    )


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
