"""Damage to bytes, to JSON documents and to dicts of tensors."""

import copy
import json
import math

import torch

INTEGERS = [0, 1, -1, 2, 3, 5, 33, 2**30, 2**31 - 1, 2**31, 2**32, 2**62, 2**63, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-45, 1e-38, 3e38, 1e300, math.inf, -math.inf, math.nan]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES += [torch.int8, torch.uint8, torch.int32, torch.int64, torch.float64, torch.bool]
_VALUES = [*INTEGERS, *FLOATS, 128, 256, 10**400, None, True, False, "", "x", "\0", "\ud800"]
_VALUES += [[], {}, [[]], [None], [1, 1], {"": None}]


def mutated_bytes(rng, data, head=None):
    """Half of the edits fall in the first `head` bytes."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randint(0, rng.choice([len(data), min(len(data), head or len(data))]))
        end = at + rng.choice([1, 1, 2, 8, 100])
        match rng.randrange(7):
            case 0:
                del data[at:]
            case 1:
                del data[at:end]
            case 2:
                data[at:at] = data[at:end] * rng.choice([1, 2000])
            case 3:
                data[at:end] = rng.randbytes(end - at)
            case 4:
                data[at : at + 8] = (rng.choice(INTEGERS) % 2**64).to_bytes(8, "little")
            case _:
                data[at : at + 1] = [rng.choice(b'0123456789-.e"[]{},:')]
    return bytes(data)


def places_in(node):
    """Every (container, key) in nested lists and dicts."""
    if isinstance(node, list | dict):
        for key in range(len(node)) if isinstance(node, list) else node:
            yield node, key
            yield from places_in(node[key])


def mutated_json(rng, document):
    root = [copy.deepcopy(document)]
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        places = list(places_in(root))
        (parent, key), (donor, donor_key) = rng.choices(places, k=2)
        old, kind = parent[key], rng.randrange(9)
        if kind == 0 and parent is not root:
            del parent[key]
        elif kind == 1 and isinstance(parent, dict):
            parent[rng.choice([str(donor_key), key + "x", ""])] = copy.deepcopy(old)
        elif kind == 1 and parent is not root:
            parent.insert(key, copy.deepcopy(old))
        elif kind == 2:
            parent[key] = json.loads("[" * (depth := rng.choice([1, 70, 200])) + "]" * depth)
        elif kind == 3:
            parent[key] = [old]
        elif kind in (4, 5):
            alike = [other[k] for other, k in places if type(other[k]) is type(old)]
            parent[key] = copy.deepcopy(rng.choice(alike) if kind == 4 else donor[donor_key])
        elif kind == 6 and type(old) in (int, float):
            parent[key] = rng.choice(INTEGERS if type(old) is int else FLOATS)
        else:
            parent[key] = copy.deepcopy(rng.choice(_VALUES))
    return root[0]


def mutated_json_file(rng, document):
    if rng.random() < 0.25:
        encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"])
        return mutated_bytes(rng, json.dumps(document).encode(encoding))
    return json.dumps(mutated_json(rng, document)).encode()


def mutated_shape(rng, shape):
    shape, at = list(shape), rng.randint(0, max(0, len(shape) - 1))
    size = math.prod(shape[at : at + 1])
    shape[at : at + 1] = rng.choice([[], [0], [1], [size + 1], [size // 2], [2 * size], [1, size]])
    return shape


def mutated_tensor(rng, tensor):
    """A dense tensor with another shape, dtype or values."""
    tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    match rng.randrange(4):
        case 0:
            return torch.ones(mutated_shape(rng, tensor.shape)).to(tensor.dtype)
        case 1:
            return tensor.float().to(rng.choice(DTYPES))
        case 2 if tensor.numel():
            value = torch.tensor(rng.choice([*FLOATS, *INTEGERS]), dtype=torch.float64)
            tensor.view(-1)[rng.randrange(tensor.numel())] = value.to(tensor.dtype)
            return tensor
    return tensor.reshape(tensor.shape[::-1]) if rng.random() < 0.5 else tensor.flatten()


def unusual_tensor(rng, tensor):
    """What no file can hold, but a caller can pass."""
    values = tensor.detach().float()
    match rng.randrange(5):
        case 0:
            return tensor.to("meta")
        case 1:
            return values.to_sparse()
        case 2:
            return values.to(torch.complex64)
        case 3:
            return torch.nested.nested_tensor([values.flatten()])
    return rng.choice([None, 1.0, "x", values.numpy(), values.tolist()])


def mutate_entry(rng, tensors, key):
    match rng.randrange(8):
        case 0:
            del tensors[key]
        case 1:
            suffix = rng.choice(["0", "_scale", "_input_scale", "_column_mean", "_format_v2"])
            tensors[key + suffix] = tensors[key].clone()
        case 2:
            tensors[key] = rng.choice(list(tensors.values())).clone()
        case _:
            tensors[key] = mutated_tensor(rng, tensors[key])


def accepts(read, *names, errors=(ValueError,)):
    """Whether `read` returns. Its error must hold one of `names`."""
    try:
        read()
    except errors as error:
        if not any(str(name) in str(error) for name in names):
            raise
        return False
    return True
