"""Saving: every rank describes its state, and sends rank 0 the bytes that no earlier rank has."""

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from mixprec._core.atomic_files import write_atomically
from mixprec._tools.checkpoints import container
from mixprec._tools.checkpoints.failures import Failures
from mixprec._tools.checkpoints.objects import VALUE, stateful_entries
from mixprec._tools.checkpoints.random_state import GENERATORS
from mixprec._tools.checkpoints.tensors import TensorWriter
from mixprec._tools.checkpoints.values import encode


def save_checkpoint(
    path: str | os.PathLike[str],
    entries: Mapping[str, Any],
    *,
    group: Any = None,
    alone: bool = False,
) -> None:
    """Write `entries` and the random state to one file, which replaces `path` whole or not at all.

    An entry is a model, an optimizer, any object with ``state_dict`` and ``load_state_dict``, a
    ``torch.Generator`` or a plain value. Every rank of `group` must call this, unless `alone` is
    set. Rank 0 writes the file, and a failure on any rank is raised on all.
    """
    path = os.fsdecode(path)
    failures = Failures("save", path, group, alone)
    ranks = failures.ranks
    tensors = TensorWriter()
    with failures.shared():
        trees = _encode_entries(entries, tensors)
    lengths = {digest: len(data) for digest, data in tensors.blobs.items()}
    parts = ranks.gather_json({"entries": trees, "shards": tensors.shards, "blobs": lengths})
    owners: dict[str, int] = {}
    with failures.shared():
        if ranks.rank == 0:
            index, owners = _merge(parts)
            head = container.head_of(index)
    owners = ranks.broadcast_json(owners)

    if ranks.rank == 0:
        blobs = (
            ranks.receive_bytes(index["blobs"][digest], owner)
            if owner
            else bytearray(tensors.blobs[digest])
            for digest, owner in owners.items()
        )
        with failures.deferred():
            write_atomically(path, itertools.chain([head], _verified(blobs, owners)))
        for _ in blobs:  # After a failure, the others are still sending.
            pass
    else:
        for digest, owner in owners.items():
            if owner == ranks.rank:
                ranks.send_bytes(bytearray(tensors.blobs[digest]), 0)
    failures.raise_any()


def _encode_entries(entries: Mapping[str, Any], tensors: TensorWriter) -> dict[str, Any]:
    objects = stateful_entries(entries) | GENERATORS
    if reserved := GENERATORS.keys() & entries.keys():
        raise ValueError(f"the name {min(reserved)!r} is reserved")
    states = {name: (VALUE, value) for name, value in entries.items()}
    # All before any encoding can fail, since a state_dict() may be a collective call.
    states |= {name: (stateful.kind, stateful.get()) for name, stateful in objects.items()}
    return {name: [kind, encode(state, (name,), tensors)] for name, (kind, state) in states.items()}


def _merge(parts: list[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, int]]:
    """The file's index, and the rank that is to supply each blob."""
    kinds = [{name: kind for name, (kind, _) in part["entries"].items()} for part in parts]
    for rank, own in enumerate(kinds):
        if odd := own.items() ^ kinds[0].items():
            raise ValueError(f"ranks 0 and {rank} disagree on the entry {min(odd)[0]!r}")
    entries = {}
    for name, kind in kinds[0].items():
        states = [part["entries"][name][1] for part in parts]
        shared = len(set(map(json.dumps, states))) == 1
        entries[name] = {"kind": kind, "states": states[:1] if shared else states}

    shards: dict[str, dict[str, Any]] = {}
    sizes: dict[str, int] = {}
    lengths: dict[str, int] = {}
    owners: dict[str, int] = {}
    for rank, part in enumerate(parts):
        for key, (size, *shard) in part["shards"].items():
            sizes[key] = size
            if shards.setdefault(key, {}).setdefault(str(shard[:2]), shard) != shard:
                raise ValueError(f"the replicas of the DTensor {key} differ")
        lengths |= part["blobs"]
        for digest in part["blobs"]:
            owners.setdefault(digest, rank)
    boxes = {key: list(by_box.values()) for key, by_box in shards.items()}
    for key, size in sizes.items():
        if sum(math.prod(shape) for _, shape, _ in boxes[key]) != size:
            raise ValueError(f"the DTensor {key} has shards on ranks that are not in this call")
    index = {"ranks": len(parts), "entries": entries, "shards": boxes, "blobs": lengths}
    return index, owners


def _verified(blobs: Iterator[bytearray], digests: Mapping[str, int]) -> Iterator[bytearray]:
    """A file that would not load must not replace one that does."""
    for digest, blob in zip(digests, blobs, strict=True):
        if container.digest_of(blob) != digest:
            raise RuntimeError("a tensor changed while it was being saved")
        yield blob
