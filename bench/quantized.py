"""Time whole models on 8-bit weights against stock fp32: ``python -m bench.quantized``.

The models are downloaded from the Hugging Face Hub. ResNet-50 is calibrated and compared on crops
of photographs, by default those of Debian's package mate-backgrounds.
"""

from pathlib import Path

from bench import machine, options

WORKLOADS = ["generate", "resnet", "agreement"]


def main() -> None:
    parser = options.new_parser("quantized", __doc__, precisions=["int8", "fp8"])
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--images", type=Path, nargs="+", default=[Path("/usr/share/backgrounds/mate/nature")])
    add("--crops", type=int, default=8, help="from each photograph (default: %(default)s)")
    parser.set_defaults(precision=["int8", "fp8"], budget=5.0)
    arguments = parser.parse_args()
    machine.hold_to_isa(arguments.isa)
    from bench import quantized_tables  # Imports torch, which reads the limits only once.

    quantized_tables.print_all(arguments)


if __name__ == "__main__":
    main()
