"""The buffers of replicas that do not follow replica 0. Its own are the model's."""

from typing import NamedTuple

from torch import Tensor

from mixprec._tools.executor.snapshot import Changes, Snapshot


class ReplicaBuffers(NamedTuple):
    """Only those that some replica has changed. ``of_model`` is what the model held then."""

    by_replica: dict[int, Changes]
    of_model: Changes

    def lend(self, replica: int, start: Snapshot) -> None:
        """A buffer that has been edited or loaded since goes to every replica as it is."""
        own, now = self.by_replica.get(replica, {}), start.values
        kept = [key for key in own if key in now and _same(now[key], self.of_model[key])]
        start.apply({key: _copy(own[key]) for key in kept})

    @staticmethod
    def after(start: Snapshot, changes: dict[int, Changes]) -> "ReplicaBuffers":
        """From what each replica has made of ``start``."""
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
