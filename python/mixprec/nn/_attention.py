"""Converted multi-head attention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mixprec._autocast import output_dtype
from mixprec._autocast.lists import ATTENTION_LAYER
from mixprec._core.numerics import DTYPES_16_BIT, Numerics, Precision
from mixprec._core.precedence import Setting
from mixprec._core.recipes import AnyRecipe, DelayedScaling
from mixprec._ops import linear
from mixprec._ops.attention import attend, product_numerics
from mixprec._ops.fused_attention import attend_fused
from mixprec._torch.modules import has_packed_projections
from mixprec.nn import _history
from mixprec.nn._attention_call import AttentionCall, combined_mask, find_fault
from mixprec.nn._layer import (
    ConvertedLayer,
    OwnLayer,
    check_parameter_dtype,
    needs_stock,
    note_calibration,
)
from mixprec.nn._linear import fp32_linear

AttentionResult = tuple[Tensor, Tensor | None]

FP32 = Setting(None)


class AttentionSteps(OwnLayer, torch.nn.MultiheadAttention):
    """A mixin with all of attention but the projection of its inputs."""

    _mp_forward: Callable[..., Any]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> AttentionResult:
        options = (key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        return self._mp_forward(query, key, value, *options)

    def _mp_project_in(self, call: AttentionCall, setting: Setting) -> list[Tensor]:
        """Queries, keys and values, in float32."""
        raise NotImplementedError

    def _mp_attend(
        self,
        call: AttentionCall,
        setting: Setting,
        dtype: torch.dtype,
        out_proj: Callable[[Tensor], Tensor],
    ) -> AttentionResult:
        if self._mp_takes_nested(call):
            return _unpadded(call, *self._mp_attend(_padded(call), setting, dtype, out_proj))
        if fault := find_fault(self, call):
            self._mp_run_stock(*call)  # This raises stock's error, unless its fused path runs.
            raise RuntimeError(fault)

        heads = self._mp_heads(call, setting)
        batch, _, keys, _ = heads[1].shape
        mask, causal = combined_mask(call, batch, self.num_heads, keys), call.trusts_causal_hint()
        own = None if setting.calibrating else setting.numerics
        numerics = None if own is None else product_numerics(own)
        dropout = self.dropout if self.training else 0.0
        if not call.need_weights and dropout == 0 and keys > 0:
            format = torch.float32 if numerics is None else DTYPES_16_BIT[numerics.precision]
            attended, weights = attend_fused(heads, mask, causal, format, dtype), None
        else:
            attended, weights = attend(heads, mask, causal, dropout, call.need_weights, numerics)

        output = self._mp_project_out(call, attended.to(dtype), out_proj)
        if weights is None or not call.need_weights:
            return output, None
        weights = weights.mean(1) if call.average_attn_weights else weights
        return output, (weights if call.query.dim() == 3 else weights.squeeze(0)).to(dtype)

    def _mp_heads(self, call: AttentionCall, setting: Setting) -> list[Tensor]:
        """Queries, keys and values, in float32, as [batch, heads, length, features]."""
        projected = self._mp_project_in(call, setting)
        if call.query.dim() == 2:
            projected = [x.unsqueeze(0) for x in projected]
        elif not self.batch_first:
            projected = [x.transpose(0, 1) for x in projected]
        for index, bias in ((1, self.bias_k), (2, self.bias_v)):
            x = projected[index]
            if bias is not None:
                x = torch.cat([x, bias.float().expand(x.shape[0], 1, -1)], dim=1)
            projected[index] = F.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x
        return [x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2) for x in projected]

    def _mp_project_out(
        self, call: AttentionCall, attended: Tensor, out_proj: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The output has stock's strides, on which ``view`` and a later dropout's mask depend."""
        if call.query.dim() == 2:
            return out_proj(attended.squeeze(0).transpose(0, 1).flatten(1))
        inference = not self.training and not attended.requires_grad
        if self.batch_first and inference and call.is_self_attention():
            return out_proj(attended.transpose(1, 2).flatten(2))
        output = out_proj(attended.permute(2, 0, 1, 3).flatten(2))
        return output.transpose(0, 1) if self.batch_first else output

    def _mp_takes_nested(self, call: AttentionCall) -> bool:
        """A TransformerEncoder in eval mode may pass on a nested tensor instead of a mask."""
        return (
            call.query.is_nested
            and call.query.layout == torch.strided
            and self.batch_first
            and call.is_self_attention()
            and call.key_padding_mask is None
            and call.attn_mask is None
        )


class MultiheadAttention(AttentionSteps, ConvertedLayer, torch.nn.MultiheadAttention):
    """A ``torch.nn.MultiheadAttention`` whose projections multiply in ``precision``.

    The two attention products are bf16 in an 8-bit layer, and softmax is always float32.
    """

    _mp_operators = (ATTENTION_LAYER, "linear", "scaled_dot_product_attention", "bmm", "baddbmm")
    _mp_weight_names = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
    # The three inputs, and even more their gradients, may differ greatly in size.
    _mp_history_names = tuple(f"{name}_proj_{_history.NAME}" for name in "qkv")
    # `_conversion.classes` sets it. That module imports this one, so it cannot be imported here.
    _mp_class_after_convert: Callable[[torch.nn.Module], type]
    _mp_skips_out_proj_forward = False

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        precision: Precision = "bf16",
        recipe: AnyRecipe | None = None,
    ) -> None:
        check_parameter_dtype(dtype)
        options = (dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first)
        super().__init__(
            embed_dim, num_heads, *options, device, dtype, precision=precision, recipe=recipe
        )
        out_proj: Any = self.out_proj
        # Another base class may have put in one with its own forward, which stock never calls.
        if type(out_proj).forward is not torch.nn.Linear.forward:
            self._mp_skips_out_proj_forward = not isinstance(out_proj, OwnLayer)
        out_proj.__class__ = MultiheadAttention._mp_class_after_convert(out_proj)
        out_proj._mp_configure(self._mp_own_setting.numerics)

    def _mp_run(self, setting: Setting, input: Tensor, *rest: Any) -> AttentionResult:
        if setting.numerics is None or needs_stock(input):
            return self._mp_run_stock(input, *rest)
        out_proj: Any = self.out_proj
        if self._mp_skips_out_proj_forward and isinstance(out_proj, OwnLayer):
            out_proj = out_proj._mp_forward
        return self._mp_attend(AttentionCall(input, *rest), setting, output_dtype(input), out_proj)

    def _mp_multiply_in_fp32(self, *arguments: Any) -> Tensor:
        weight, bias = self.out_proj.weight, self.out_proj.bias
        out_proj = functools.partial(fp32_linear, weight=weight, bias=bias)
        return self._mp_attend(AttentionCall(*arguments), FP32, torch.float32, out_proj)[0]

    def _mp_project_in(self, call: AttentionCall, setting: Setting) -> list[Tensor]:
        numerics, bias = setting.numerics, self.in_proj_bias
        if numerics is not None and self._mp_projects_once(call, numerics):
            packed = linear(call.query, self.in_proj_weight, bias, numerics, torch.float32)
            return list(packed.chunk(3, dim=-1))
        if has_packed_projections(self):
            weights = self.in_proj_weight.chunk(3)
        else:
            weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        biases = (None, None, None) if bias is None else bias.chunk(3)
        operands = zip(call[:3], weights, biases, self._mp_history_names, strict=True)
        return [self._mp_project(*each, setting) for each in operands]

    def _mp_projects_once(self, call: AttentionCall, numerics: Numerics) -> bool:
        # At 8 bits the three would share their scales, and results would depend on `query is key`.
        return (
            numerics.precision in ("bf16", "fp16")
            and has_packed_projections(self)
            and call.is_self_attention()
        )

    def _mp_project(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, name: str, setting: Setting
    ) -> Tensor:
        numerics, history = setting.numerics, None
        recipe = None if numerics is None else numerics.recipe
        if isinstance(recipe, DelayedScaling) and not input.is_meta:
            history = self._mp_history_for(recipe, setting.calibrating, name)
        if numerics is not None and not setting.calibrating:
            return linear(input, weight, bias, numerics, torch.float32, history)
        if history is not None:
            note_calibration(history, input, weight)
        with torch.autocast("cpu", enabled=False):
            return fp32_linear(input, weight, bias)

    def _mp_remark(self, numerics: Numerics, *arguments: Any) -> str:
        return f"attention products in {product_numerics(numerics).precision}"

    def _mp_rounded_inputs(self, numerics: Numerics, input: Tensor, *rest: Any) -> list[Tensor]:
        call = AttentionCall(input, *rest)
        return [input] if self._mp_projects_once(call, numerics) else list(call[:3])


def _padding_of(nested: Tensor) -> Tensor:
    lengths = torch.tensor([len(part) for part in nested.unbind()])
    return torch.arange(int(lengths.max())) >= lengths.unsqueeze(1)


def _padded(call: AttentionCall) -> AttentionCall:
    x = call.query.to_padded_tensor(0.0)
    return call._replace(query=x, key=x, value=x, key_padding_mask=_padding_of(call.query))


def _unpadded(call: AttentionCall, output: Tensor, weights: Tensor | None) -> AttentionResult:
    padding = _padding_of(call.query)
    parts = [rows[~padded] for rows, padded in zip(output, padding, strict=True)]
    if weights is not None:
        queries = padding[:, :, None] if weights.dim() == 3 else padding[:, None, :, None]
        weights = weights.masked_fill(queries, 0.0)
    return torch.nested.as_nested_tensor(parts), weights
