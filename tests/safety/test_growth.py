"""Memory levels off over steps, shapes and sizes."""

import ctypes
import gc
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import mixprec
from mixprec import _C

LIBC = ctypes.CDLL(None)
needs_mallinfo = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def in_use():
    """Bytes from malloc, and Python's blocks. Resident memory would hide a leak in freed space."""
    gc.collect()
    LIBC.mallinfo2.restype = MallocInfo
    counts = LIBC.mallinfo2().counts
    mapped, in_heaps = counts[4], counts[7]
    return mapped + in_heaps, sys.getallocatedblocks()


def assert_flat(step, count):
    """After the first tenth, the steps must not keep even malloc's least 32 bytes each."""
    for index in range(count // 10):
        step(index)
    before, scratch = in_use(), _C.scratch_bytes()
    for index in range(count // 10, count):
        step(index)
    after, more_scratch = in_use(), _C.scratch_bytes() - scratch
    assert more_scratch <= 2 << 20
    assert after[0] - before[0] - more_scratch < 16 * count
    assert after[1] - before[1] < count // 4


@pytest.fixture(autouse=True)
def _one_thread(set_threads):
    set_threads(1)


@needs_mallinfo
def test_ten_thousand_training_steps():
    model = mixprec.convert(nn.Linear(8, 4, bias=False), "fp8", mixprec.DelayedScaling())
    model, optimizer = mixprec.master_weights(model, torch.optim.Adam(model.parameters()))
    input, gradient = torch.randn(3, 8), torch.randn(3, 4)

    def step(_):
        optimizer.zero_grad()
        model(input).backward(gradient)
        optimizer.step()

    assert_flat(step, 10_000)


@needs_mallinfo
def test_a_small_leak_is_seen():
    kept = []
    with pytest.raises(AssertionError):
        assert_flat(lambda _: kept.append(torch.empty(1)), 2000)


PREPARATIONS = {
    "bf16": mixprec.convert,
    "fp8": lambda model: mixprec.convert(model, "fp8"),
    "int8": mixprec.quantize,
    "frozen fp8": lambda model: mixprec.quantize(model, "fp8"),
}


class ChannelsLast(nn.Module):
    def forward(self, images):
        return images.movedim(1, -1)


def run(model, *shape):
    output = model(torch.ones(shape))
    if output.requires_grad:
        output.backward(torch.ones_like(output))


@needs_mallinfo
def test_two_thousand_shapes():
    models = [
        prepare(nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), ChannelsLast(), nn.Linear(4, 4)))
        for prepare in PREPARATIONS.values()
    ]

    def step(index):
        for model in models[index % 2 :: 2]:
            run(model, 1, 2, 1 + index // 50, 1 + index % 50)

    assert_flat(step, 2000)


def scratch_of(model, *shape):
    """What a new thread holds once it has settled."""

    def measure():
        torch.set_num_threads(1)
        before = _C.scratch_bytes()
        run(model, *shape)
        run(model, *shape)
        return _C.scratch_bytes() - before

    idle = _C.scratch_bytes()
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(measure).result()
    # The thread frees it on its way out, which may be after it was joined.
    deadline = time.monotonic() + 10
    while _C.scratch_bytes() > idle:
        assert time.monotonic() < deadline, "a thread's scratch memory outlived it"
        time.sleep(0.001)
    return held


@pytest.mark.parametrize("precision", PREPARATIONS)
@pytest.mark.parametrize("sizes", [(5120, 512, 512), (512, 5120, 512), (512, 512, 5120)], ids=str)
def test_scratch_memory_at_ten_times_the_size(precision, sizes):
    def scratch(rows, inputs, outputs):
        return scratch_of(PREPARATIONS[precision](nn.Linear(inputs, outputs)), rows, inputs)

    # The blocks that bound it depend on the CPU's caches.
    assert 0 < scratch(*sizes) <= min(10 * scratch(512, 512, 512), 16 << 20)
