"""``ipex.optimize``."""

import functools
from typing import Any

import torch

import mixprec
from mixprec._core.checks import check_model
from mixprec._core.methods import wrap_in_autocast
from mixprec._optim.attach import check_optimizer
from mixprec._optim.masters import cast_gradient_to_fp32, is_distributed
from mixprec._optim.optimizer import masters_in
from mixprec.compat._narrowing import narrow_for_inference
from mixprec.compat.ipex._copies import copy_together
from mixprec.compat.ipex._folding import fold_batch_norms, remove_dropouts
from mixprec.nn._conversion.kinds import has_converted_form


def optimize(
    model: torch.nn.Module,
    dtype: torch.dtype | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    level: str = "O1",
    inplace: bool = False,
    conv_bn_folding: bool | None = None,
    linear_bn_folding: bool | None = None,
    weights_prepack: bool | None = None,
    replace_dropout_with_identity: bool | None = None,
    optimize_lstm: bool | None = None,
    split_master_weight_for_bf16: bool | None = None,
    fuse_update_step: bool | None = None,
    auto_kernel_selection: bool | None = None,
    sample_input: Any = None,
    graph_mode: bool | None = None,
    concat_linear: bool | None = None,
) -> Any:
    """The model prepared for ``dtype``, or the model and the optimizer if one is given.

    Of the switches, ``conv_bn_folding``, ``replace_dropout_with_identity``, ``fuse_update_step``
    and ``graph_mode`` have an effect; None takes them from the level. The others tune IPEX's own
    kernels.
    """
    check_model(model)
    if level not in ("O0", "O1"):
        raise RuntimeError(f"level must be 'O0' or 'O1', got {level!r}")
    check_dtype(dtype)
    if optimizer is not None:
        check_optimizer(optimizer, model)
    if isinstance(model, torch.jit.ScriptModule):
        return model if optimizer is None else (model, optimizer)

    def is_on(switch: bool | None) -> bool:
        return level == "O1" if switch is None else bool(switch)

    if not inplace:
        model, optimizer = copy_together(model, optimizer)
    for_inference = optimizer is None and not model.training
    if for_inference and is_on(conv_bn_folding):
        fold_batch_norms(model)
    if for_inference and is_on(replace_dropout_with_identity):
        remove_dropouts(model)
    if dtype is not None and dtype != torch.float32:
        if optimizer is not None:
            mixprec.master_weights(model, optimizer, dtype, fused=is_on(fuse_update_step))
            if dtype == torch.float16:
                for master in masters_in(optimizer).values():
                    master.set_gradient_hook(_suit_stock_scaler)
        elif for_inference:
            narrow_for_inference(model, dtype)
        if any(map(has_converted_form, model.modules())):
            mixprec.convert(model, dtype)
        if graph_mode:
            wrap_in_autocast(model, "forward", functools.partial(mixprec.autocast, dtype))
    return model if optimizer is None else (model, optimizer)


def fast_bert(
    model: torch.nn.Module,
    dtype: torch.dtype = torch.float32,
    optimizer: torch.optim.Optimizer | None = None,
    unpad: bool = False,
) -> Any:
    """``optimize``, for a model that is then called without autocast. Padding is computed too."""
    return optimize(model, dtype, optimizer, graph_mode=True)


def check_dtype(dtype: object) -> None:
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"dtype must be None, torch.float32, bfloat16 or float16, got {dtype!r}")


def _suit_stock_scaler(parameter: torch.Tensor) -> None:
    """IPEX's users have torch's own ``GradScaler``, which refuses fp16 gradients."""
    # DistributedDataParallel's buckets take only the parameter's own dtype.
    if parameter.dtype == torch.float16 and not is_distributed():
        cast_gradient_to_fp32(parameter)
