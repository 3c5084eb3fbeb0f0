import fcntl
import shutil
from pathlib import Path

import pytest

from support.plugins import compile_library
from support.process import ROOT


def compile_variants(library):
    compile_library(
        library,
        *("-std=c++17", "-O1", "-fvisibility=hidden", "-ffp-contract=off"),
        "-DMP_EMULATED",  # no unrolling, which halves the build
        *("-I", ROOT / "csrc", "-I", ROOT / "csrc/include"),
        *Path(__file__).parent.glob("variants*.cpp"),
        ROOT / "csrc/kernels/portable/portable.cpp",
        "-ldl",
        cxx=True,
    )


@pytest.fixture(scope="session")
def variants(tmp_path_factory, worker_id):
    """variants("convert.forgets_amax", ...) is a new folder of the plug-ins with these names."""
    own = tmp_path_factory.getbasetemp()
    library = (own if worker_id == "master" else own.parent) / "variants.so"  # One for all workers.
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            compile_variants(library)

    def make_folder(*names):
        folder = tmp_path_factory.mktemp("plugins")
        for name in names:
            shutil.copy(library, folder / f"{name}.so")
        return folder

    return make_folder
