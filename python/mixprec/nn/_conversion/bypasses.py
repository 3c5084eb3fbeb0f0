"""Stock modules that use a child's weight without calling the child."""

from collections.abc import Iterable

from torch import nn

from mixprec.nn._layer import OwnLayer

# Parent class in torch.nn -> the child that it never calls.
_NEVER_CALLED = {"MultiheadAttention": "out_proj", "LinearCrossEntropyLoss": "linear"}
# Parent class -> the attribute that allows its fused or nested-tensor path in eval mode.
_FAST_PATH_SWITCHES = {
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    nn.TransformerEncoder: "use_nested_tensor",
}
_SAVED_SWITCH = "_mixprec_fast_path"


def never_called(model: nn.Module, converting: Iterable[nn.Module] = ()) -> dict[int, str]:
    """The id of each layer that its parent never calls, with the reason.

    A parent that is converted, or is among ``converting``, does call its child.
    """
    callers = set(map(id, converting))
    return {
        id(getattr(parent, child, None)): f"{name} reads its weight and never calls it"
        for parent in model.modules()
        if not isinstance(parent, OwnLayer) and id(parent) not in callers
        for name, child in _NEVER_CALLED.items()
        if isinstance(parent, getattr(nn, name, ()))
    }


def behind_open_fast_path(model: nn.Module) -> set[int]:
    """The ids of layers that a fused path may skip, as ``convert`` never saw their parent."""
    return {
        id(child)
        for parent in model.modules()
        if isinstance(parent, nn.TransformerEncoderLayer)
        and parent.activation_relu_or_gelu
        and parent.self_attn.batch_first
        for child in (parent.linear1, parent.linear2, *parent.self_attn.modules())
    }


def update_fast_paths(model: nn.Module) -> None:
    """Close the fast paths above our layers, and reopen those that have none left."""
    for parent in model.modules():
        for cls, switch in _FAST_PATH_SWITCHES.items():
            if not isinstance(parent, cls) or not hasattr(parent, switch):
                continue
            if any(isinstance(module, OwnLayer) for module in parent.modules()):
                value = vars(parent).setdefault(_SAVED_SWITCH, getattr(parent, switch))
                setattr(parent, switch, type(value)(0))
            elif _SAVED_SWITCH in vars(parent):
                setattr(parent, switch, vars(parent).pop(_SAVED_SWITCH))
