"""Configuring the build with a compiler or an assembler that lacks some instructions."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.process import ROOT

CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
BACKENDS = {"portable", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx"}

# Like GNU as 2.35, it knows neither AVX-VNNI nor AMX.
OLD_ASSEMBLER = """#!/bin/sh
for source; do :; done
if found=$(grep -Eo -m 1 '[{]vex[}] vpdp[a-z]+|ldtilecfg' "$source"); then
  echo "$source:1: Error: unsupported instruction \\"$found\\"; sorry" >&2
  exit 1
fi
exec as "$@"
"""
OLD_COMPILER = """#!/bin/sh
case "$*" in *-mavx512bf16*) echo "g++: error: unrecognized option" >&2; exit 1;; esac
exec g++ "$@"
"""


@pytest.mark.parametrize(
    ("tool", "script", "flags", "expected", "cause"),
    [
        ("as", OLD_ASSEMBLER, "", {"avx_vnni", "amx"}, "unsupported instruction"),
        ("as", OLD_ASSEMBLER, "-flto", {"avx_vnni", "amx"}, "unsupported instruction"),
        ("compiler", OLD_COMPILER, "", {"avx512_bf16", "amx"}, "unrecognized option"),
    ],
    ids=["assembler", "assembler behind -flto", "compiler"],
)
def test_what_cannot_be_built_is_left_out(tmp_path, tool, script, flags, expected, cause):
    (tmp_path / tool).write_text(script)
    (tmp_path / tool).chmod(0o755)
    build = tmp_path / "build"
    compiler = tmp_path / tool if tool == "compiler" else "g++"
    result = subprocess.run(
        [CMAKE, "-S", ROOT, "-B", build, "-DMIXPREC_ISA_TESTS=ON"],
        env=os.environ | {"CXX": str(compiler), "CXXFLAGS": f"-B{tmp_path} {flags}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert set(re.findall(r"leaves out the backend (\w+)", result.stderr)) == expected

    listed = (build / "generated/backend_list.inc").read_text()
    assert set(re.findall(rf'MP_LEFT_OUT\((\w+), "[^"]*{cause}[^"]*"\)', listed)) == expected
    assert set(re.findall(r"MP_BUILT\((\w+)\)", listed)) == BACKENDS - expected
    commands = json.loads((build / "compile_commands.json").read_text())
    kernels = {Path(c["file"]).stem for c in commands if "mixprec_kernels.dir" in c["command"]}
    assert kernels == BACKENDS - expected
