"""Pickling for messages between ranks, with the tensors' data after the pickle.

torch's own pickle of a tensor is slow, and holds the whole storage of a view.
"""

import io
import pickle
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 16  # Bytes can be viewed as another dtype only at a multiple of its size.


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.parts: list[Tensor] = []
        self._size = 0

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
            return None
        dense = value.detach().resolve_conj().resolve_neg().contiguous()
        data = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
        start, padding = self._size, -len(data) % _ALIGNMENT
        self.parts += [data, data.new_zeros(padding)] if padding else [data]
        self._size += len(data) + padding
        return start, len(data), value.dtype, tuple(value.shape)


class _Reader(pickle.Unpickler):
    def __init__(self, header: bytes, data: Tensor) -> None:
        super().__init__(io.BytesIO(header))
        self._data = data

    def persistent_load(self, place: Any) -> Tensor:
        start, size, dtype, shape = place
        return self._data[start : start + size].view(dtype).view(shape).clone()


def dumps(value: Any) -> Tensor:
    """The header's length, the header, and the tensors' data."""
    file = io.BytesIO()
    writer = _Writer(file)
    writer.dump(value)
    header = file.getvalue()
    header += bytes(-len(header) % _ALIGNMENT)
    start = bytearray(len(header).to_bytes(_ALIGNMENT, "little") + header)
    return torch.cat([torch.frombuffer(start, dtype=torch.uint8), *writer.parts])


def loads(message: Tensor) -> Any:
    end = _ALIGNMENT + int.from_bytes(message[:_ALIGNMENT].numpy().tobytes(), "little")
    return _Reader(message[_ALIGNMENT:end].numpy().tobytes(), message[end:]).load()
