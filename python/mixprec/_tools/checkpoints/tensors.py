"""Tensors as boxes of bytes. A DTensor has a box on each rank; any other tensor is one box."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixprec._core.system import physical_bytes
from mixprec._tools.checkpoints.container import digest_of, is_count
from mixprec._torch.fsdp import is_shard

_STORABLE = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _STORABLE.split()}
_MAX_DIMENSIONS = 64


class Box(NamedTuple):
    start: list[int]
    shape: list[int]

    def overlap(self, other: "Box") -> "Box":
        start = list(map(max, self.start, other.start))
        ends = map(min, self._ends(), other._ends())
        return Box(start, [max(0, end - first) for first, end in zip(start, ends, strict=True)])

    def within(self, outer: "Box") -> tuple[slice, ...]:
        spans = zip(self.start, self._ends(), outer.start, strict=True)
        return tuple(slice(first - origin, end - origin) for first, end, origin in spans)

    def _ends(self) -> list[int]:
        return [first + size for first, size in zip(self.start, self.shape, strict=True)]


def name_of(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise TypeError(f"{dtype} cannot be stored")
    return name


def local_box(tensor: Any) -> Box:
    """The part of a DTensor that this rank holds."""
    from torch.distributed.tensor import Replicate, Shard

    mesh, box = tensor.device_mesh, _whole(list(tensor.shape))
    for axis, placement in enumerate(tensor.placements):
        if type(placement) is Shard:
            size = box.shape[placement.dim]
            chunk = -(-size // mesh.size(axis))
            first = min(size, chunk * mesh.get_local_rank(axis))
            box.start[placement.dim] += first
            box.shape[placement.dim] = min(chunk, size - first)
        elif type(placement) is not Replicate:
            raise TypeError(f"a DTensor must be Shard or Replicate, got {placement!r}")
    if math.prod(box.shape) != tensor.to_local().numel():
        raise TypeError("a DTensor must be split as torch.chunk would split it")
    return box


class TensorWriter:
    """Collects one rank's bytes, without copying those that are contiguous."""

    def __init__(self) -> None:
        self.blobs: dict[str, memoryview] = {}
        self.shards: dict[str, list[Any]] = {}  # The whole's size, and this rank's box and blob.

    def add(self, tensor: Any, key: str) -> list[Any]:
        """Returns dtype, shape and source: a blob's digest, or `key`, which names the shards."""
        description = [name_of(tensor.dtype), list(tensor.shape)]
        if not is_shard(tensor):
            return [*description, self._add_bytes(tensor)]
        self.shards[key] = [tensor.numel(), *local_box(tensor), self._add_bytes(tensor.to_local())]
        return [*description, key]

    def _add_bytes(self, tensor: Tensor) -> str:
        if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError("a tensor must hold data, and be dense or sparse COO")
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        flat = flat.as_strided((flat.numel(),), (1,))
        data = flat.view(torch.uint8).numpy().data
        digest = digest_of(data)
        self.blobs[digest] = data
        return digest


class TensorReader:
    """Reads a state twice.

    Until `blobs` is set, it checks the index, notes the `needed` blobs and returns meta tensors.
    """

    def __init__(self, index: dict[str, Any]) -> None:
        self.needed: set[str] = set()
        self.blobs: dict[str, bytearray] | None = None
        self._lengths, self._shards = index["blobs"], index["shards"]
        self._room = physical_bytes()

    def read(self, description: list[Any], like: Any = None) -> Tensor:
        """A new tensor, with the sharding or memory format of `like` if it has that shape."""
        name, shape, source = description
        dtype = DTYPES[name]
        _check_sizes(shape)
        sharded = is_shard(like)
        if not isinstance(like, Tensor) or torch.nn.parameter.is_lazy(like):
            like = None
        elif list(like.shape) != shape:
            if sharded and (shape or source in self._shards):
                raise ValueError(f"it has shape {shape} in the file, but {list(like.shape)} here")
            like, sharded = None, False
        box = local_box(like) if sharded else _whole(shape)
        pieces = list(self._pieces_in(box, source, shape, dtype))
        if self.blobs is None:
            self.needed.update(digest for _, digest in pieces)
            self._room -= math.prod(box.shape) * dtype.itemsize
            if self._room < 0:
                raise ValueError("this rank's tensors would not fit in the memory at hand")
            return torch.empty(shape, dtype=dtype, device="meta")

        if like is not None and like.layout == torch.strided and like.is_cpu:
            result = torch.zeros_like(like, dtype=dtype)
        else:
            result = torch.zeros(shape, dtype=dtype, device="cpu")
        local = result.to_local() if sharded else result  # type: ignore[attr-defined]
        for piece, digest in pieces:
            common = piece.overlap(box)
            stored = torch.frombuffer(self.blobs[digest], dtype=dtype).view(piece.shape)
            local[common.within(box)].copy_(stored[common.within(piece)])
        return result

    def _pieces_in(
        self, box: Box, source: str, shape: list[int], dtype: torch.dtype
    ) -> Iterator[tuple[Box, str]]:
        missing = math.prod(box.shape)
        for start, sizes, digest in self._shards.get(source, [[*_whole(shape), source]]):
            _check_sizes(start)
            _check_sizes(sizes)
            length = math.prod(sizes) * dtype.itemsize
            if not len(start) == len(sizes) == len(shape) or self._lengths[digest] != length:
                raise ValueError(f"its bytes do not fit {dtype} and the shape {shape}")
            piece = Box(start, sizes)
            if count := math.prod(piece.overlap(box).shape):
                missing -= count
                yield piece, digest
        if missing:
            raise ValueError("its shards do not cover it exactly once")


def _whole(shape: list[int]) -> Box:
    return Box([0] * len(shape), shape)


def _check_sizes(sizes: Any) -> None:
    if type(sizes) is not list or len(sizes) > _MAX_DIMENSIONS or not all(map(is_count, sizes)):
        raise ValueError(f"{sizes!r:.80} is not a shape")
