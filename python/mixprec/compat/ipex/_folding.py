"""Simplifying a model for inference, in place. It keeps its class and its own forward."""

import collections
import copy
import warnings
from typing import Any

import torch
from torch import fx, nn

from mixprec._core.commits import finish
from mixprec._torch.jit import reads_any_twice, with_batch_norms_folded
from mixprec._torch.modules import AnyConvolution, has_forward_hooks

# The arguments of a call of setattr.
_Change = tuple[nn.Module, str, Any]

_NORM_AFTER: dict[type, type] = {
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        # Converted layers derive from stock ones.
        is_layer = isinstance(module, (nn.Linear, AnyConvolution, nn.MultiheadAttention))
        return is_layer or super().is_leaf_module(module, name)


def fold_batch_norms(model: nn.Module) -> None:
    """Merges each BatchNorm in eval mode into the convolution that feeds only it."""
    if not any(type(module) in _NORM_AFTER.values() for module in model.modules()):
        return
    try:
        graph = _Tracer().trace(_sharing_tensors(model))
    except MemoryError:
        raise
    except Exception as error:  # Tracing runs the user's code on proxies, so anything may come.
        warnings.warn(f"BatchNorm was not folded: torch.fx cannot trace ({error})", stacklevel=3)
        return
    calls = {n: model.get_submodule(n.target) for n in graph.nodes if n.op == "call_module"}
    uses = collections.Counter(inner for module in calls.values() for inner in module.modules())
    read = {n.target.rpartition(".")[0] for n in graph.nodes if n.op == "get_attr"}
    uses.update(map(model.get_submodule, read))
    changes: list[_Change] = []
    for node, norm in calls.items():
        source = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
        if source is None or source not in calls or len(source.users) > 1:
            continue
        conv = calls[source]
        if uses[conv] == uses[norm] == 1 and _can_fold(conv, norm):
            changes += _folded(conv, norm) + _replaced(model, norm, nn.Identity().eval())
    _commit(changes)


def remove_dropouts(model: nn.Module) -> None:
    """They then stay off in training mode too. Each leaves its ``p``, which a forward may read."""
    changes: list[_Change] = []
    for dropout in model.modules():
        if isinstance(dropout, nn.Dropout):
            identity = nn.Identity().eval()
            vars(identity)["p"] = dropout.p
            changes += _replaced(model, dropout, identity)
    _commit(changes)


def _sharing_tensors(model: nn.Module) -> nn.Module:
    """A copy to trace, since tracing leaves proxies wherever forward stores a value."""
    return copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})


def _can_fold(conv: nn.Module, norm: nn.Module) -> bool:
    hooked = has_forward_hooks(conv) or has_forward_hooks(norm)
    matching = _NORM_AFTER.get(type(conv)) is type(norm)
    return matching and not hooked and not norm.training and norm.running_mean is not None


def _folded(conv: Any, norm: Any) -> list[_Change]:
    # New Parameters, since the old ones may be tied to another layer's.
    weight, bias = torch.nn.utils.fuse_conv_bn_weights(
        conv.weight,
        conv.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    return [(conv, "weight", weight), (conv, "bias", bias)]


def _replaced(model: nn.Module, old: nn.Module, new: nn.Module) -> list[_Change]:
    return [
        (parent, name, new)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if child is old
    ]


def _commit(changes: list[_Change]) -> None:
    def commit() -> None:
        for change in changes:
            setattr(*change)

    finish(commit)


def fold_scripted_batch_norms(compiled: Any, source: Any) -> Any:
    """``compiled``, or a copy with BatchNorm folded. TorchScript made it from ``source``."""
    source = getattr(source, "__self__", source)  # A traced `model.forward`.
    if not isinstance(compiled, torch.jit.ScriptModule) or not isinstance(source, nn.Module):
        return compiled
    norms = [m for m in source.modules() if class_name(m) in ("BatchNorm2d", "BatchNorm3d")]
    convs = [m for m in source.modules() if class_name(m) in ("Conv2d", "Conv3d")]
    if not norms or not convs or any(norm.training for norm in norms):
        return compiled
    if any(map(has_forward_hooks, norms + convs)):
        reason = "a convolution or BatchNorm has hooks"
    elif any(getattr(norm, "running_mean", None) is None for norm in norms):
        reason = "a BatchNorm has no running statistics"
    elif reads_any_twice(compiled, [*(m.weight for m in convs), *(m.running_mean for m in norms)]):
        reason = "a convolution or BatchNorm is used more than once"
    else:
        return with_batch_norms_folded(compiled)
    warnings.warn(f"BatchNorm was not folded: {reason}", stacklevel=4)
    return compiled


def class_name(module: nn.Module) -> str:
    """Of the module, or of the one that TorchScript made it from."""
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return str(module.original_name) if is_scripted else type(module).__name__
