"""Time unmodified models under accelerate() against stock fp32: ``python -m bench.models``.

The language model and the encoder are downloaded from the Hugging Face Hub.
"""

from bench import machine, options

WORKLOADS = ["mlp", "prompt", "decoding", "trainer", "cnn", "lstm"]


def main() -> None:
    parser = options.new_parser("models", __doc__, precisions=["bf16", "fp16"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.set_defaults(precision=["bf16"], budget=5.0)
    arguments = parser.parse_args()
    machine.hold_to_isa(arguments.isa)
    from bench import model_tables  # Imports torch, which reads the limits only once.

    model_tables.print_all(arguments)


if __name__ == "__main__":
    main()
