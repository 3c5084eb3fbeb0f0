"""Multi-head attention whose projections are frozen at 8 bits."""

from typing import Any

import torch
from torch import Tensor

from mixprec._autocast import output_dtype
from mixprec._core.precedence import Setting
from mixprec._torch.modules import has_packed_projections
from mixprec.nn._attention import FP32, AttentionResult, AttentionSteps
from mixprec.nn._attention_call import AttentionCall
from mixprec.nn._frozen.base import QuantizedLayer
from mixprec.nn._frozen.layers import multiply_rows


def projection_names(layer: torch.nn.MultiheadAttention) -> list[str]:
    """Of the parameters that project queries, keys and values."""
    return [f"{x}_proj_weight" for x in (["in"] if has_packed_projections(layer) else "qkv")]


class QuantizedMultiheadAttention(AttentionSteps, QuantizedLayer, torch.nn.MultiheadAttention):
    """The attention products stay in float32. ``out_proj`` is called as an ordinary Linear."""

    _mp_operators = ("multi_head_attention_forward",)

    def _mp_compute(self, query: Tensor, *rest: Any) -> AttentionResult:
        return self._mp_attend(
            AttentionCall(query, *rest), FP32, output_dtype(query), self.out_proj
        )

    def _mp_project_in(self, call: AttentionCall, setting: Setting) -> list[Tensor]:
        weights = [(self._mp_stored(x), self._mp_frozen[x].scheme) for x in projection_names(self)]
        bias, size = self.in_proj_bias, self.embed_dim
        if len(weights) == 1:
            packed, scheme = weights[0]
            if call.is_self_attention():
                output = multiply_rows(call.query, packed, scheme, bias, torch.float32)
                return list(output.chunk(3, dim=-1))
            weights = [(packed.part(slice(at * size, (at + 1) * size)), scheme) for at in range(3)]
        biases = (None, None, None) if bias is None else bias.chunk(3)
        operands = zip(call[:3], weights, biases, strict=True)
        return [multiply_rows(x, *weight, part, torch.float32) for x, weight, part in operands]
