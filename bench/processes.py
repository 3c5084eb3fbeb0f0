"""New processes, and the resident memory that a call takes in one, on Linux with glibc."""

import ctypes
import gc
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch


def new_process() -> ProcessPoolExecutor:
    """With torch's thread count. All such processes are forked from one that has the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.tools", "transformers.modeling_utils"])
    return ProcessPoolExecutor(1, context, torch.set_num_threads, (torch.get_num_threads(),))


def _status_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def resident_bytes() -> int:
    """Without what is free, in which a model could hide."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return _status_bytes("VmRSS")


def growth(call: Callable[[], Any]) -> tuple[Any, int, int]:
    """The call's result, and how many bytes it added to the resident set and to its peak."""
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    result = call()
    return result, _status_bytes("VmRSS") - before, _status_bytes("VmHWM") - before
