"""Time few rows through weights that come from memory: ``python -m bench.few_rows``."""

from bench import machine, options

WEIGHTS = ("bf16", "fp8", "fp8-block", "int8")


def main() -> None:
    parser = options.new_parser("few_rows", __doc__, WEIGHTS)
    parser.set_defaults(precision=["bf16", "fp8", "int8"])
    options.add_shapes(parser, "few-row")
    arguments = parser.parse_args()
    machine.hold_to_isa(arguments.isa)
    from bench import few_rows_tables  # Imports torch, which reads the limits only once.

    few_rows_tables.print_all(arguments)


if __name__ == "__main__":
    main()
