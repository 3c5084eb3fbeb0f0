"""Running torch's operators on a frozen weight: it is decoded, and what they write is rounded."""

from typing import Any

import torch
from torch import Tensor

from mixprec._torch.pytree import tree_leaves, tree_map_only
from mixprec._torch.subclass import with_memory_of, written_arguments
from mixprec._torch.tensors import NO_HANDLER, version
from mixprec.nn._frozen.stored import ALL_ROWS, Stored, as_rows


def decode(stored: Stored, dtype: torch.dtype, transposed: bool) -> Tensor:
    return stored.as_stock(stored.dequantized(), transposed).to(dtype).contiguous()


class Decoded:
    """A float copy of a frozen weight's rows, which views share."""

    def __init__(self, weight: Any, rows: slice = ALL_ROWS) -> None:
        self._stored, self._transposed, self._rows = weight.stored, weight.transposed, rows
        self.values = decode(self._stored.part(rows), weight.dtype, self._transposed)
        # While a compiler traces, the codes are fake, and it keeps track of views itself.
        self.is_real = type(self._stored.held) is Tensor and not self.values.is_meta
        self._decoded_version = self._stored_version()

    def _stored_version(self) -> object:
        """Inference tensors have no version, so they always count as changed.

        Codes in a new layout start their versions again.
        """
        codes = self._stored.held
        return object() if codes.is_inference() else (self._stored.layouts_chosen, version(codes))

    def refresh(self) -> None:
        if self._decoded_version != (present := self._stored_version()):
            part = self._stored.part(self._rows)
            self.values.copy_(decode(part, self.values.dtype, self._transposed))
            self._decoded_version = present

    def write_back(self, written: Tensor) -> None:
        """``written`` is the view of the values that an operator changed."""
        # The operator may have changed another view of the weight too.
        if self._decoded_version != self._stored_version():
            values = written.clone()
            self.refresh()
            written.copy_(values)
        self._decoded_version = None
        values = as_rows(self.values, self._transposed, self._stored.experts)
        new = self._stored.requantized(values, values.dtype, self._rows)
        if new is not self._stored:
            self._stored.overwrite(new, self._rows)

    def as_view(self, result: Tensor) -> Tensor:
        """An operator's result, as a WeightView if it is a view of the values."""
        is_dense = type(result) is Tensor and result.layout == torch.strided
        if self.is_real and is_dense and result.untyped_storage() is self.values.untyped_storage():
            return WeightView(result, self)
        return result


class Decodable(Tensor):
    """A float tensor that stands for a frozen weight, or for a part of one."""

    __torch_function__ = NO_HANDLER

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _decode(self) -> tuple[Tensor, Decoded | None]:
        """Its present values as a plain tensor, and the decoded copy of which that is a view."""
        raise NotImplementedError

    def _shortcut(self, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The operator's result, if it can be had without decoding the whole weight."""
        return None

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and isinstance(first := args[0], Decodable):
            # Torch wants a view to be an inference tensor exactly if its base is one.
            if op.is_view and torch.is_inference_mode_enabled() and not first.is_inference():
                with torch.inference_mode(False), torch.no_grad():
                    return cls.__torch_dispatch__(op, _, args, kwargs)
            if (result := first._shortcut(op, args, kwargs)) is not None:
                return result
        return _run_decoded(op, args, kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        array = self._decode()[0].numpy(force=force)
        array.flags.writeable = False  # A write would not reach the codes.
        return array

    def tolist(self) -> Any:
        return self._decode()[0].tolist()

    def apply_(self, function: Any) -> Tensor:
        return self.copy_(self.clone().apply_(function))

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("copy") is False:
            raise BufferError("a frozen weight can only be exported as a copy")
        return self.clone().__dlpack__(**options)


def _run_decoded(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs the operator on decoded values, and rounds what it wrote back into the weights."""
    wrappers = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, Decodable)}
    decoded = {key: x._decode() for key, x in wrappers.items()}
    plain_args, plain_kwargs = tree_map_only(Decodable, lambda x: decoded[id(x)][0], (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    if op.is_view and isinstance(args[0], Decodable) and (source := decoded[id(args[0])][1]):
        return tree_map_only(Tensor, source.as_view, result)
    targets = written_arguments(op, args, kwargs)
    if op.namespace == "c10d" and op.overloadpacket.__name__.endswith("_"):
        # Collectives write in the background, and their schemas do not say so.
        targets = [args[0]]
        torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
    for key in filter(decoded.__contains__, map(id, tree_leaves(targets))):
        target, (values, source) = wrappers[key], decoded[key]
        if torch.Tag.inplace_view in op.tags or values.shape != target.shape:
            is_view = isinstance(target, WeightView) and source is not None
            target.data = source.as_view(values) if is_view else values  # type: ignore[union-attr]
        elif source is not None:
            source.write_back(values)
    originals = {id(decoded[key][0]): x for key, x in wrappers.items()}
    return tree_map_only(Tensor, lambda x: originals.get(id(x), x), result)


class WeightView(Decodable):
    """A view or slice of a frozen weight. It follows the weight, and a write to it reaches it.

    Its memory is that of the decoded values, so it also serves code that takes a tensor's address.
    """

    _plain_values: Tensor
    _source: Decoded | None

    @staticmethod
    def __new__(
        cls, values: Tensor, source: Decoded | None = None, requires_grad: bool = False
    ) -> Any:
        if type(values) is not Tensor:  # Tools rebuild a parameter as `type(old)(values)`.
            values = values.clone()
        view = with_memory_of(cls, values, requires_grad)
        view._plain_values, view._source = values, source
        return view

    def _decode(self) -> tuple[Tensor, Decoded | None]:
        if self._source is not None:
            self._source.refresh()
        return self._plain_values, self._source

    def _shortcut(self, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        if op is torch.ops.aten.detach.default:  # Parameter() requires it to keep the class.
            return WeightView(self._plain_values.detach(), self._source)
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            values, source = (
                value._decode() if isinstance(value, Decodable) else (value.detach(), None)
            )
            super().__setattr__(name, values)
            self._plain_values, self._source = values, source
            return
        if name == "requires_grad" and value and self._source is not None:
            self.data = self._decode()[0].clone()  # To be trained, it must not be rounded.
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> "WeightView":
        self.requires_grad = requires_grad
        return self

    def _plain(self) -> Tensor:
        values = self._decode()[0].clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(values, self.requires_grad) if is_parameter else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain()
