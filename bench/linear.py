"""Time converted Linear layers against stock PyTorch: ``python -m bench.linear``."""

import argparse

from bench import machine, options

PEERS = ["fp32", "autocast", "all-bf16", "scaled-mm"]
PEERS_HELP = """fp32: the stock layer (default). autocast: the stock layer under bf16
torch.autocast, with fp32 tensors on both sides. all-bf16: bf16 tensors on both sides.
scaled-mm: torch._scaled_mm with its casts, beside fp8 only. all: every one of these"""


def parse_arguments() -> argparse.Namespace:
    parser = options.new_parser("linear", __doc__)
    add = parser.add_argument
    options.add_shapes(parser, "many-row")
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
