"""Threads come from torch's OpenMP runtime, whatever its name, and from no second one."""

import pytest

from support.plugins import compile_library
from support.process import ROOT, python_output

RUNTIME = """
#include <stdio.h>
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) {
  puts(NAME);
  fflush(stdout);
}
"""
# A torch without OpenMP, which gives each index to a thread of its own.
OWN_POOL = """
#include <stdio.h>
int torch_parallel_for(long begin, long end, long grain, void (*body)(long, long, void*), void* x) {
  for (long at = begin; at < end; at += grain) body(at, at + grain, x);
  return fflush(stdout);
}
"""
CALLER = """
#include <cstdio>
#include "base/pool.h"
extern "C" void run() { mp::run_on_pool([](void*) { std::fputs("ran ", stdout); }, nullptr, 2); }
"""
# Loads libraries as Python loads extensions: their symbols do not become global.
PROGRAM = """
import ctypes, sys
[ctypes.CDLL(path) for path in sys.argv[1:]][-1].run()
print("system" if "libgomp.so" in open("/proc/self/maps").read() else "alone")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a torch that is packaged as 2.9.1 is for aarch64."""
    folder = tmp_path_factory.mktemp("openmp")
    (folder / "runtime.c").write_text(RUNTIME)
    (folder / "torch.c").write_text("void GOMP_parallel(); void work() { GOMP_parallel(); }")
    (folder / "caller.cpp").write_text(CALLER)
    renamed = compile_library(folder / "libgomp-a49a47f9.so.1.0.0", "runtime.c", '-DNAME="bundled"')
    compile_library(folder / "libiomp5.so", "runtime.c", '-DNAME="preloaded"')
    compile_library(folder / "libtorch_cpu.so", "torch.c", renamed, "-Wl,-soname,libtorch_cpu.so")
    (folder / "own_pool.c").write_text(OWN_POOL)
    compile_library(folder / "own_pool.so", "own_pool.c", "-Wl,-soname,libtorch_cpu.so")
    base = ROOT / "csrc/base"
    (folder / "base.cpp").write_text(
        "".join(f'#include "{x}"\n' for x in (base / "pool.cpp", *base.glob("os/*.cpp")))
    )
    sources = "caller.cpp", "base.cpp"
    compile_library(folder / "caller.so", *sources, "-I", ROOT / "csrc", "-ldl", cxx=True)
    return folder


def run(*libraries, **environment):
    return python_output("-c", PROGRAM, *libraries, **environment).split()


def test_a_renamed_runtime_is_found_through_torch(folder):
    assert run(folder / "libtorch_cpu.so", folder / "caller.so") == ["bundled", "alone"]


def test_a_preloaded_runtime_comes_first_as_it_does_for_torch(folder):
    libraries = folder / "libtorch_cpu.so", folder / "caller.so"
    assert run(*libraries, LD_PRELOAD=str(folder / "libiomp5.so")) == ["preloaded", "alone"]


def test_a_torch_without_openmp_lends_its_own_pool(folder):
    assert run(folder / "own_pool.so", folder / "caller.so") == ["ran", "ran", "alone"]


def test_the_systems_runtime_serves_where_torch_brings_none(folder):
    assert sorted(run(folder / "caller.so")) == ["ran", "ran", "system"]
