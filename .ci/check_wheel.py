"""Check that the given wheel links neither torch nor OpenMP, and run it outside the checkout."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = """
import sys, torch, mixprec
assert mixprec.__file__.startswith(sys.argv[1]), f"imported {mixprec.__file__}, not the wheel"
layer, input = torch.nn.Linear(96, 64), torch.randn(80, 96)
expected = layer(input)
error = (mixprec.convert(layer, "fp8")(input) - expected).norm() / expected.norm()
assert 0.01 < error < 0.06, f"an error of {error} is not that of fp8"
"""


def python(*arguments: object, **options) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, **options)


def check_libraries(site: Path) -> None:
    extensions = list(site.rglob("*.so"))
    if not extensions:
        sys.exit("The wheel holds no compiled extension.")
    for extension in extensions:
        dynamic = subprocess.check_output(["readelf", "--dynamic", extension], text=True)
        libraries = re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic)
        print(f"{extension.name} links {', '.join(libraries)}", flush=True)
        if not libraries or any(re.search("torch|c10|omp", name) for name in libraries):
            sys.exit(f"{extension.name} must link the system's libraries, and no torch or OpenMP.")


def main(wheel: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name).resolve()
        site = directory / "site"
        python("-m", "pip", "install", "--no-deps", "--target", site, wheel)
        check_libraries(site)
        outside = {"cwd": directory, "env": os.environ | {"PYTHONPATH": str(site)}}
        python("-c", PROGRAM, site, **outside)
        python("-m", "mixprec", "info", **outside)
        python("-m", "mixprec", "include-dir", **outside)
        print(f"{wheel.name} runs outside the checkout.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
