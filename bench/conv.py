"""Time converted convolutions against stock fp32: ``python -m bench.conv``."""

from bench import machine, options
from bench.conv_layers import NETWORKS


def main() -> None:
    parser = options.new_parser("conv", __doc__)
    parser.add_argument(
        "--networks",
        nargs="+",
        choices=[*NETWORKS, "classifier"],
        default=[*NETWORKS, "classifier"],
        help="classifier is one whole training step of a small CNN",
    )
    arguments = parser.parse_args()
    machine.hold_to_isa(arguments.isa)
    from bench import conv_tables  # Imports torch, which reads the limits only once.

    conv_tables.print_all(arguments)


if __name__ == "__main__":
    main()
