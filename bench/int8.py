"""Time int8 Linear layers against other 8-bit tools: ``python -m bench.int8``.

The peers onnxruntime and torchao need those packages, and onnx. onnxruntime cannot be held to an
instruction set, so it always runs with all that the CPU has.
"""

from bench import machine, options

PEERS = ["quantize_dynamic", "fp32", "onnxruntime", "torchao"]


def main() -> None:
    parser = options.new_parser("int8", __doc__, precisions=["dynamic", "per_row"])
    options.add_shapes(parser, "many-row", "few-row")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS[:1])
    parser.set_defaults(precision=["dynamic", "per_row"], budget=0.4)
    arguments = parser.parse_args()
    machine.hold_to_isa(arguments.isa)
    from bench import int8_tables  # Imports torch, which reads the limits only once.

    int8_tables.print_all(arguments)


if __name__ == "__main__":
    main()
