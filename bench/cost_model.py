"""Measure two ranks here, and model 2 to 64 hosts from that: ``python -m bench.cost_model``."""

import argparse
import contextlib
import math
import os
import socket
import statistics
import struct
import tempfile
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import mixprec
from mixprec._tools.commands.info import cpu_name
from mixprec._tools.commands.markdown import print_header, print_row
from mixprec._tools.commands.timing import seconds_per_call

HOSTS = (2, 4, 8, 16, 32, 64)
SEQUENCE = 128
BUCKET_BYTES = 25 << 20  # DDP's default.
_BYTES_RECEIVED = struct.Struct("=128xQ")  # In Linux's tcp_info.


class Exchange(NamedTuple):
    """What averaging the gradients costs each of two ranks on loopback."""

    seconds: float
    bytes: float


def modelled_seconds(
    compute: float, exchange: Exchange, buckets: int, hosts: int, gigabits: float, latency: float
) -> float:
    share = 2 * (hosts - 1) / hosts  # Of two ranks' traffic, in a ring.
    transfer = exchange.seconds + 8 * exchange.bytes / (gigabits * 1e9)
    return compute + share * transfer + 2 * (hosts - 1) * buckets * latency


def bytes_received() -> int:
    """By this process's own TCP connections."""
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as connection,
        ):
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
            total += _BYTES_RECEIVED.unpack(info)[0]
    return total


def new_model(arguments: argparse.Namespace) -> nn.Module:
    width = arguments.width
    blocks = [
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0.0, batch_first=True)
        for _ in range(arguments.layers)
    ]
    return mixprec.convert(nn.Sequential(*blocks), "bf16")


def measure_compute(arguments: argparse.Namespace) -> float:
    model = new_model(arguments)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    inputs = torch.randn(arguments.batch, SEQUENCE, arguments.width)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    step()
    return statistics.median(seconds_per_call(step) for _ in range(5))


def measure_exchange(arguments: argparse.Namespace, precision: str, rounds: int = 9) -> Exchange:
    """Passes with and without averaging, of one token so that the difference stands out."""
    model = nn.parallel.DistributedDataParallel(new_model(arguments))
    if precision != "fp32":
        mixprec.distributed.compress_gradients(model, precision)
    token = torch.randn(1, 1, arguments.width)

    def timed_pass() -> float:
        model.zero_grad()
        dist.barrier()
        return seconds_per_call(lambda: model(token).square().mean().backward())

    for _ in range(2):  # DDP rearranges its buckets after the first.
        timed_pass()
    extra, start = [], bytes_received()
    for _ in range(rounds):
        with model.no_sync():
            local = timed_pass()
        extra.append(timed_pass() - local)
    return Exchange(statistics.median(extra), (bytes_received() - start) / rounds)


def print_tables(
    arguments: argparse.Namespace, compute: float, exchanges: dict[str, Exchange]
) -> None:
    count = sum(p.numel() for p in new_model(arguments).parameters())
    print(f"CPU: {cpu_name()}. torch {torch.__version__}. {arguments.threads} thread(s) a rank.")
    print(f"{count / 1e6:.1f} M parameters. A step without averaging: {compute * 1e3:.0f} ms.")
    print_header("Measured: two ranks on loopback", "Gradients", "MB each way", "Averaging, ms")
    for name, exchange in exchanges.items():
        print_row(name, f"{exchange.bytes / 1e6:.1f}", f"{exchange.seconds * 1e3:.0f}")

    compute = arguments.step_seconds or compute
    buckets, latency = math.ceil(4 * count / BUCKET_BYTES), arguments.latency_us / 1e6
    title = "Modelled, not measured: throughput over one host's"
    print_header(title, "Link, gradients", *(f"{hosts} hosts" for hosts in HOSTS))
    for gigabits in arguments.gigabits:
        for name, exchange in exchanges.items():
            gains = [
                n * compute / modelled_seconds(compute, exchange, buckets, n, gigabits, latency)
                for n in HOSTS
            ]
            print_row(f"{gigabits:g} Gbit/s, {name}", *(f"{gain:.1f}x" for gain in gains))


def run_rank(rank: int, arguments: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(arguments.threads)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    compute = measure_compute(arguments)
    exchanges = {name: measure_exchange(arguments, name) for name in ("fp32", "bf16", "fp8")}
    if rank == 0:
        print_tables(arguments, compute, exchanges)
    dist.destroy_process_group()


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cost_model", description=__doc__)
    add = parser.add_argument
    add("--layers", type=int, default=2, help="transformer blocks")
    add("--width", type=int, default=512, choices=range(64, 8193, 64), metavar="MULTIPLE_OF_64")
    add("--batch", type=int, default=8, help=f"sequences of {SEQUENCE} tokens for each rank")
    add("--threads", type=int, default=1, help="for each of the two ranks")
    add("--gigabits", type=positive, nargs="+", default=[1, 10, 100], help="link speeds to assume")
    add("--latency-us", type=positive, default=50, help="to assume for each message")
    add("--step-seconds", type=positive, help="to assume in place of the measured step")
    arguments = parser.parse_args()
    if min(arguments.layers, arguments.batch, arguments.threads) < 1:
        parser.error("--layers, --batch and --threads must be positive")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (arguments, folder), nprocs=2)


if __name__ == "__main__":
    main()
