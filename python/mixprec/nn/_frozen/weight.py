"""The float tensor that stands for a weight which is stored at 8 bits, or at 4."""

import copy
import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from mixprec._core import integration
from mixprec._core.commits import finish
from mixprec._torch.dynamo import never_compiled_alone
from mixprec._torch.subclass import CAST, before_data_assignment, without_memory
from mixprec.nn._frozen.decoded import Decodable, Decoded, WeightView, decode
from mixprec.nn._frozen.int4 import Int4Stored
from mixprec.nn._frozen.stored import Stored, as_rows

_aten = torch.ops.aten


class FrozenWeight(Decodable):
    """Has the shape and dtype of the original weight, and decodes it for each operation."""

    stored: Stored
    transposed: bool
    # What `integration.active.offload` noted when this weight was last on the meta device.
    offload_state: Any = None

    @staticmethod
    def __new__(
        cls, stored: Any, dtype: Any = None, transposed: bool = False, requires_grad: bool = False
    ) -> Any:
        if isinstance(stored, Tensor):  # Tools rebuild a parameter as `type(old)(values)`.
            return cls._parameter_for(stored)
        weight = without_memory(cls, stored.stock_shape(transposed), dtype, stored.held.device)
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
                f"a weight that is frozen at 8 bits or 4 takes a dense floating-point tensor with "
                f"{self.dim()} dimensions; for anything else call mixprec.revert(model) first"
            )
        with torch.inference_mode(False), torch.no_grad():
            values = value._decode()[0] if isinstance(value, Decodable) else value
            own = self.stored
            if own.experts and len(values) != own.experts:
                raise ValueError(
                    f"a frozen weight of {own.experts} experts cannot take {len(values)}; "
                    "call mixprec.revert(model) first"
                )
            new = own.requantized(as_rows(values, self.transposed, own.experts), self.dtype)
            # It must not share memory with the old weight, which may still be in use.
            shared = set(map(id, self.stored.tensors().values()))
            new = new.held_like(self.stored)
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

    def _decode(self) -> tuple[Tensor, Decoded]:
        source = Decoded(self)
        return source.values, source

    def _shortcut(self, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        if op in (_aten.detach.default, _aten.alias.default):
            alias = type(self)(self.stored, self.dtype, self.transposed)
            alias.offload_state = self.offload_state
            return alias
        if op.overloadpacket is _aten.to:  # Inference mode does not decompose it for us.
            return op.decompose(*args, **kwargs)
        if op is CAST and self.is_cpu and str(kwargs.get("device")) == "meta":
            return integration.active.offload(self, kwargs.get("dtype", self.dtype))
        if self.transposed or self.stored.experts:
            return None
        if op is _aten.embedding.default:
            return self.stored.rows(args[1]).to(self.dtype)
        if self.stored.block_rows or type(self.stored.held) is not Tensor:
            return None
        # Writing a few rows must not cost as much as writing all.
        if op is _aten.select.int and args[1] == 0 and -len(self) <= args[2] < len(self):
            source = Decoded(self, slice(args[2], args[2] + 1 or None))
            return source.as_view(source.values[0])
        if op is _aten.slice.Tensor and args[1:2] == (0,):
            source = Decoded(self, slice(*args[2:], *[None] * (5 - len(args))))
            return source.as_view(source.values)
        return None

    def requires_grad_(self, requires_grad: bool = True) -> "FrozenWeight":
        if requires_grad:
            warnings.warn(
                "a weight that is frozen at 8 bits or 4 gets no gradient; to train its layer, "
                "exclude it from mixprec.quantize",
                stacklevel=2,
            )
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def element_size(self) -> int:
        """A byte, for tools that add up a model's memory. That overstates a 4-bit weight."""
        return self.stored.held.element_size()

    def data_ptr(self) -> int:
        """Of the codes, since tools tell tied weights from others by it."""
        return self.stored.held.data_ptr()

    def share_memory_(self) -> "FrozenWeight":
        self.stored.mapped(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return self.stored.held.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight({list(self.shape)}, {self.dtype}, stored as {self.stored.precision})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return frozen_parameter, (self.stored, self.dtype, self.transposed)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenWeight":
        stored = copy.deepcopy(self.stored, memo)
        return self._parameter_for(type(self)(stored, self.dtype, self.transposed))

    @property
    def codes(self) -> Tensor:
        return self.stored.codes()

    # The rest lets compilers trace a parent that reads the weight.

    # Compiled code reads these, and torch 2.9 would compile each in turn without end.
    held = property(never_compiled_alone(lambda self: self.stored.held))
    scales = property(never_compiled_alone(lambda self: self.stored.scales))
    column_scales = property(never_compiled_alone(lambda self: self.stored.column_scales))
    column_means = property(never_compiled_alone(lambda self: self.stored.column_means))
    order = property(never_compiled_alone(lambda self: self.stored.order))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        stored = self.stored
        blocks = stored.block_rows, stored.block_cols
        context = self.dtype, self.transposed, *blocks, stored.plain_shape, stored.experts
        return list(stored.tensors()), context

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Any], context: Any, *_: Any) -> "FrozenWeight":
        dtype, transposed, rows, cols, shape, *experts = context  # Version 1 had no experts.
        kind = Int4Stored if rows and shape else Stored
        fields = {"block_rows": rows, "block_cols": cols, "plain_shape": shape}
        stored = kind(**tensors, **fields, experts=sum(experts))
        return FrozenWeight(stored, dtype, transposed)


def frozen_parameter(stored: Stored, dtype: torch.dtype, transposed: bool) -> Any:
    _guard_data_assignment()
    integration.active.before_freezing()
    with torch.inference_mode(False):
        return torch.nn.Parameter(FrozenWeight(stored, dtype, transposed), requires_grad=False)


@functools.cache
def _guard_data_assignment() -> torch.library.Library:
    return before_data_assignment(_give_memory)


def _give_memory(target: Tensor, source: Any) -> None:
    """``target.data = source`` would take a frozen weight's null pointer, and a read would crash.

    So ``source``, if it is only an alias such as ``weight.data``, first becomes a view with memory.
    """
    if not isinstance(source, FrozenWeight) or isinstance(target, FrozenWeight):
        return
    if isinstance(source, torch.nn.Parameter):
        raise TypeError(
            "a weight that is frozen at 8 bits or 4 has no float memory to share; "
            "assign its .data or its .clone()"
        )
    with torch.inference_mode(False):
        decoded = Decoded(source)
        view = decoded.as_view(decoded.values)
        source.__class__, source.__dict__ = WeightView, {}  # type: ignore[assignment]
        source.data = view


def stored_bytes(tensor: Tensor) -> int:
    """Of any parameter or buffer. A frozen weight's own dtype is only what it decodes to."""
    parts = tensor.stored.tensors().values() if isinstance(tensor, FrozenWeight) else [tensor]
    return sum(x.numel() * x.element_size() for x in parts)
