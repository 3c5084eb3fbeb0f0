"""Time converted Linear layers against stock PyTorch: ``python -m bench.linear``."""

import argparse
import re

from bench import machine, options

SHAPE_SETS = {
    "design": [
        (128, 479, 1024),
        (256, 768, 768),
        (512, 768, 3072),
        (512, 3072, 768),
        (1024, 1024, 1024),
        (2048, 2048, 2048),
    ],
    "few-row": [
        (m, k, n) for k, n in [(4096, 4096), (4096, 14336), (576, 1536)] for m in (1, 4, 16)
    ],
}
PEERS = ["fp32", "autocast", "all-bf16", "scaled-mm"]
PEERS_HELP = """fp32: the stock layer (default). autocast: the stock layer under bf16
torch.autocast, with fp32 tensors on both sides. all-bf16: bf16 tensors on both sides.
scaled-mm: torch._scaled_mm with its casts, beside fp8 only. all: every one of these"""


def parse_shapes(text: str) -> list[tuple[int, int, int]]:
    if text in SHAPE_SETS:
        return SHAPE_SETS[text]
    if not re.fullmatch(r"[1-9]\d*x[1-9]\d*x[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"expected design, few-row or MxKxN, got {text!r}")
    m, k, n = map(int, text.split("x"))
    return [(m, k, n)]


def parse_arguments() -> argparse.Namespace:
    parser = options.new_parser("linear", __doc__)
    add = parser.add_argument
    add(
        "--shapes",
        type=parse_shapes,
        nargs="+",
        default=[SHAPE_SETS["design"]],
        help="design (default), few-row, or MxKxN for M rows through Linear(K, N)",
    )
    add("--pass", dest="passes", nargs="+", choices=["forward", "training"], default=["training"])
    add("--peers", nargs="+", choices=[*PEERS, "all"], default=["fp32"], help=PEERS_HELP)
    add(
        "--peer-limit",
        type=float,
        default=0.5,
        help="a low-precision peer slower than this many seconds a call is compared on fewer rows",
    )
    add(
        "--tables",
        nargs="+",
        choices=["speed", "overhead", "memory"],
        default=["speed", "overhead", "memory"],
    )
    arguments = parser.parse_args()
    arguments.shapes = [shape for shapes in arguments.shapes for shape in shapes]
    if "all" in arguments.peers:
        arguments.peers = PEERS
    return arguments


def main() -> None:
    arguments = parse_arguments()
    machine.hold_to_isa(arguments.isa)
    from bench import linear_tables  # Imports torch, which reads the limits only once.

    linear_tables.print_all(arguments)


if __name__ == "__main__":
    main()
