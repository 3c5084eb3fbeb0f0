"""Real calls of the extension, repeated with mismatched arguments.

Every tensor borders on an unreadable page, so an access beyond it is a crash.
"""

import contextlib
import ctypes
import functools
import mmap
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from fuzz import mutations
from mixprec import _C
from mixprec._ops.checks import holds_dense_data

_FUNCTIONS = {name: value for name, value in vars(_C).items() if callable(value)}
_LIBC = ctypes.CDLL(None)


@contextlib.contextmanager
def recorded_calls():
    calls = []

    def record(function, *arguments):
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_flatten(arguments)[0]):
            calls.append((function, arguments))
        return function(*arguments)

    spies = {name: functools.partial(record, function) for name, function in _FUNCTIONS.items()}
    with mock.patch.multiple(_C, **spies):
        yield calls


def fenced(rng, tensor):
    """A copy with the same strides, which starts or ends at a page that cannot be touched."""
    if not holds_dense_data(tensor) or not tensor.numel():
        return tensor
    count = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    length, page = count * tensor.itemsize, mmap.PAGESIZE
    inner = -(-length // page) * page
    memory = mmap.mmap(-1, inner + 2 * page)
    start = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
    for fence in (start, start + page + inner):
        assert _LIBC.mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(page), 0) == 0
    offset = page + rng.choice([0, inner - length, inner - length])
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=count, offset=offset)
    flat.copy_(tensor.detach().as_strided([count], [1]))
    return flat.as_strided(tensor.shape, tensor.stride())


def mismatched(rng, value, tensors):
    if holds_dense_data(value):
        match rng.randrange(8):
            case 0:
                return mutations.unusual_tensor(rng, value)
            case 1:
                return value.permute(rng.sample(range(value.dim()), value.dim()))
            case 2:
                return value.new_zeros(()).expand(value.shape)
            case 3:
                return rng.choice(tensors)
        return mutations.mutated_tensor(rng, value)
    choices = {
        bool: [False, True],
        int: mutations.INTEGERS,
        float: mutations.FLOATS,
        torch.dtype: mutations.DTYPES,
    }
    return rng.choice(choices.get(type(value), tensors))


def accepts_damaged(rng, function, arguments):
    leaves, structure = tree_flatten(arguments)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    weights = [3 if isinstance(leaf, torch.Tensor) else 1 for leaf in leaves]
    with torch.no_grad():
        for at in set(rng.choices(range(len(leaves)), weights, k=rng.choice([0, 1, 1, 1, 2, 3]))):
            leaves[at] = mismatched(rng, leaves[at], tensors)
        leaves = [fenced(rng, leaf) for leaf in leaves]
    try:
        function(*tree_unflatten(leaves, structure))
    except (IndexError, RuntimeError, TypeError, ValueError):
        return False
    except MemoryError:  # Sizes that no stride explains can ask for any amount of scratch.
        return False
    return True
