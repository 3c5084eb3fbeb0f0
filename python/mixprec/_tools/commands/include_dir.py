"""``python -m mixprec include-dir``: where a plug-in's compiler finds the header."""

import argparse
from pathlib import Path
from typing import Any

HEADER = "mixprec/kernels.h"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("include-dir", help=f"print the folder that holds {HEADER}")
    parser.set_defaults(run=run)


def run(_: argparse.Namespace) -> int:
    package = Path(__file__).resolve().parents[2]
    installed, in_checkout = package / "include", package.parent.parent / "csrc" / "include"
    for folder in (installed, in_checkout):
        if (folder / HEADER).is_file():
            print(folder)
            return 0
    raise SystemExit(f"error: {installed / HEADER} is missing: reinstall mixprec")
