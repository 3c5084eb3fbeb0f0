"""``python -m mixprec info``: the CPU, and the backend chosen for it."""

import argparse
import platform
from pathlib import Path
from typing import Any

import torch

from mixprec import _C
from mixprec._backends import backends, current_backend


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("info", help="show the CPU's features and the backend in use")
    parser.set_defaults(run=run)


def cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    fields = dict(map(str.strip, line.split(":", 1)) for line in lines if ":" in line)
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields:  # virtual machines often hide the rest of the name
        name += f" (family {fields['cpu family']}, model {fields.get('model')})"
    return name


def run(_: argparse.Namespace) -> int:
    vendor, features, l2_bytes = _C.cpu()
    name, reason = current_backend()
    print(f"CPU:      {cpu_name()}, {l2_bytes >> 10} KiB of L2 cache")
    print(f"Features: {' '.join(sorted(features)) or 'none that mixprec uses'}")
    print(f"torch:    {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"Backend:  {name} ({reason})")
    print(f"Usable:   {' '.join(backends())}")
    for other, usable, why in _C.rank_backends(vendor, features):
        if not usable:
            print(f"Unusable: {other} ({why})")
    return 0
