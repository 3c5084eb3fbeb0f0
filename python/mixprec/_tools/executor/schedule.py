"""Which micro-batches a call has, who runs each, and whose outputs it returns."""

from dataclasses import dataclass

from mixprec._core.checks import check_count
from mixprec._tools.executor.errors import ExecutorError

OUTPUT_MODES = ("all", "final", "sum", "every_n")


@dataclass(frozen=True)
class Schedule:
    """Micro-batches are numbered as they lie in the batch: by iteration first, replica last."""

    iterations: int
    accumulation: int
    replicas: int
    outputs: str
    period: int

    def __post_init__(self) -> None:
        for name in ("iterations", "accumulation", "replicas", "period"):
            check_count(name, getattr(self, name))
        if self.outputs not in OUTPUT_MODES:
            raise ValueError(f"outputs must be one of {OUTPUT_MODES}, got {self.outputs!r}")
        if self.outputs != "every_n" and self.period != 1:
            raise ValueError(f"period applies only to outputs='every_n', not {self.outputs!r}")
        if self.iterations % self.period:
            raise ExecutorError(
                f"the output period {self.period} must divide the {self.iterations} iterations"
            )

    @property
    def per_step(self) -> int:
        return self.accumulation * self.replicas

    @property
    def per_call(self) -> int:
        return self.iterations * self.per_step

    def replicas_of(self, rank: int, ranks: int) -> range:
        """Rank 0 always has replica 0. With more ranks than replicas, some have none."""
        return range(rank, self.replicas, ranks)

    def micro_batches_of(self, iteration: int, replica: int) -> range:
        first = iteration * self.per_step
        return range(first + replica, first + self.per_step, self.replicas)

    def returns(self, index: int) -> bool:
        if self.outputs == "final":
            return index >= self.per_call - self.replicas
        return (index // self.per_step + 1) % self.period == 0
