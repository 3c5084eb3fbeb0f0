"""Running Python in a new process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run_python(*arguments, **environment):
    """Run from the project's root, with no MIXPREC_ settings but the given ones."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MIXPREC_")}
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )


def python_output(*arguments, **environment):
    result = run_python(*arguments, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout
