"""What ``torch.nn`` keeps to itself: base classes, hook tables and the layers' helpers."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from mixprec._torch.lookup import private

if TYPE_CHECKING:
    AnyConvolution = torch.nn.modules.conv._ConvNd
else:
    AnyConvolution = private("torch.nn.modules.conv:_ConvNd", "convolutions")
# Batch norms and instance norms.
NormWithStatistics = private("torch.nn.modules.batchnorm:_NormBase", "normalisation layers")

# The method to which a convolution's forward passes its input, weight and bias.
CONVOLUTION_METHOD = "_conv_forward"
# The attribute that holds a convolution's padding in the form that F.pad takes.
PAD_WIDTHS = "_reversed_padding_repeated_twice"

_float_mask = private("torch.nn.functional:_canonical_mask", "MultiheadAttention")


def has_global_hooks() -> bool:
    """Whether ``register_module_forward_hook`` or one of its like has any."""
    tables = torch.nn.modules.module
    forward = tables._global_forward_hooks or tables._global_forward_pre_hooks
    return bool(forward or tables._global_backward_hooks or tables._global_backward_pre_hooks)


def has_forward_hooks(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def state_dict_hooks(module: Module) -> dict[int, Any]:
    """The module's own table of the hooks that run after ``state_dict``."""
    return module._state_dict_hooks


def load_hooks(module: Module) -> dict[int, Any]:
    """The module's own table of the hooks that run before ``load_state_dict``."""
    return module._load_state_dict_pre_hooks


def load_hook_keys(module: Module, function: object) -> list[int]:
    """Where that table holds ``function``, which torch has wrapped."""
    return [key for key, x in load_hooks(module).items() if getattr(x, "hook", None) is function]


def non_persistent_buffers(module: Module) -> Collection[str]:
    """The names of the module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


def compiled_original(module: Module) -> Module | None:
    """The module that ``torch.compile`` wrapped to make this one, if it did."""
    return module._modules.get("_orig_mod")


def path_without_compile(path: str) -> str:
    """A qualified name as it would be if ``torch.compile`` had wrapped no module on the way."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def state_metadata(state: Mapping[str, Any]) -> Any:
    """The version of each module that wrote a state dict, or None."""
    return getattr(state, "_metadata", None)


def state_with_metadata(entries: Mapping[str, Any], metadata: Any) -> dict[str, Any]:
    state: Any = OrderedDict(entries)
    state._metadata = metadata
    return state


def output_padding(layer: Any, input: Tensor, output_size: list[int] | None) -> tuple[int, ...]:
    """With which a transposed convolution gives an output of ``output_size``."""
    kernel = layer.kernel_size
    geometry = layer.stride, layer.padding, kernel, len(kernel), layer.dilation
    return tuple(layer._output_padding(input, output_size, *geometry))


def has_packed_projections(layer: torch.nn.MultiheadAttention) -> bool:
    """Whether ``in_proj_weight`` projects queries, keys and values alike."""
    return layer._qkv_same_embed_dim


def additive_masks(
    key_padding_mask: Tensor | None, attn_mask: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Attention's masks as terms of the scores, with stock's errors and warning about dtypes."""
    attn_dtype = None if attn_mask is None else attn_mask.dtype
    return (
        _float_mask(key_padding_mask, "key_padding_mask", attn_dtype, "attn_mask", torch.float32),
        _float_mask(attn_mask, "attn_mask", None, "", torch.float32, False),
    )
