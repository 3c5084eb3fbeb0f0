"""``python -m mixprec info``: the CPU, and the backend chosen for it."""

import argparse
from typing import Any

import torch

from mixprec import _C
from mixprec._core.backends import backends, current_backend, plugins
from mixprec._core.system import cpu_name


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("info", help="show the CPU's features and the backend in use")
    parser.set_defaults(run=run)


def print_machine() -> None:
    _, features, l2_bytes = _C.cpu()
    print(f"CPU:      {cpu_name()}, {l2_bytes >> 10} KiB of L2 cache")
    print(f"Features: {' '.join(sorted(features)) or 'none that mixprec uses'}")
    print(f"torch:    {torch.__version__}, {torch.get_num_threads()} threads", flush=True)


def run(_: argparse.Namespace) -> int:
    print_machine()
    name, reason = current_backend()
    print(f"Backend:  {name} ({reason})")
    for other in backends():
        if failures := _C.self_check_failures(other):
            print(f"Checked:  {other} failed its self-check: {failures[0]}")
        elif failures is not None:
            print(f"Checked:  {other} passed its self-check")
    print(f"Usable:   {' '.join(b for b in backends() if not _C.self_check_failures(b))}")
    for other, usable, why in _C.built_in_backends():
        if not usable:
            print(f"Unusable: {other} ({why})")
    for other, file in plugins.files.items():
        entries = ", ".join(_C.own_entries(other)) or "no entries"
        print(f"Plug-in:  {other} from {file!r}, with {entries}")
    for problem in plugins.problems:
        print(f"Problem:  {problem}")
    return 0
