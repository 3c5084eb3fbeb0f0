"""What can be seen only in a process of its own."""

import json
from pathlib import Path

from support.process import python_output

OPENMP_RUNTIMES = r"""
import re, mixprec, torch
torch.set_num_threads(3)
rows = torch.ones(256, 256)
threads = lambda: re.search(r"Threads:\s*(\d+)", open("/proc/self/status").read())[1]
torch.ones(1 << 20).sum()
before = threads()
assert torch.ops.mp.bf16_linear(rows, rows).eq(256).all()
assert threads() == before, "a second pool of threads has started"
print(*set(re.findall(r"/\S*/lib[gi]?omp[^/\s]*", open("/proc/self/maps").read())))
"""


def test_one_openmp_runtime_and_one_pool():
    runtimes = python_output("-c", OPENMP_RUNTIMES).split()
    assert len(runtimes) == 1, runtimes


def test_running_out_of_memory_raises_and_the_next_call_works():
    # Without these, malloc would serve the calls from address space that it already holds.
    malloc = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "32768"}
    outcomes = json.loads(python_output(Path(__file__).with_name("starved.py"), **malloc))
    assert len(outcomes) == 6
    for name, errors in outcomes.items():
        # The extension's own failure. Products take their scratch memory in the parallel region.
        assert set(errors) - {"torch"} == {"MemoryError('std::bad_alloc')"}, (name, errors)


def test_products_of_any_size_keep_the_same_threads():
    program = """
import os, torch, mixprec
torch.set_num_threads(8)
large, small, seen = torch.ones(256, 256), torch.ones(128, 128), set()
for _ in range(5):
    for input, weight in (large, large), (small[:48], small), (large[:1], large):
        torch.ops.mp.bf16_linear(input, weight)
        seen.add(frozenset(os.listdir("/proc/self/task")))
print(len(seen))
"""
    assert python_output("-c", program).strip() == "1"
