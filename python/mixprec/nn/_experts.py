"""A mixture's experts, for modules that follow transformers' experts interface."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from mixprec._core import integration
from mixprec._core.numerics import Numerics
from mixprec._core.recipes import DelayedScaling
from mixprec._ops.grouped import for_each_choice, grouped_linear, is_transformed
from mixprec.nn._layer import ConvertedLayer, OwnLayer

# (the weight's name, input, indices, whether to sum over the choices, dtype) -> the product
Multiply = Callable[[str, Tensor, Tensor, bool, torch.dtype], Tensor]
# Terms that an adapter adds to the weights: (the weight's name, left, right, scale), each of which
# stands for scale x left @ right. A quantized layer takes them under this keyword.
LowRank = Sequence[tuple[str, Tensor, Tensor, float]]
LOW_RANK = "mixprec_low_rank"


def expert_weight_names(layer: Any) -> list[str]:
    return ["gate_up_proj" if layer.has_gate else "up_proj", "down_proj"]


class Mixture(OwnLayer):
    """The steps around the two products, with the module's own gate."""

    _mp_operators = ("grouped_mm",)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        def order(name: str) -> int:  # Models give the arguments different names.
            return (
                0 if "hidden" in name else 2 if "weight" in name else 3 if name == LOW_RANK else 1
            )

        if is_transformed():
            return self._mp_run_stock(*args, **kwargs)
        return self._mp_forward(*args, *[kwargs[name] for name in sorted(kwargs, key=order)])  # type: ignore[operator]

    def _mp_mix(
        self: Any,
        multiply: Multiply,
        input: Tensor,
        indices: Tensor,
        weights: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:
        def bias(name: str) -> Tensor:  # The last row is for the index that chooses no expert.
            return embedding(indices, pad(getattr(self, f"{name}_bias"), (0, 0, 0, 1)))

        if weights.shape != indices.shape:
            raise RuntimeError(
                f"routing weights of shape {tuple(weights.shape)} do not match indices of shape"
                f" {tuple(indices.shape)}"
            )
        up, down = expert_weight_names(self)
        shares = weights.unsqueeze(-1)
        rows = multiply(up, input, indices, False, dtype)
        rows = (rows + bias(up) if self.has_bias else rows).flatten(0, 1)
        rows = integration.active.between_experts(self, rows)
        rows = rows.unflatten(0, indices.shape)
        if self.has_post_expert_norm:
            rows = multiply(down, rows, indices, False, dtype)
            rows = (rows + bias(down) if self.has_bias else rows).flatten(0, 1)
            rows = integration.active.after_experts(self, rows, indices.flatten())
            return (rows.unflatten(0, indices.shape) * shares).sum(1).to(input.dtype)
        # Weighted before the product, the rows need only be added up after it.
        output = multiply(down, rows * shares, indices, True, input.dtype)
        return (output + (bias(down) * shares).sum(1)).to(input.dtype) if self.has_bias else output


class Experts(Mixture, ConvertedLayer):
    """The mixin for converted experts."""

    _mp_history_names = ()

    def _mp_history_for(self, *_: Any) -> None:
        """Each expert sees other tokens in each step, so a history would predict little."""

    def _mp_remark(self, numerics: Numerics, *arguments: Any) -> str | None:
        return (
            "experts use current scaling" if isinstance(numerics.recipe, DelayedScaling) else None
        )

    def _mp_multiply(
        self, input: Tensor, numerics: Numerics, dtype: torch.dtype, _: None, *routing: Tensor
    ) -> Tensor:
        def multiply(name: str, rows: Tensor, indices: Tensor, *options: Any) -> Tensor:
            weight = getattr(self, name)
            weight = weight.mT if self.is_transposed else weight
            return grouped_linear(rows, weight, indices, numerics, *options)

        indices, weights = routing
        return self._mp_mix(multiply, input, indices, weights, dtype)

    def _mp_multiply_in_fp32(self, input: Tensor, *routing: Any) -> Tensor:
        return mix_in_fp32(self, input, *routing)


def _loop(
    layer: Any, terms: LowRank, name: str, input: Tensor, indices: Tensor, sums: bool, _: Any
) -> Tensor:
    stack = getattr(layer, name).float()
    stack = stack + sum(a.float() @ b.float() * scale for own, a, b, scale in terms if own == name)
    stack = stack if layer.is_transposed else stack.mT
    rows = for_each_choice(input, indices).float()
    result = rows.new_zeros(*indices.shape, stack.shape[2])
    for expert, weight in enumerate(stack):
        result[indices == expert] = rows[indices == expert] @ weight
    return result.sum(1) if sums else result


def mix_in_fp32(
    layer: Any, input: Tensor, indices: Tensor, weights: Tensor, terms: LowRank = ()
) -> Tensor:
    multiply = functools.partial(_loop, layer, terms)
    return layer._mp_mix(multiply, input.float(), indices, weights.float(), torch.float32)
