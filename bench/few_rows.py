"""Time few rows through weights that come from memory: ``python -m bench.few_rows``."""

from bench import machine, options
from bench.linear import SHAPE_SETS, parse_shapes

WEIGHTS = ("bf16", "fp8", "fp8-block", "int8")


def main() -> None:
    parser = options.new_parser("few_rows", __doc__, WEIGHTS)
    parser.set_defaults(precision=["bf16", "fp8", "int8"])
    parser.add_argument(
        "--shapes",
        type=parse_shapes,
        nargs="+",
        default=[SHAPE_SETS["few-row"]],
        help="few-row (default), or MxKxN for M rows through Linear(K, N)",
    )
    arguments = parser.parse_args()
    arguments.shapes = [shape for shapes in arguments.shapes for shape in shapes]
    machine.hold_to_isa(arguments.isa)
    from bench import few_rows_tables  # Imports torch, which reads the limits only once.

    few_rows_tables.print_all(arguments)


if __name__ == "__main__":
    main()
