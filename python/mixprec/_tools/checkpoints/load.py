"""Loading: rank 0 reads and hands out the bytes, and no object changes until all have arrived."""

import contextlib
import copy
import errno
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import torch

from mixprec._core.commits import ctrl_c_postponed
from mixprec._tools.checkpoints import container
from mixprec._tools.checkpoints.failures import Failures
from mixprec._tools.checkpoints.objects import VALUE, Stateful, stateful_entries
from mixprec._tools.checkpoints.random_state import GENERATORS, seed_for_new_rank
from mixprec._tools.checkpoints.tensors import TensorReader
from mixprec._tools.checkpoints.values import decode
from mixprec._tools.ranks import Ranks

_MALFORMED = (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


def load_checkpoint(
    path: str | os.PathLike[str],
    objects: Mapping[str, Any],
    *,
    missing_ok: bool = False,
    random_state: bool = True,
    group: Any = None,
    alone: bool = False,
) -> dict[str, Any]:
    """Restore `objects` in place, and the random state. Return the checkpoint's plain values.

    Every rank of `group` must call this, unless `alone` is set, and only rank 0 needs the file.
    A failure on any rank is raised on all, and leaves every object as it was. With `missing_ok`,
    no file means no change and an empty result.
    """
    path = os.fsdecode(path)
    failures = Failures("load", path, group, alone)
    ranks = failures.ranks
    found = ranks.gather_json(os.path.exists(path))
    with contextlib.ExitStack() as stack:
        file = index = None
        with failures.shared():
            targets = _load_targets(objects) | (GENERATORS if random_state else {})
            if ranks.rank == 0 and (file := _open(path, found, missing_ok)):
                with _reading():
                    index = container.read_index(stack.enter_context(file))
        if (index := ranks.broadcast_json(index)) is None:
            return {}
        with failures.shared():
            before = {name: target.get() for name, target in targets.items()}
            with _reading():
                plan = _Plan(index, targets, before, ranks)
        plan.tensors.blobs = _scatter_blobs(file, index["blobs"], plan.tensors.needed, failures)
    with failures.shared():
        with _reading():
            states = plan.decode()
        plan.tensors.blobs.clear()
        before = copy.deepcopy(before)
        plan.warn(path)
    _apply(targets, states, plan.seeds, before, failures)
    return {name: value for name, value in states.items() if name not in targets}


def _load_targets(objects: Mapping[str, Any]) -> dict[str, Stateful]:
    targets = stateful_entries(objects)
    for name in objects.keys() - targets.keys():
        raise TypeError(
            f"{name!r} is a {type(objects[name]).__name__}, which has no load_state_dict(); "
            "plain values are returned, so leave them out"
        )
    return targets


def _open(path: str, found: list[bool], missing_ok: bool) -> BinaryIO | None:
    try:
        return container.open_regular(path)
    except FileNotFoundError:
        if any(found):  # The machines may have swapped ranks. Starting afresh would lose the run.
            cause = f"rank {found.index(True)} has this file, but rank 0, which reads it, has not"
            raise FileNotFoundError(errno.ENOENT, cause) from None
        if not missing_ok:
            raise
        return None


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Blames the file for errors from an index with the right checksum but a wrong structure."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    except _MALFORMED as error:
        raise ValueError(f"its index is malformed: {error!r:.200}") from error


class _Plan:
    """What this rank takes from a checkpoint. Making it checks all that needs no tensor's data."""

    def __init__(
        self, index: Any, targets: dict[str, Stateful], current: dict[str, Any], ranks: Ranks
    ) -> None:
        self.tensors = TensorReader(index)
        self.seeds: dict[str, int] = {}
        self._targets, self._current = targets, current
        self._counts = index["ranks"], ranks.count
        self._trees: dict[str, Any] = {}
        self._from_rank_0: list[str] = []
        entries = index["entries"]
        for name, target in targets.items():
            if name not in entries:
                names = sorted(entries.keys() - GENERATORS.keys())
                raise ValueError(f"it has no entry {name!r}, only {names}")
            if (kind := entries[name]["kind"]) != target.kind:
                raise ValueError(f"{name!r} is saved as {kind!r}, but is given as {target.kind!r}")
        for name, entry in entries.items():
            if name in targets or entry["kind"] == VALUE:
                self._trees[name] = self._choose(name, entry["states"], ranks.rank)
        for name, state in self.decode().items():
            if name in targets:
                try:
                    targets[name].check(state)
                except ValueError as error:
                    raise ValueError(f"{name!r} does not match: {error}") from None

    def decode(self) -> dict[str, Any]:
        return {
            name: decode(tree, (name,), self.tensors, self._layout_at)
            for name, tree in self._trees.items()
        }

    def warn(self, path: str) -> None:
        if self._from_rank_0:
            saved, now = self._counts
            warnings.warn(
                f"{path} was saved by {saved} ranks, which differed in {self._from_rank_0}. "
                f"With {now} now, every rank takes those of rank 0",
                stacklevel=3,
            )

    def _choose(self, name: str, states: list[Any], rank: int) -> Any:
        saved, now = self._counts
        if type(states) is not list or len(states) not in (1, saved):
            raise ValueError(f"{name!r} has neither one state nor one for each rank")
        if len(states) == 1:
            return states[0]
        if saved == now or (name in GENERATORS and rank < saved):
            return states[rank]
        if name in GENERATORS:
            self.seeds[name] = seed_for_new_rank(states, rank)
        elif name in self._targets and (tree := self._targets[name].regroup(states, rank, now)):
            return tree
        else:
            self._from_rank_0.append(name)
        return states[0]

    def _layout_at(self, path: tuple[Any, ...]) -> Any:
        target = self._targets.get(path[0])
        return None if target is None else target.layout_at(path[1:], self._current[path[0]])


def _scatter_blobs(
    file: BinaryIO | None, lengths: dict[str, int], needed: set[str], failures: Failures
) -> dict[str, bytearray]:
    """The blobs that this rank needs. Rank 0 verifies all, needed or not."""
    ranks = failures.ranks
    needs = [set(digests) for digests in ranks.gather_json(sorted(needed))]
    common = set(ranks.broadcast_json(sorted(needed.intersection(*needs))))
    blobs = {}
    for digest, length in lengths.items():
        if file is None and digest not in common:
            if digest in needed:
                blobs[digest] = ranks.receive_bytes(length, 0)
            continue
        blob = bytearray(length)
        if file is not None:
            with failures.deferred():
                container.read_blob(file, digest, blob)
        if digest in common:
            ranks.broadcast_bytes(blob)
        else:
            for rank in range(1, ranks.count):
                if digest in needs[rank]:
                    ranks.send_bytes(blob, rank)
        if digest in needed:
            blobs[digest] = blob
    failures.raise_any()
    return blobs


def _apply(
    targets: dict[str, Stateful],
    states: dict[str, Any],
    seeds: dict[str, int],
    before: dict[str, Any],
    failures: Failures,
) -> None:
    undo = contextlib.ExitStack()
    try:
        for name, target in targets.items():
            undo.callback(target.set, before[name])
            with failures.shared():
                _set(name, target, states[name], seeds.get(name))
    except BaseException:
        with ctrl_c_postponed():
            states.clear()  # Undoing may need their memory.
            undo.close()
        raise


def _set(name: str, target: Stateful, state: Any, seed: int | None) -> None:
    try:
        if seed is None:
            target.set(state)
        else:
            GENERATORS[name].seed(seed)
    except MemoryError:
        raise
    except Exception as error:
        cause = repr(error) if isinstance(error, KeyError) else error
        raise ValueError(f"{name!r} does not match: {cause}") from error
