"""``python -m bench NAME [options]``. It imports torch only once the instruction set is fixed."""

import argparse
import ast
import importlib
from pathlib import Path

from bench import machine

FOLDER = Path(__file__).parent


def summaries() -> dict[str, str]:
    """The first line of each benchmark's docstring, read without importing it."""
    files = [*sorted(FOLDER.glob("benchmarks/[!_]*.py")), FOLDER / "docs.py"]
    return {f.stem: ast.get_docstring(ast.parse(f.read_bytes())).splitlines()[0] for f in files}


def main(arguments: list[str] | None = None) -> None:
    names = summaries()
    parser = argparse.ArgumentParser(prog="python -m bench", add_help=False, allow_abbrev=False)
    parser.add_argument("name", nargs="?", choices=names, metavar="NAME")
    parser.add_argument("--isa", choices=machine.ISA_ENVIRONMENTS, default="native")
    known, rest = parser.parse_known_args(arguments)
    if known.name is None:
        print("usage: python -m bench NAME [options]. NAME --help lists its options.\n")
        print("\n".join(f"  {name:<12}{summary}" for name, summary in names.items()))
    elif known.name == "docs":
        importlib.import_module("bench.docs").main(rest)
    else:
        machine.hold_to_isa(known.isa)
        held = [] if known.isa == "native" else ["--isa", known.isa]
        importlib.import_module("bench.harness").main(known.name, held + rest)


if __name__ == "__main__":
    main()
