"""Time the executor against a hand-written loop, and two ranks against one."""

import argparse
import copy
import os
import tempfile
import time
from pathlib import Path

from bench import machine, options

# An MLP's width and depth, the rows of a micro-batch, then iterations, accumulation and replicas.
OVERHEAD_CASES = [
    (1024, 3, 256, 1, 1, 1),
    (512, 3, 128, 4, 2, 2),
    (256, 2, 64, 8, 1, 4),
    (32, 2, 16, 8, 1, 4),
    (32, 2, 16, 1, 1, 1),
]
SCALING_CASE = (512, 4, 512, 2, 8, 2)


def describe(case: tuple[int, ...]) -> str:
    width, depth, rows, *counts = case
    return f"{depth} x {width}, {rows} rows, {' x '.join(map(str, counts))}"


def make_calls(case: tuple[int, ...], precision: str):
    """One call of an executor, and the same work as a loop, each on its own model."""
    import torch  # It reads the instruction-set limits only once.

    import mixprec

    width, depth, rows, iterations, accumulation, replicas = case
    per_step = accumulation * replicas

    class Network(torch.nn.Sequential):
        def forward(self, x, target):
            return torch.nn.functional.cross_entropy(super().forward(x), target)

    blocks = [(torch.nn.Linear(width, width), torch.nn.ReLU()) for _ in range(depth)]
    model = Network(*(layer for block in blocks for layer in block), torch.nn.Linear(width, 10))
    if precision != "fp32":
        mixprec.convert(model, precision)
    twin = copy.deepcopy(model)
    ours, optimizer = (torch.optim.SGD(m.parameters(), lr=1e-3) for m in (model, twin))
    executor = mixprec.Executor(
        model, ours, iterations=iterations, accumulation=accumulation, replicas=replicas
    )
    x = torch.randn(iterations * per_step * rows, width)
    target = torch.randint(10, (len(x),))

    def loop() -> None:
        for step in range(iterations):
            optimizer.zero_grad()
            for index in range(step * per_step, (step + 1) * per_step):
                part = slice(index * rows, (index + 1) * rows)
                (twin(x[part], target[part]) / per_step).backward()
            optimizer.step()

    return lambda: executor(x, target), loop


def print_overhead(arguments: argparse.Namespace) -> None:
    from bench.setup import each_thread_count
    from mixprec._tools.commands.markdown import print_header, print_row
    from mixprec._tools.commands.timing import compare

    def measure(case: tuple[int, ...], precision: str) -> str:
        timing = compare(*make_calls(case, precision), arguments.budget)
        high, low, middle = (1 / ratio - 1 for ratio in (*timing.spread, timing.speedup))
        return f"{timing.peer_seconds * 1e3:.2f} ms, {middle:+.1%} ({low:+.1%} to {high:+.1%})"

    for threads in each_thread_count(arguments):
        title = f"A hand-written loop's time, and what the executor adds, {threads} thread(s)"
        print_header(title, "MLP, I x A x R", *arguments.precision)
        for case in OVERHEAD_CASES:
            print_row(describe(case), *[measure(case, name) for name in arguments.precision])


def print_scaling(rank: int, arguments: argparse.Namespace, store: str) -> None:
    """Each round times one rank, two ranks, and two processes that do half each and never talk."""
    import torch
    import torch.distributed as dist

    import mixprec
    from mixprec._tools.commands.markdown import format_speedup, print_header, print_row
    from mixprec._tools.commands.timing import Comparison

    torch.set_num_threads(1)
    mixprec.set_backend(arguments.backend)
    # Made before the group exists, these executors run alone.
    whole = {name: make_calls(SCALING_CASE, name)[0] for name in arguments.precision}
    half = {name: make_calls((*SCALING_CASE[:-1], 1), name)[0] for name in arguments.precision}
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)

    def timed(call) -> float:
        dist.barrier()
        start = time.perf_counter()
        call()
        dist.barrier()
        return time.perf_counter() - start

    if rank == 0:
        title = f"Ranks of one thread each, MLP {describe(SCALING_CASE)}"
        print_header(title, "Precision", "One rank", "Two ranks", "Two independent processes")
    for name in arguments.precision:
        calls = whole[name] if rank == 0 else tuple, make_calls(SCALING_CASE, name)[0], half[name]
        rounds = [[timed(call) for call in calls] for _ in range(1 + arguments.rounds)]
        one, two, apart = map(list, zip(*rounds[1:], strict=True))
        if rank == 0:
            speedups = [Comparison(two, one), Comparison(apart, one)]
            seconds = speedups[0].peer_seconds
            print_row(name, f"{seconds * 1e3:.0f} ms", *map(format_speedup, speedups))
    dist.destroy_process_group()


def main() -> None:
    parser = options.new_parser("executor", __doc__, ("fp32", "bf16", "fp16", "fp8"))
    parser.set_defaults(precision=["fp32", "bf16"])
    parser.add_argument("--only", choices=["overhead", "scaling"])
    parser.add_argument("--rounds", type=int, default=11, help="of scaling (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    machine.hold_to_isa(arguments.isa)
    if arguments.only != "scaling":
        print_overhead(arguments)
    if arguments.only != "overhead":
        import torch.multiprocessing

        os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        with tempfile.TemporaryDirectory() as folder:
            store = Path(folder, "store").as_uri()
            torch.multiprocessing.spawn(print_scaling, (arguments, store), nprocs=2)


if __name__ == "__main__":
    main()
