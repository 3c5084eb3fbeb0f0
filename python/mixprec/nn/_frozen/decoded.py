"""Running torch's operators on a frozen weight: it is decoded, and what they write is rounded."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mixprec.nn._frozen.stored import ALL_ROWS, Stored


def decode(stored: Stored, dtype: torch.dtype, transposed: bool) -> Tensor:
    values = stored.dequantized()
    return (values.t() if transposed else values).to(dtype).contiguous()


class Decoded:
    """A float copy of a frozen weight's rows, which views share."""

    def __init__(self, weight: Any, rows: slice = ALL_ROWS) -> None:
        self._stored, self._transposed, self._rows = weight.stored, weight.transposed, rows
        self.values = decode(self._stored.part(rows), weight.dtype, self._transposed)
        # Tracers have stand-ins for the codes, and see to aliasing themselves.
        self.is_real = type(self._stored.codes) is Tensor and not self.values.is_meta
        self._version = self._stored_version()

    def _stored_version(self) -> object:
        codes = self._stored.codes
        return object() if codes.is_inference() else codes._version

    def refresh(self) -> None:
        if self._version != (version := self._stored_version()):
            part = self._stored.part(self._rows)
            self.values.copy_(decode(part, self.values.dtype, self._transposed))
            self._version = version

    def write_back(self, written: Tensor) -> None:
        """``written`` is the view of the values that an operator changed."""
        if self._version != self._stored_version():  # The operator changed another view too.
            values = written.clone()
            self.refresh()
            written.copy_(values)
        self._version = None
        values = self.values.t() if self._transposed else self.values
        new = self._stored.rounded_again(values, values.dtype, self._rows)
        if new is not self._stored:
            self._stored.overwrite(new, self._rows)

    def viewed(self, result: Tensor) -> Tensor:
        """An operator's result, as a WeightView if it is a view of the values."""
        is_dense = type(result) is Tensor and result.layout == torch.strided
        if self.is_real and is_dense and result.untyped_storage() is self.values.untyped_storage():
            return WeightView(result, self)
        return result


class StandIn(Tensor):
    """A float tensor that stands for a frozen weight, or for a part of one."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _open(self) -> tuple[Tensor, Decoded | None]:
        """Its present values as a plain tensor, and what that is a view of."""
        raise NotImplementedError

    def _shortcut(self, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        return None

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and isinstance(first := args[0], StandIn):
            # Torch wants a view to be an inference tensor exactly if its base is one.
            if op.is_view and torch.is_inference_mode_enabled() and not first.is_inference():
                with torch.inference_mode(False), torch.no_grad():
                    return cls.__torch_dispatch__(op, _, args, kwargs)
            if (result := first._shortcut(op, args, kwargs)) is not None:
                return result
        return _run_decoded(op, args, kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        array = self._open()[0].numpy(force=force)
        array.flags.writeable = False  # We would not see the write.
        return array

    def tolist(self) -> Any:
        return self._open()[0].tolist()

    def apply_(self, function: Any) -> Tensor:
        return self.copy_(self.clone().apply_(function))

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("copy") is False:
            raise BufferError("a weight that is frozen at 8 bits can only be exported as a copy")
        return self.clone().__dlpack__(**options)


def _run_decoded(op: Any, args: Any, kwargs: Any) -> Any:
    stand_ins = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, StandIn)}
    opened = {key: x._open() for key, x in stand_ins.items()}
    plain_args, plain_kwargs = tree_map_only(StandIn, lambda x: opened[id(x)][0], (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    if op.is_view and isinstance(args[0], StandIn) and (source := opened[id(args[0])][1]):
        return tree_map_only(Tensor, source.viewed, result)
    named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    targets = [named.get(each.name) for each in op._schema.arguments if each.is_write]
    if op.namespace == "c10d" and op.overloadpacket.__name__.endswith("_"):
        # Collectives write in the background, and their schemas do not say so.
        targets = [args[0]]
        torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
    for key in filter(opened.__contains__, map(id, tree_leaves(targets))):
        target, (values, source) = stand_ins[key], opened[key]
        if torch.Tag.inplace_view in op.tags or values.shape != target.shape:
            is_view = isinstance(target, WeightView) and source is not None
            target.data = source.viewed(values) if is_view else values  # type: ignore[union-attr]
        elif source is not None:
            source.write_back(values)
    originals = {id(opened[key][0]): x for key, x in stand_ins.items()}
    return tree_map_only(Tensor, lambda x: originals.get(id(x), x), result)


class WeightView(StandIn):
    """A view or slice of a frozen weight. It follows the weight, and a write to it reaches it.

    Its memory is that of the decoded values, so it also serves code that takes a tensor's address.
    """

    _plain_values: Tensor
    _source: Decoded | None

    @staticmethod
    def __new__(
        cls, values: Tensor, source: Decoded | None = None, requires_grad: bool = False
    ) -> Any:
        if type(values) is not Tensor:  # accelerate builds a parameter anew from its class.
            values = values.clone()
        view: Any = Tensor._make_subclass(cls, values, requires_grad)
        view._plain_values, view._source = values, source
        return view

    def _open(self) -> tuple[Tensor, Decoded | None]:
        if self._source is not None:
            self._source.refresh()
        return self._plain_values, self._source

    def _shortcut(self, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        if op is torch.ops.aten.detach.default:  # Parameter needs the same class.
            return WeightView(self._plain_values.detach(), self._source)
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            values, source = value._open() if isinstance(value, StandIn) else (value.detach(), None)
            super().__setattr__(name, values)
            self._plain_values, self._source = values, source
            return
        if name == "requires_grad" and value and self._source is not None:
            self.data = self._open()[0].clone()  # To be trained, it must not be rounded.
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> "WeightView":
        self.requires_grad = requires_grad
        return self

    def _plain(self) -> Tensor:
        values = self._open()[0].clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(values, self.requires_grad) if is_parameter else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain()
