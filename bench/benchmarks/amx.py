"""An estimate of how busy AMX's tiles would be, from the time that all the other work takes.

It builds the real AMX backend with its tile instructions stubbed out, with ``cmake``, and runs a
Linear's forward pass on bf16 tensors. That needs a CPU with AVX512-VNNI and AVX512-BF16.
"""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from bench import harness, layers
from bench.results import ROOT, Row
from mixprec import _C

BUILD = ROOT / "build/stubbed_amx"
FEATURES = {"avx512_vnni", "avx512_bf16"}


def add_options(parser: harness.Parser) -> None:
    parser.set_defaults(threads=[1])
    parser.add_argument("--repeats", type=harness.positive, default=101)
    layers.add_shapes(parser, [(512, 768, 3072)])


def rows_of(output: str, shape: str) -> Iterator[Row]:
    for name, *cycles in re.findall(r"^(\w+) (\d+) (\d+) (\d+)$", output, re.MULTILINE):
        tiles, inside, outside = map(float, cycles)
        values = {
            "Kernel's other work, % of the tiles' time": round(100 * inside / tiles),
            "Rounding and packing, the same": round(100 * outside / tiles),
            "Busy if nothing overlaps, %": round(100 * tiles / (tiles + inside + outside)),
            "Busy if the kernel's work does, %": round(
                100 * tiles / (max(tiles, inside) + outside)
            ),
        }
        yield Row("AMX, estimated", shape, name, values=values)


def build() -> Path:
    subprocess.run(["cmake", "-S", ROOT, "-B", BUILD, "-DMIXPREC_STUBBED_AMX=ON"], check=True)
    subprocess.run(["cmake", "--build", BUILD, "--parallel", "2"], check=True)
    return BUILD / "bench/stubbed_amx/stubbed_amx"


def measure(options: harness.Options) -> Iterator[Row]:
    if options.threads != [1]:
        raise SystemExit("error: the estimate is for one core, so leave out --threads")
    if missing := FEATURES - _C.cpu()[1]:
        raise SystemExit(f"error: this CPU lacks {' and '.join(sorted(missing))}")
    program = build()
    for sizes in layers.shapes(options):
        command = [program, *map(str, (*sizes, options.repeats))]
        output = subprocess.check_output(command, text=True)
        yield from rows_of(output, " x ".join(map(str, sizes)))
