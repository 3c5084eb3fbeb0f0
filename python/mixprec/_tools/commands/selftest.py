"""``python -m mixprec selftest``: checks each backend in a process of its own."""

import argparse
import os
import subprocess
import sys
from typing import Any

from mixprec._core.backends import backends, plugins
from mixprec._core.system import crash_of
from mixprec._tools.commands import backend_checks
from mixprec._tools.commands.info import print_machine


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("selftest", help="check every backend that can run here")
    parser.add_argument("backends", nargs="*", metavar="BACKEND", help="default: all of them")
    parser.add_argument(
        "--timeout", type=int, default=300, help="seconds for each backend (default: 300)"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    for name in arguments.backends:
        if name not in backends():
            choices = ", ".join(backends())
            raise SystemExit(f"error: backend {name!r} is not usable here; choose from {choices}")
    if not 0 < arguments.timeout <= 86400:
        raise SystemExit(f"error: --timeout must be from 1 to 86400, got {arguments.timeout}")
    print_machine()
    names = arguments.backends or backends()
    passed = 0
    for name in names:
        failures = _check(name, arguments.timeout)
        passed += not failures
        print(f"{name}: {'FAILED' if failures else 'ok'}", *failures, sep="\n  ", flush=True)
    unloaded = [] if arguments.backends else plugins.problems
    for problem in unloaded:
        print(f"FAILED: {problem}")
    print(f"{passed} of {len(names)} backends passed.")
    return 0 if passed == len(names) and not unloaded else 1


def _check(name: str, timeout: int) -> list[str]:
    command = [sys.executable, "-m", backend_checks.__name__, name]
    environment = os.environ | {"MIXPREC_BACKEND": ""}
    try:
        result = subprocess.run(command, env=environment, capture_output=True, timeout=timeout)
        output, ending = result.stdout, _ending(result.returncode, result.stderr)
    except subprocess.TimeoutExpired as expired:
        output, ending = expired.stdout or b"", f"did not finish in {timeout} s"
    lines = output.decode(errors="replace").splitlines()
    steps, failures = (
        [line.partition(mark)[2] for line in lines if mark in line]
        for mark in (backend_checks.STEP, backend_checks.FAILURE)
    )
    last_step = steps[-1] if steps else "start-up"
    if ending is not None or last_step != backend_checks.DONE:
        failures.append(f"{last_step}: {ending or 'ended the process'}")
    return failures


def _ending(status: int, errors: bytes) -> str | None:
    if crash := crash_of(status):
        return f"crashed ({crash})"
    if status > 0:
        last_lines = errors.decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"exited with status {status}", *last_lines])
    return None
