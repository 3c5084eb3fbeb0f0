"""Multi-head attention whose projections are frozen at 8 bits."""

from typing import Any

import torch
from torch import Tensor

from .._autocast.regions import Setting, output_dtype
from .._ops.frozen import frozen_linear
from ._attention import FP32, AttentionResult, AttentionSteps
from ._attention_call import AttentionCall
from ._quantized import multiply_rows
from ._quantized_layer import QuantizedLayer


def projection_names(layer: torch.nn.MultiheadAttention) -> list[str]:
    """Of the parameters that project queries, keys and values."""
    return [f"{x}_proj_weight" for x in (["in"] if layer._qkv_same_embed_dim else "qkv")]


class QuantizedMultiheadAttention(AttentionSteps, QuantizedLayer, torch.nn.MultiheadAttention):
    """The attention products stay in float32. ``out_proj`` is called as an ordinary Linear."""

    _mp_operators = ("multi_head_attention_forward",)

    def _mp_run(self, query: Tensor, *rest: Any) -> AttentionResult:
        return self._mp_attend(
            AttentionCall(query, *rest), FP32, output_dtype(query), self.out_proj
        )

    def _mp_project_in(self, call: AttentionCall, setting: Setting) -> list[Tensor]:
        packed, bias = self._mp_frozen.get("in_proj_weight"), self.in_proj_bias
        if packed is not None and call.is_self_attention():
            return list(multiply_rows(call.query, packed, bias, torch.float32).chunk(3, dim=-1))
        biases = (None, None, None) if bias is None else bias.chunk(3)
        if packed is None:
            weights = [self._mp_frozen[name] for name in projection_names(self)]
            operands = zip(call[:3], weights, biases, strict=True)
            return [multiply_rows(*each, torch.float32) for each in operands]
        stored = packed.stored
        thirds = zip(call[:3], stored.codes.chunk(3), stored.scales.chunk(3), biases, strict=True)
        return [frozen_linear(*each, packed.scheme, torch.float32) for each in thirds]
