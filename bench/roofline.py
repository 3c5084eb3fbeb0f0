"""Each kernel against this core's measured limits: ``python -m bench.roofline``.

The arithmetic limits come from loops that are compiled here, with ``cc``, for x86 vector units.
"""

from bench import machine, options


def main() -> None:
    parser = options.new_parser("roofline", __doc__, precisions=())
    parser.set_defaults(threads=[1], budget=0.5)
    arguments = parser.parse_args()
    machine.hold_to_isa(arguments.isa)
    from bench import roofline_tables  # Imports torch, which reads the limits only once.

    roofline_tables.print_all(arguments)


if __name__ == "__main__":
    main()
