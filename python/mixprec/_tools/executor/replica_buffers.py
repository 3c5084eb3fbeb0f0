"""Each replica's own buffers, without ``broadcast_buffers``. The model holds replica 0's."""

from typing import NamedTuple

from torch import Tensor

from mixprec._tools.executor.snapshot import BufferSnapshot, Changes


class ReplicaBuffers(NamedTuple):
    """The buffers that any replica has changed. ``of_model`` copies the model's, to spot edits."""

    by_replica: dict[int, Changes]
    of_model: Changes

    def swap_in(self, replica: int, start: BufferSnapshot) -> None:
        """Gives the model the replica's values, but for buffers that the user has changed since."""
        own, now = self.by_replica.get(replica, {}), start.values
        kept = [key for key in own if key in now and _same(now[key], self.of_model[key])]
        start.apply({key: _copy(own[key]) for key in kept})

    @staticmethod
    def after(start: BufferSnapshot, changes: dict[int, Changes]) -> "ReplicaBuffers":
        """After a step in which each replica made its ``changes`` to the values of ``start``."""
        shared = {key: start.values[key] for own in changes.values() for key in own}
        by_replica = {replica: shared | own for replica, own in changes.items() if replica}
        of_model = {key: _copy(value) for key, value in (shared | changes[0]).items()}
        return ReplicaBuffers(by_replica, of_model)


def _copy(value: Tensor | None) -> Tensor | None:
    return None if value is None else value.clone()


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return bool(one.to_dense().isclose(other.to_dense(), 0, 0, equal_nan=True).all())
