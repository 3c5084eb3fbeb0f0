"""The form in which a weight is stored at 8 bits, and rounding float values to it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from mixprec import _C
from mixprec._core.commits import finish
from mixprec._ops.frozen import INT4, dequantize_weight, packing, quantize_weight

ALL_ROWS = slice(None)
_TENSOR_FIELDS = ("held", "scales", "column_scales", "column_means", "order")
_PIECE = 1 << 18  # values at a time, so that a float64 copy takes 2 MiB


@dataclass(eq=False)
class Stored:
    """weight = codes x scales x column_scales + column_means.

    A frozen weight and its aliases share one, as tensors share a storage. A matrix is [out, in].
    The column terms come together, and only with a scale for each row. A mixture's experts are one
    matrix, with the rows of each in turn.
    """

    held: Tensor  # the codes, plain or packed
    scales: Tensor
    column_scales: Tensor | None = None
    column_means: Tensor | None = None
    block_rows: int = 0
    block_cols: int = 0
    # The warnings that were given. A model's weights share the set.
    warned: set[str] = field(default_factory=set)
    plain_shape: tuple[int, ...] = ()  # of packed codes, and empty for plain ones
    experts: int = 0
    order: Tensor | None = None  # see `Int4Stored`

    # Copies inherit neither of these.
    checked = None  # spares a Linear's kernel most checks of the tensors
    layouts_chosen = 0  # by `hold_for`

    @property
    def shape(self) -> tuple[int, ...]:
        return self.plain_shape or self.held.shape

    @property
    def precision(self) -> torch.dtype:
        return self.held.dtype

    def stock_shape(self, transposed: bool) -> tuple[int, ...]:
        first, *rest = self.shape
        shape = (self.experts, first // self.experts, *rest) if self.experts else (first, *rest)
        return (*shape[:-2], shape[-1], shape[-2]) if transposed else shape

    def as_stock(self, rows: Tensor, transposed: bool) -> Tensor:
        """A view of values or codes, as the stock layer has them. `as_rows` undoes it."""
        stack = rows.unflatten(0, (self.experts, -1)) if self.experts else rows
        return stack.mT if transposed else stack

    def codes(self) -> Tensor:
        """Plain. They are a copy if those that are held are packed."""
        return packing.plain_codes(self.held, self.plain_shape)

    def hold_for(self, groups: int | None) -> None:
        """Packs the codes for an integer product in that many groups, or makes them plain."""
        held, is_packed = self.held, bool(self.plain_shape)
        if type(held) is not Tensor or not held.is_cpu:
            return
        packs = groups is not None and packing.repays_packing(self.shape, groups)
        changes: dict[str, Any] = {
            "checked": _C.CheckedWeight(),
            "layouts_chosen": self.layouts_chosen + 1,
        }
        if packs != is_packed:
            changes |= self.copied_tensors(groups if packs else None)
            changes["plain_shape"] = tuple(self.shape) if packs else ()
            for name, old in self.tensors().items():
                if old.is_shared():
                    changes[name].share_memory_()
        finish(lambda: vars(self).update(changes))

    def copied_tensors(self, groups: int | None = None) -> dict[str, Tensor]:
        """With the codes packed in that many groups, or plain.

        The scales are copied too, or a later write would pair new ones with old codes.
        """
        with torch.inference_mode(self.held.is_inference()):
            codes = packing.pack(self.held, groups) if groups else self.codes()
            copies = {name: x.clone() for name, x in self.tensors().items() if name != "held"}
        return {"held": codes} | copies

    def with_codes(self, codes: Tensor, **changes: Any) -> "Stored":
        """With other plain codes, which stay plain."""
        return replace(self, held=codes, plain_shape=(), **changes)

    def held_like(self, other: "Stored") -> "Stored":
        """A copy that shares what it can, and is packed if ``other`` is."""
        copy = replace(self)
        fits = other.plain_shape and self.shape[0] % len(other.held) == 0
        copy.hold_for(len(other.held) if fits else None)
        return copy

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name in _TENSOR_FIELDS if (x := getattr(self, name)) is not None}

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Stored":
        changes: dict[str, Any] = {name: function(x) for name, x in self.tensors().items()}
        return replace(self, **changes)

    def form(self) -> tuple[Any, ...]:
        """Its format: everything about it but its sizes and values."""
        blocks = self.block_rows, self.block_cols
        return self.precision, len(self.shape), self.column_scales is None, blocks, self.experts

    def part(self, rows: slice) -> "Stored":
        """Some rows, as a view if it can be. It is not for a weight that is scaled in blocks."""
        if rows == ALL_ROWS:
            return self
        scales = self.scales[rows]
        if not self.plain_shape:
            return replace(self, held=self.held[rows], scales=scales)
        first, end, step = rows.indices(self.shape[0])
        if len(self.held) == 1 and step == 1 and first < end and first % packing.PANEL_ROWS == 0:
            held = self.held[:, first // packing.PANEL_ROWS : -(-end // packing.PANEL_ROWS)]
            return replace(
                self, held=held, scales=scales, plain_shape=(end - first, *self.shape[1:])
            )
        codes = packing.read_rows(self.held, self.shape, self._row_numbers()[rows])
        return self.with_codes(codes.contiguous(), scales=scales)

    def _row_numbers(self) -> Tensor:
        return torch.arange(self.shape[0], device=self.held.device)

    def dequantized(self) -> Tensor:
        if self.held.is_meta:  # The scales of an offloaded weight are still on the CPU.
            return self.codes().float()
        values = dequantize_weight(self.codes(), self.scales, self.block_rows, self.block_cols)
        return self._with_columns(values)

    def rows(self, indices: Tensor) -> Tensor:
        """Rows of a matrix, in float32."""
        lookup = torch.nn.functional.embedding
        if self.plain_shape:
            scales = lookup(indices, self.scales.unsqueeze(1))  # It refuses what is out of range.
            return self._with_columns(packing.read_rows(self.held, self.shape, indices) * scales)
        codes = lookup(indices, self.held).float()
        if not self.block_rows:
            return self._with_columns(codes * lookup(indices, self.scales.unsqueeze(1)))
        scales = lookup(indices // self.block_rows, self.scales)
        return codes * scales.repeat_interleave(self.block_cols, -1)[..., : codes.shape[-1]]

    def requantized(self, values: Tensor, dtype: torch.dtype, rows: slice = ALL_ROWS) -> "Stored":
        """New ``values`` for ``rows``, in this form. Nothing is changed.

        A row that still is what it decodes to in ``dtype`` keeps its codes, so errors never add up.
        """
        old, values = self.part(rows), values.detach()
        kept = torch.zeros(0, dtype=torch.int64, device=values.device)
        is_real = not (values.is_meta or old.held.is_meta)
        if is_real and values.shape[1:] == old.shape[1:]:
            plain = old.with_codes(old.codes())
            decoded = plain.dequantized()[: len(values)].to(dtype).to(values.dtype)
            kept = (values[: len(decoded)] == decoded).flatten(1).all(1).nonzero()[:, 0]
            if len(kept) == len(values) == old.shape[0]:
                return old
        if is_real:
            self.warn_of_rounding()
        if self.block_rows:
            codes, scales = _quantize_blocks(values, old)
            return old.with_codes(codes, scales=scales)
        if old.column_scales is not None and old.column_means is not None:
            if len(kept) == 0 and old.shape[0] == self.shape[0]:
                return replace(store_tied_head(values), warned=self.warned)
            values = (values.float() - old.column_means) / old.column_scales
        codes, scales = quantize_weight(values, old.held.dtype)
        if len(kept):
            codes.view(torch.uint8)[kept] = plain.held.view(torch.uint8)[kept]
            scales[kept] = old.scales[kept]
        return old.with_codes(codes, scales=scales)

    def overwrite(self, new: "Stored", rows: slice = ALL_ROWS) -> None:
        """In place, with tensors of the same shapes."""
        is_whole = rows == ALL_ROWS
        if is_whole and new.plain_shape != self.plain_shape:
            new = new.held_like(self)
        own = self.part(rows).tensors()
        pairs = [(own[name], x) for name, x in new.tensors().items() if x is not own[name]]
        codes = None
        if self.plain_shape and not (is_whole and new.held.shape == self.held.shape):
            codes, pairs = new.codes(), [pair for pair in pairs if pair[1] is not new.held]

        def write() -> None:
            if codes is not None:
                packing.write_rows(self.held, self.shape, self._row_numbers()[rows], codes)
            for target, source in pairs:
                target.copy_(source)

        # Views and backward passes check the version, and no write in __torch_dispatch__ raises it.
        torch.autograd.graph.increment_version(self.held)
        finish(write)

    def warn_of_rounding(self) -> None:
        bits = 4 if self.precision is INT4 else 8
        message = (
            f"values that are written to a weight frozen at {bits} bits are copied and rounded to "
            f"{bits} bits again; to keep them exact, or to train them, "
            "call mixprec.revert(model) first"
        )
        if message not in self.warned:
            warnings.warn(message, stacklevel=1)  # The depth of the user's frame is not known.
            self.warned.add(message)

    def __getstate__(self) -> tuple[dict[str, Any], torch.dtype]:
        # Torch cannot read float8 back from a plain pickle, or save int8 memory as two types.
        held = self.held.view(torch.uint8) if self.held.is_floating_point() else self.held
        return vars(self) | {"held": held, "checked": None, "layouts_chosen": 0}, self.held.dtype

    def __setstate__(self, state: tuple[dict[str, Any], torch.dtype]) -> None:
        fields: dict[str, Any] = {"warned": set()} | state[0]
        held = fields.pop("codes" if "codes" in fields else "held")  # Version 1 has "codes".
        vars(self).update(fields, held=held.view(state[1]))

    def _with_columns(self, values: Tensor) -> Tensor:
        if self.column_scales is None or self.column_means is None:
            return values
        return values * self.column_scales + self.column_means


def _quantize_blocks(values: Tensor, like: Stored) -> tuple[Tensor, Tensor]:
    (rows, cols), height, width = values.shape, like.block_rows, like.block_cols
    height, width = min(height, max(rows, 1)), min(width, max(cols, 1))
    padded = torch.nn.functional.pad(values, (0, -cols % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2)
    codes, scales = quantize_weight(blocks.flatten(0, 1), like.held.dtype)
    codes = codes.view(blocks.shape).transpose(1, 2).reshape(padded.shape)
    return codes[:rows, :cols].contiguous(), scales.view(blocks.shape[:2])


def as_rows(weight: Tensor, transposed: bool, has_experts: object) -> Tensor:
    """A stock layer's weight, as `Stored` has it."""
    weight = weight.mT if transposed else weight
    return weight.flatten(0, 1) if has_experts else weight


def store(weight: Tensor, dtype: torch.dtype) -> Stored:
    return Stored(*quantize_weight(weight, dtype))


def store_tied_head(weight: Tensor) -> Stored:
    """For an embedding that is also a model's head. Its columns are centred and equalised.

    A few features of a head's input are huge. They meet columns that are nearly constant, whose
    rounding errors they would otherwise multiply into every logit. The codes are int8 in an fp8
    model too: with three bits of fraction, the head alone costs SmolLM2 over 2% in perplexity.
    """
    dtype = torch.int8
    if weight.is_meta or weight.numel() == 0:
        return store(weight, dtype)
    pieces = weight.detach().split(max(1, _PIECE // weight.shape[1]))
    # Allocated first, since small results between the pieces keep malloc from reusing memory.
    partial = weight.new_empty(len(pieces), weight.shape[1], dtype=torch.float64)
    for piece, row in zip(pieces, partial.unbind(), strict=True):
        row[:] = _finite(piece).sum(0)
    means = (partial.sum(0) / len(weight)).float()
    for piece, row in zip(pieces, partial.unbind(), strict=True):
        row[:] = (_finite(piece) - means).norm(dim=0)
    spread = partial.norm(dim=0)
    columns = torch.where(spread > 0, spread / spread.max(), 1.0).clamp(min=2.0**-10).float()

    codes = torch.empty_like(weight, dtype=dtype, memory_format=torch.contiguous_format)
    scales = weight.new_empty(len(weight), dtype=torch.float32)
    rows = len(pieces[0])
    for piece, code, scale in zip(pieces, codes.split(rows), scales.split(rows), strict=True):
        code[:], scale[:] = quantize_weight((piece.float() - means) / columns, dtype)
    return Stored(codes, scales, columns, means)


def _finite(piece: Tensor) -> Tensor:
    return piece.double().nan_to_num(0.0, 0.0, 0.0)
