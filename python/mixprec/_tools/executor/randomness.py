"""Random streams that depend on a seed and a position, not on which process draws from them."""

import contextlib
import functools
import hashlib

import torch

from mixprec._core.commits import afterwards


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def peek_seed() -> int:
    """A seed from the state of torch's generator, which does not advance."""
    return _hashed(torch.get_rng_state().numpy().tobytes())


def seed_rng(*position: object) -> None:
    torch.default_generator.manual_seed(_hashed(repr(position).encode()))


def forked_rng() -> contextlib.AbstractContextManager[None]:
    """``torch.random.fork_rng``, which also restores the state if Ctrl-C hits its exit."""
    return afterwards(functools.partial(torch.set_rng_state, torch.get_rng_state()))


def _hashed(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")
