"""Random streams that depend on a seed and a position, not on which process draws from them."""

import contextlib
import functools
import hashlib

import torch

from mixprec._core.commits import afterwards


def derive(*position: object) -> int:
    return _hashed(repr(position).encode())


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def peek_seed() -> int:
    """From torch's generator, which stays where it is."""
    return _hashed(torch.get_rng_state().numpy().tobytes())


def start_stream(*position: object) -> None:
    torch.default_generator.manual_seed(derive(*position))


def borrowed_generator() -> contextlib.AbstractContextManager[None]:
    return afterwards(functools.partial(torch.set_rng_state, torch.get_rng_state()))


def _hashed(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")
