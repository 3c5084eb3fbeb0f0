"""Codes that published checkpoints pack into int32 words, with value j in the j-th lowest bits."""

from functools import partial

import torch
from torch import Tensor

from mixprec._hf.pretrained.files import CONFIG, FileTensor

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word's eight outputs


def nibbles(words: Tensor) -> Tensor:
    """Along the last dimension, as uint8."""
    pairs = words.contiguous().unsqueeze(-1).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-3)


def awq_nibbles(words: Tensor) -> Tensor:
    return nibbles(words).unflatten(-1, (-1, 8))[..., _AWQ_PLACES].flatten(-2)


def present_as_plain(tensors: dict[str, FileTensor], packing: str | None) -> None:
    """Gives each packed weight the name and the shape of a plain one."""
    for key in [key for key in tensors if key.endswith((".weight_packed", ".qweight"))]:
        packed, name = tensors.pop(key), key.rpartition(".")[0] + ".weight"
        if name in tensors:
            raise packed.error(f"and {name!r} are both the same weight")
        if packed.dtype != torch.int32 or len(packed.shape) != 2:
            raise packed.error(
                f"is {packed.dtype} of shape {list(packed.shape)}, not an int32 matrix"
            )
        if key.endswith(".qweight"):
            tensors[name] = _of_gptq_or_awq(packed, packing)
        elif name + "_shape" in tensors:
            tensors[name] = _of_compressed_tensors(packed, tensors.pop(name + "_shape"))
        else:
            raise packed.error(f"needs {name + '_shape'!r} beside it")


def _of_gptq_or_awq(packed: FileTensor, packing: str | None) -> FileTensor:
    if packing is None:
        raise packed.error(f"is packed, but {CONFIG} declares neither GPTQ nor AWQ")
    rows, cols = packed.shape
    if packing == "awq":
        shape, read = (8 * cols, rows), lambda: awq_nibbles(packed.read()).t()
    else:
        shape, read = (cols, 8 * rows), lambda: nibbles(packed.read().t())
    return packed._replace(dtype=torch.uint8, shape=shape, read=read, is_4_bit=True)


def _of_compressed_tensors(packed: FileTensor, sizes: FileTensor) -> FileTensor:
    shape = tuple(sizes.read().flatten().long().tolist())
    for count, dtype in (4, torch.int8), (8, torch.uint8):
        if len(shape) == 2 and packed.shape == (shape[0], -(-shape[1] // count)):
            read = partial(_unpacked, packed, shape[1], count)
            return packed._replace(dtype=dtype, shape=shape, read=read, is_4_bit=count == 8)
    raise packed.error(f"does not hold 8-bit or 4-bit values of shape {list(shape)}")


def _unpacked(packed: FileTensor, columns: int, count: int) -> Tensor:
    if count == 8:
        return nibbles(packed.read())[:, :columns]
    # Each byte is a code plus 128.
    return packed.read().view(torch.uint8)[:, :columns].bitwise_xor(128).view(torch.int8)
