"""The global generators of torch, Python and numpy."""

import json
import random
from typing import Any

import numpy as np
import torch

from mixprec._tools.checkpoints.container import digest_of
from mixprec._tools.checkpoints.objects import Stateful


class _Torch(Stateful):
    def get(self) -> Any:
        return torch.get_rng_state()

    def set(self, state: Any) -> None:
        torch.set_rng_state(state)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)


class _Python(Stateful):
    def get(self) -> Any:
        version, words, gaussian = random.getstate()
        return version, np.array(words, dtype=np.uint32), gaussian

    def set(self, state: Any) -> None:
        version, words, gaussian = state
        random.setstate((version, tuple(words.tolist()), gaussian))

    def seed(self, seed: int) -> None:
        random.seed(seed)


class _Numpy(Stateful):
    def get(self) -> Any:
        return np.random.get_state(legacy=False)

    def set(self, state: Any) -> None:
        words = state["state"]
        # numpy would read from any position.
        if state["bit_generator"] == "MT19937" and not 0 <= words["pos"] <= 624:
            raise ValueError(f"{words['pos']} is no position in the generator's state")
        np.random.set_state(state)

    def seed(self, seed: int) -> None:
        np.random.seed(seed % 2**32)


# Entries of every checkpoint.
GENERATORS: dict[str, Any] = {
    "<torch random state>": _Torch(None),
    "<Python random state>": _Python(None),
    "<numpy random state>": _Numpy(None),
}


def seed_for_new_rank(saved: Any, rank: int) -> int:
    """The same at each load of one checkpoint, and another for each checkpoint and rank."""
    return int(digest_of(json.dumps([saved, rank]).encode())[:15], 16)
