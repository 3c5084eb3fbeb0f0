"""The executor on two ranks, against one rank, and against stock on the cores of both.

--threads is for each rank.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from bench import harness, processes
from bench.benchmarks import executor
from bench.harness import Side
from bench.results import Row

CASE = executor.Case(4, 512, 512, 2, 8, 2)
PEERS = ["one-rank", "stock-fp32", "stock-autocast"]
_joined: Side | None = None  # This process's part of the two ranks' work.


def add_options(parser: harness.Parser) -> None:
    harness.add_sides(parser, PEERS, peers=PEERS)
    parser.set_defaults(ours=["two-ranks"], threads=[1], budget=10.0)


def _join(case: executor.Case, store: str, rank: int) -> None:
    global _joined
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    _joined = executor.steps(case, "executor")


def _call() -> None:
    _joined.call()


@contextlib.contextmanager
def _twice_the_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(2 * threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def measure(options: harness.Options) -> Iterator[Row]:
    """Two other processes are the ranks, so that this one can run the peers in between."""
    case = executor.TINY if options.tiny else CASE
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(processes.new_process()) for _ in range(2)]
        store = Path(folder, "store").as_uri()

        def build(name: str) -> Side:
            if name == "one-rank":
                return executor.steps(case, "executor")
            if name != "two-ranks":
                return Side(executor.steps(case, name).call, _twice_the_threads)
            for joining in [rank.submit(_join, case, store, i) for i, rank in enumerate(ranks)]:
                joining.result()
            return Side(lambda: [call.result() for call in [rank.submit(_call) for rank in ranks]])

        yield from harness.compare(options, build, str(case))
