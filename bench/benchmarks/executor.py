"""The executor on a bf16 MLP, against the same steps as a hand-written loop."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import mixprec
from bench import harness
from bench.results import Row
from bench.tools import TOOLS

LOOPS = {"loop": "bf16", "stock-fp32": "stock-fp32", "stock-autocast": "stock-autocast"}


class Case(NamedTuple):
    depth: int
    width: int
    rows: int  # Of a micro-batch.
    iterations: int
    accumulation: int
    replicas: int

    def __str__(self) -> str:
        return "MLP {} x {}, {} rows, {} x {} x {}".format(*self)


CASES = [
    Case(3, 1024, 256, 1, 1, 1),
    Case(3, 512, 128, 4, 2, 2),
    Case(2, 256, 64, 8, 1, 4),
    Case(2, 32, 16, 8, 1, 4),
    Case(2, 32, 16, 1, 1, 1),
]
TINY = Case(1, 16, 4, 2, 1, 2)


class Classifier(nn.Sequential):
    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return nn.functional.cross_entropy(super().forward(x), target)


def add_options(parser: harness.Parser) -> None:
    harness.add_sides(parser, ["executor", *LOOPS], ours=["executor"], peers=list(LOOPS))


def steps(case: Case, name: str) -> harness.Side:
    tool, per_step = TOOLS[LOOPS.get(name, "bf16")], case.accumulation * case.replicas
    blocks = [(nn.Linear(case.width, case.width), nn.ReLU()) for _ in range(case.depth)]
    hidden = (layer for block in blocks for layer in block)
    model, _ = tool.load(Classifier(*hidden, nn.Linear(case.width, 10)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    x = torch.randn(case.iterations, per_step, case.rows, case.width)
    target = torch.randint(10, x.shape[:-1])
    if name not in LOOPS:
        counts = {key: getattr(case, key) for key in ("iterations", "accumulation", "replicas")}
        executor = mixprec.Executor(model, optimizer, **counts)
        return harness.Side(partial(executor, x.flatten(0, 2), target.flatten()))
    forward = tool.forward(model)

    def loop() -> None:
        for batch in zip(x, target, strict=True):
            optimizer.zero_grad()
            for micro_batch in zip(*batch, strict=True):
                (forward(*micro_batch) / per_step).backward()
            optimizer.step()

    return tool.side(loop, training=True)


def measure(options: harness.Options) -> Iterator[Row]:
    for case in [TINY] if options.tiny else CASES:
        yield from harness.compare(options, partial(steps, case), str(case))
