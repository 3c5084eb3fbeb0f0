"""Time converted models against stock fp32: ``python -m bench.steps``.

A training step includes the optimizer. The transformers are downloaded from the Hugging Face Hub.
"""

from bench import machine, options

WORKLOADS = ["distilbert", "distilbert-inference", "resnet18", "gpt2"]


def main() -> None:
    parser = options.new_parser("steps", __doc__, precisions=["bf16", "fp8", "fp8-delayed"])
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--memory", action="store_true", help="also report each side's peak, from a new process")
    parser.set_defaults(precision=None, budget=10.0)
    arguments = parser.parse_args()
    machine.hold_to_isa(arguments.isa)
    from bench import step_tables  # Imports torch, which reads the limits only once.

    step_tables.print_all(arguments)


if __name__ == "__main__":
    main()
