"""A weight that is stored at 8 bits, and the float tensor that stands for it."""

import copy
import warnings
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._ops.frozen import dequantize_weight
from ._layer import PARAMETER_DTYPES

_aten = torch.ops.aten
_TENSOR_FIELDS = ("codes", "scales", "column_scales", "column_means")


@dataclass(eq=False)
class Stored:
    """weight = codes x scales x column_scales + column_means. Tied layers share one object.

    A matrix is [out, in]. The column terms come together, and only with a scale for each row.
    """

    codes: Tensor
    scales: Tensor
    column_scales: Tensor | None = None
    column_means: Tensor | None = None
    block_rows: int = 0
    block_cols: int = 0

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name in _TENSOR_FIELDS if (x := getattr(self, name)) is not None}

    def dequantized(self) -> Tensor:
        values = dequantize_weight(self.codes, self.scales, self.block_rows, self.block_cols)
        return self._with_columns(values)

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of a matrix, in float32."""
        lookup = torch.nn.functional.embedding
        codes = lookup(indices, self.codes).float()
        if not self.block_rows:
            return self._with_columns(codes * lookup(indices, self.scales.unsqueeze(1)))
        scales = lookup(indices // self.block_rows, self.scales)
        return codes * scales.repeat_interleave(self.block_cols, -1)[..., : codes.shape[-1]]

    def __getstate__(self) -> tuple[dict[str, Any], torch.dtype]:
        # Torch cannot read a float8 tensor back from a plain pickle.
        return vars(self) | {"codes": self.codes.view(torch.uint8)}, self.codes.dtype

    def __setstate__(self, state: tuple[dict[str, Any], torch.dtype]) -> None:
        fields, dtype = state
        vars(self).update(fields, codes=fields["codes"].view(dtype))

    def _with_columns(self, values: Tensor) -> Tensor:
        if self.column_scales is None or self.column_means is None:
            return values
        return values * self.column_scales + self.column_means


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "a quantized layer's weight is frozen at 8 bits and cannot be changed; "
        "call mixprec.revert(model) first"
    )


class FrozenWeight(Tensor):
    """Has the shape and dtype of the original weight, and decodes it for each operation."""

    stored: Stored
    transposed: bool
    _successor: "FrozenWeight | None" = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, stored: Stored, dtype: torch.dtype, transposed: bool = False) -> Any:
        shape, device = stored.codes.shape, stored.codes.device
        weight: Any = Tensor._make_wrapper_subclass(
            cls, shape[::-1] if transposed else shape, dtype=dtype, device=device
        )
        weight.stored, weight.transposed = stored, transposed
        return weight

    def __init__(self, stored: Stored, dtype: torch.dtype, transposed: bool = False) -> None:
        pass

    def dequantize(self) -> Tensor:
        values = self.stored.dequantized()
        return (values.t() if self.transposed else values).to(self.dtype).contiguous()

    def renewed(self, dtype: torch.dtype) -> "FrozenWeight":
        """The parameter for ``dtype`` and the codes' present device. Tied layers get the same."""
        for weight in (self, self._successor):
            if weight is not None and (weight.dtype, weight.device) == (dtype, self.codes.device):
                return weight
        self._successor = frozen_parameter(self.stored, dtype, self.transposed)
        return self._successor

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, cls):
            # Torch wants a view to be an inference tensor exactly if its base is one.
            if op.is_view and torch.is_inference_mode_enabled() and not first.is_inference():
                with torch.inference_mode(False), torch.no_grad():
                    return cls.__torch_dispatch__(op, _, args, kwargs)
            if (result := first._without_decoding(op, args, kwargs)) is not None:
                return result
        for index, argument in enumerate(op._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                target = args[index] if index < len(args) else kwargs.get(argument.name)
                if any(isinstance(leaf, cls) for leaf in tree_leaves(target)):
                    refuse_write()
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return op(*args, **kwargs)

    def _without_decoding(self, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        if op in (_aten.detach.default, _aten.alias.default):
            return FrozenWeight(self.stored, self.dtype, self.transposed)
        if op is _aten._to_copy.default and kwargs.get("device", self.device) == self.device:
            dtype = kwargs.get("dtype", self.dtype)
            if dtype != self.dtype and dtype in PARAMETER_DTYPES:
                return FrozenWeight(self.stored, dtype, self.transposed)
        if op is _aten.embedding.default and not self.transposed:
            return self.stored.rows(args[1]).to(self.dtype)
        # DistributedDataParallel writes every parameter's own value back into it.
        if op is _aten.copy_.default and torch.equal(self.dequantize(), args[1]):
            return self
        return None

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, FrozenWeight) or value.stored is not self.stored:
            refuse_write()
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def requires_grad_(self, requires_grad: bool = True) -> "FrozenWeight":
        if requires_grad:
            warnings.warn(
                "a weight that is frozen at 8 bits gets no gradient; to train its layer, exclude "
                "it from mixprec.quantize",
                stacklevel=2,
            )
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def __setitem__(self, index: Any, value: Any) -> None:
        refuse_write()

    def element_size(self) -> int:
        """Of the codes, so that tools which add up a model's memory get it right."""
        return self.stored.codes.element_size()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight({list(self.shape)}, {self.dtype}, stored as {self.codes.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return frozen_parameter, (self.stored, self.dtype, self.transposed)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenWeight":
        return frozen_parameter(copy.deepcopy(self.stored, memo), self.dtype, self.transposed)

    # The rest lets compilers trace a parent that reads the weight.

    codes = property(lambda self: self.stored.codes)
    scales = property(lambda self: self.stored.scales)
    column_scales = property(lambda self: self.stored.column_scales)
    column_means = property(lambda self: self.stored.column_means)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        stored = self.stored
        context = self.dtype, self.transposed, stored.block_rows, stored.block_cols
        return list(stored.tensors()), context

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Any], context: Any, *_: Any) -> "FrozenWeight":
        dtype, transposed, rows, cols = context
        return FrozenWeight(Stored(**tensors, block_rows=rows, block_cols=cols), dtype, transposed)


def frozen_parameter(stored: Stored, dtype: torch.dtype, transposed: bool) -> Any:
    with torch.inference_mode(False):
        return torch.nn.Parameter(FrozenWeight(stored, dtype, transposed), requires_grad=False)
