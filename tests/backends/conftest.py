import shutil
from pathlib import Path

import pytest

from support.plugins import compile_library
from support.process import ROOT


@pytest.fixture(scope="session")
def variants(tmp_path_factory):
    """variants("convert.forgets_amax", ...) is a new folder of the plug-ins with these names."""
    library = compile_library(
        tmp_path_factory.mktemp("build") / "variants.so",
        *("-std=c++17", "-O1", "-fvisibility=hidden", "-ffp-contract=off"),
        "-DMP_EMULATED",  # no unrolling, which halves the build
        *("-I", ROOT / "csrc", "-I", ROOT / "csrc/include"),
        *Path(__file__).parent.glob("variants*.cpp"),
        ROOT / "csrc/kernels/portable/portable.cpp",
        "-ldl",
        cxx=True,
    )

    def make_folder(*names):
        folder = tmp_path_factory.mktemp("plugins")
        for name in names:
            shutil.copy(library, folder / f"{name}.so")
        return folder

    return make_folder
