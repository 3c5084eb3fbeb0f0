"""``master_weights``: checks its arguments, and chooses the parameters to narrow."""

import collections
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mixprec._accelerate.advice import usage
from mixprec._core import integration
from mixprec._core.checks import check_flag, check_model
from mixprec._core.commits import finish
from mixprec._core.numerics import DTYPES_16_BIT, FLOAT_DTYPES, Precision
from mixprec._core.selection import Patterns, select
from mixprec._core.system import release_freed_memory
from mixprec._ops.checks import PLAIN_TYPES
from mixprec._optim.ddp import follow_later_wrappers, prepare_narrowing
from mixprec._optim.fsdp import refuse_later_sharding, refuse_sharded
from mixprec._optim.masters import Storage, new_master
from mixprec._optim.optimizer import MasterOptimizer, Plan, parameters_of, prepare_adoption
from mixprec._optim.state_dicts import masters_of, save_in_fp32
from mixprec._torch.modules import NormWithStatistics
from mixprec._torch.optim import is_scheduler_wrapper

_Model = TypeVar("_Model", bound=nn.Module)
_Optimizer = TypeVar("_Optimizer", bound=Optimizer)

# With fp32 weights they take any input. With 16-bit ones they refuse fp32 input and statistics.
_NORMS = (NormWithStatistics, nn.LayerNorm, nn.GroupNorm)


def master_weights(
    model: _Model,
    optimizer: _Optimizer,
    dtype: Precision = torch.bfloat16,
    *,
    fp32_gradients: bool = False,
    stochastic_rounding: bool = False,
    seed: int = 0,
    fused: bool = True,
    exclude: Patterns = None,
    state_bits: int = 32,
) -> tuple[_Model, _Optimizer]:
    """Store the trained parameters as bf16 or fp16, and go on updating their fp32 values.

    Both objects change in place. Frozen parameters, normalisation layers and buffers keep their
    dtype. ``model.state_dict()`` holds the fp32 values. ``stochastic_rounding`` keeps no such
    values, and rounds each update at random instead, by ``seed``. ``state_bits=8`` holds the
    moments of Adam and AdamW in one byte each.
    ``optimizer.update_paths()`` says how each parameter is updated, and why.
    """
    check_narrowable(model)
    check_optimizer(optimizer, model)
    check_options(fp32_gradients, stochastic_rounding, seed, fused, state_bits)
    storage = Storage(_parse_dtype(dtype), fp32_gradients, stochastic_rounding)
    _check_state_bits(state_bits, optimizer, storage, fused)
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
    left_alone = parameters_left_alone(model, exclude)
    masters = {m.parameter: m for module in model.modules() for m in masters_of(module)}
    for parameter, name in names.items():
        master = masters.get(parameter)
        if master is not None and master.is_live():
            if master.storage != storage:
                raise ValueError(f"{name} already has a master weight, with {master.storage}")
        elif parameter in left_alone:
            masters.pop(parameter, None)
        elif master is None or master.storage != storage:
            masters[parameter] = new_master(parameter, storage)
    plan = Plan(seed, fused, masters, names, left_alone, dtype=storage.dtype, state_bits=state_bits)
    if isinstance(optimizer, MasterOptimizer):  # It trains another model too.
        earlier = optimizer._mp_plan
        plan.masters, plan.names = earlier.masters | masters, earlier.names | names
        plan.left_alone = earlier.left_alone | left_alone
    adopt = prepare_adoption(optimizer, plan)

    def change() -> None:
        for module in model.modules():
            save_in_fp32(module, [masters[p] for p in module.parameters(False) if p in masters])
        integration.active.after_master_weights(model)
        adopt()
        follow_later_wrappers()
        refuse_later_sharding(model, optimizer)

    trained = [p for p in parameters_of(optimizer) if p in masters and p.requires_grad]
    narrowed = {p for p in trained if p.dtype != storage.dtype}
    finish(prepare_narrowing(model, narrowed, storage, change))
    release_freed_memory()  # that of the fp32 weights
    usage.has_region = False
    return model, optimizer


def check_options(
    fp32_gradients: bool, stochastic_rounding: bool, seed: int, fused: bool, state_bits: int
) -> None:
    check_flag("fp32_gradients", fp32_gradients)
    check_flag("stochastic_rounding", stochastic_rounding)
    check_flag("fused", fused)
    if type(seed) is not int:
        raise TypeError(f"seed must be an integer, got {seed!r}")
    if type(state_bits) is not int or state_bits not in (8, 32):
        raise ValueError(f"state_bits must be 8 or 32, got {state_bits!r}")


def _check_state_bits(bits: int, optimizer: Optimizer, storage: Storage, fused: bool) -> None:
    kind = getattr(optimizer, "_mp_stock_class", type(optimizer))
    if bits == 8 and kind not in (torch.optim.Adam, torch.optim.AdamW):
        raise ValueError(f"state_bits=8 needs torch's Adam or AdamW, got {kind.__name__}")
    if bits == 8 and not (fused and storage.dtype is torch.bfloat16):
        raise ValueError("state_bits=8 needs the fused update, and so bf16 and fused=True")


def _parse_dtype(dtype: Precision) -> torch.dtype:
    parsed = DTYPES_16_BIT.get(dtype) if isinstance(dtype, str) else dtype
    if parsed is None or parsed not in DTYPES_16_BIT.values():
        raise ValueError(f"dtype must be torch.bfloat16 or torch.float16, got {dtype!r}")
    return parsed


def check_narrowable(model: nn.Module) -> None:
    check_model(model)
    refuse_sharded(model)
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} is not initialised yet: call the model once first")
        if not parameter.is_cpu:
            raise ValueError(f"{name} must be on the CPU, not on {parameter.device}")


def check_optimizer(optimizer: Optimizer, model: nn.Module) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}"
        )
    patch = vars(optimizer).get("step")
    if "param_groups" not in vars(optimizer) or not (patch is None or is_scheduler_wrapper(patch)):
        raise ValueError("optimizer or its step is wrapped: add master weights before wrapping it")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("optimizer must not be differentiable: rounding has no gradient")
    if set(model.parameters()).isdisjoint(parameters_of(optimizer)):
        raise ValueError("optimizer holds none of the model's parameters")


def parameters_left_alone(model: nn.Module, exclude: Patterns) -> dict[Tensor, str]:
    """The parameters that keep their dtype, each with the reason."""
    included = set(select(model, lambda module: bool(module._parameters), None, exclude))
    reasons: dict[Tensor, str] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if module not in included:
                reasons[parameter] = "it is excluded"
            elif isinstance(module, _NORMS):
                reasons[parameter] = "it belongs to a normalisation layer"
            elif parameter.dtype not in FLOAT_DTYPES:
                reasons[parameter] = f"it is {parameter.dtype}"
            elif type(parameter.data) not in PLAIN_TYPES or parameter.layout != torch.strided:
                reasons[parameter] = "it is not a plain dense tensor"
    candidates = [p for p in model.parameters() if p not in reasons and p.numel()]
    owners = collections.Counter(p.data_ptr() for p in candidates)
    for parameter in candidates:
        if owners[parameter.data_ptr()] > 1:
            reasons[parameter] = "it shares its memory with another parameter"
    return reasons
