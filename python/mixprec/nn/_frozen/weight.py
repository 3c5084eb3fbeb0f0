"""The float tensor that stands for a weight which is stored at 8 bits."""

import copy
import functools
import warnings
import zlib
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from mixprec._core.commits import finish
from mixprec.nn._frozen.decoded import Decoded, StandIn, WeightView, decode
from mixprec.nn._frozen.stored import Stored

_aten = torch.ops.aten


class FrozenWeight(StandIn):
    """Has the shape and dtype of the original weight, and decodes it for each operation."""

    stored: Stored
    transposed: bool
    _offloaded: "type[_Offloaded] | None" = None

    @staticmethod
    def __new__(
        cls, stored: Any, dtype: Any = None, transposed: bool = False, requires_grad: bool = False
    ) -> Any:
        if isinstance(stored, Tensor):  # accelerate builds a parameter anew from its class.
            return cls._parameter_for(stored)
        shape, device = stored.codes.shape, stored.codes.device
        weight: Any = Tensor._make_wrapper_subclass(
            cls, shape[::-1] if transposed else shape, dtype=dtype, device=device
        )
        torch._C._set_throw_on_mutable_data_ptr(weight)  # C++ code would get a null pointer.
        weight.stored, weight.transposed = stored, transposed
        return weight

    @classmethod
    def _parameter_for(cls, value: Tensor) -> Any:
        with torch.inference_mode(False):
            return torch.nn.Parameter(value, requires_grad=False)

    def dequantize(self) -> Tensor:
        return decode(self.stored, self.dtype, self.transposed)

    def stored_for(self, value: Tensor) -> Stored:
        """What the weight would hold if it were ``value``, whose sizes may differ."""
        is_frozen = isinstance(value, FrozenWeight) and value.transposed == self.transposed
        if is_frozen and (stored := value.stored).form() == self.stored.form():  # type: ignore[attr-defined]
            return stored
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        if not is_float or value.dim() != self.dim() or value.layout != torch.strided:
            raise TypeError(
                f"a weight that is frozen at 8 bits takes a dense floating-point tensor with "
                f"{self.dim()} dimensions; for anything else call mixprec.revert(model) first"
            )
        with torch.inference_mode(False), torch.no_grad():
            values = value._open()[0] if isinstance(value, StandIn) else value
            new = self.stored.rounded_again(values.t() if self.transposed else values, self.dtype)
            # It must not share memory with the old weight, which may still be in use.
            shared = set(map(id, self.stored.tensors().values()))
            return new.mapped(lambda x: x.clone() if id(x) in shared else x)

    def become(self, stored: Stored, dtype: torch.dtype) -> None:
        """Change in place, so that tied layers follow. Earlier views keep the old contents."""
        with torch.inference_mode(False):
            new = type(self)(stored, dtype, self.transposed)
        if new.device == self.device:
            set_data = Tensor.data.__set__  # type: ignore[attr-defined]
            finish(lambda: (set_data(self, new), vars(self).update(stored=stored)))
        else:
            new.__class__ = FrozenWeight
            vars(new).update(vars(self), stored=stored)
            torch.utils.swap_tensors(self, new)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.become(self.stored_for(value), value.dtype)

    def _open(self) -> tuple[Tensor, Decoded]:
        source = Decoded(self)
        return source.values, source

    def _shortcut(self, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        if op in (_aten.detach.default, _aten.alias.default):
            alias = type(self)(self.stored, self.dtype, self.transposed)
            alias._offloaded = self._offloaded
            return alias
        if op.overloadpacket is _aten.to:  # It gets here in inference mode.
            return op.decompose(*args, **kwargs)
        if op is _aten._to_copy.default and self.is_cpu and str(kwargs.get("device")) == "meta":
            return _offload(self, kwargs.get("dtype", self.dtype))
        if self.transposed:
            return None
        if op is _aten.embedding.default:
            return self.stored.rows(args[1]).to(self.dtype)
        if self.stored.block_rows or type(self.stored.codes) is not Tensor:
            return None
        # Writing a few rows must not cost as much as writing all.
        if op is _aten.select.int and args[1] == 0 and -len(self) <= args[2] < len(self):
            source = Decoded(self, slice(args[2], args[2] + 1 or None))
            return source.viewed(source.values[0])
        if op is _aten.slice.Tensor and args[1:2] == (0,):
            source = Decoded(self, slice(*args[2:], *[None] * (5 - len(args))))
            return source.viewed(source.values)
        return None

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

    def element_size(self) -> int:
        """Of the codes, so that tools which add up a model's memory get it right."""
        return self.stored.codes.element_size()

    def data_ptr(self) -> int:
        """Of the codes, since tools tell tied weights from others by it."""
        return self.stored.codes.data_ptr()

    def share_memory_(self) -> "FrozenWeight":
        self.stored.mapped(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return self.stored.codes.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight({list(self.shape)}, {self.dtype}, stored as {self.codes.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return frozen_parameter, (self.stored, self.dtype, self.transposed)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenWeight":
        stored = copy.deepcopy(self.stored, memo)
        return self._parameter_for(type(self)(stored, self.dtype, self.transposed))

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
    _guard_data_assignment()
    with torch.inference_mode(False):
        return torch.nn.Parameter(FrozenWeight(stored, dtype, transposed), requires_grad=False)


@functools.cache
def _guard_data_assignment() -> torch.library.Library:
    """``tensor.data = weight`` would take the weight's null pointer, and a later read would crash.

    All that torch runs first is this operator. Plain tensors lack the key, and never get here.
    """
    op, key = _aten._has_compatible_shallow_copy_type.default, "PythonTLSSnapshot"
    stock = torch.library.get_kernel(op, key)

    def check(keys: Any, target: Tensor, source: Any) -> bool:
        if isinstance(source, FrozenWeight) and not isinstance(target, FrozenWeight):
            if isinstance(source, torch.nn.Parameter):
                raise TypeError(
                    "a weight that is frozen at 8 bits has no float memory to share; "
                    "assign its .data or its .clone()"
                )
            with torch.inference_mode(False):
                values, decoded = source._open()
                view = decoded.viewed(values)
                source.__class__, source.__dict__ = WeightView, {}  # type: ignore[assignment]
                source.data = view
        return stock.call_boxed(keys, target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, check, key, with_keyset=True, allow_override=True)
    return library


class _Offloaded(FrozenWeight):
    """A weight on the meta device whose scales stay in memory.

    accelerate brings a parameter back by calling its class with its entry of the state dict, here
    the codes. So each weight has its own subclass, which knows the scales for a checksum of codes.
    """

    scales_for: ClassVar[dict[int, Stored]]
    latest: ClassVar[FrozenWeight]

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return _EntryShape(self.size())

    @classmethod
    def _parameter_for(cls, value: Tensor) -> Any:
        if isinstance(value, FrozenWeight) or value.is_meta:
            return super()._parameter_for(value)
        like, dtype = cls.latest, value.dtype
        with torch.inference_mode(False):
            if value.dim() == like.dim():  # peft offloads the values of a merged weight.
                stored = like.stored_for(value)
            else:
                codes = value.squeeze(-1).t() if like.transposed else value.squeeze(-1)
                codes = codes.to(like.codes.dtype, copy=True).contiguous()
                if (known := cls.scales_for.get(_checksum(codes))) is None:
                    raise ValueError("these are not the codes that this 8-bit weight offloaded")
                stored = replace(known.mapped(torch.clone), codes=codes)
                # accelerate has cast the codes, and would remember us by that copy's address.
                value.data = value.new_empty(0)
        weight = frozen_parameter(stored, dtype, like.transposed)
        weight._offloaded = cls
        return weight


class _EntryShape(tuple[int, ...]):
    """A weight's shape, which accelerate compares with that of its entry."""

    def __ne__(self, other: Any) -> bool:
        return other not in (tuple(self), (*self, 1))

    def numel(self) -> int:
        return torch.Size(self).numel()


def _offload(weight: FrozenWeight, dtype: torch.dtype) -> Tensor:
    cls: Any = weight._offloaded or type("FrozenWeight", (_Offloaded,), {"scales_for": {}})
    with torch.inference_mode(False):
        stored = replace(weight.stored, codes=weight.codes.to("meta"))
        cls.scales_for[_checksum(weight.codes)] = stored.mapped(torch.clone)
        cls.latest = FrozenWeight(stored, dtype, weight.transposed)
        return cls(stored, dtype, weight.transposed)


def _checksum(codes: Tensor) -> int:
    return zlib.crc32(codes.contiguous().view(torch.uint8).numpy().data)
