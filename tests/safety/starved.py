"""Runs each kind of call with too little address space, and then with more until it succeeds."""

import functools
import json
import re
import resource
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

import mixprec
from mixprec import _C

STEP = 128 << 10
# From its allocator, also with no room for the whole message, and from its small objects.
TORCHS_FAILURE = re.compile(r"allocate memory|^\[enforce fail a$|^std::bad_alloc$")


def with_room(room, call):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + room, limits[1]))
    try:
        return call()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def both_passes(layer, input):
    output = layer(input)
    trained = [p for p in layer.parameters() if p.requires_grad and output.requires_grad]
    return [output, *(torch.autograd.grad(output, trained, output) if trained else ())]


def starve(layer, input):
    # libgomp ends the process if it cannot start a thread, so torch starts them beforehand.
    torch.set_num_threads(4)
    torch.ones(1 << 20).sum()
    # So does glibc, if there is no room when the calling thread first uses a library's variables.
    both_passes(nn.Linear(2, 2), torch.ones(2, 2))
    _C.take_traces(False)

    call = functools.partial(both_passes, layer, input)
    errors = Counter()
    for room in range(STEP, 1000 * STEP, STEP):
        try:
            results = with_room(room, call)
        except (MemoryError, RuntimeError) as error:
            is_torchs = isinstance(error, RuntimeError) and TORCHS_FAILURE.search(str(error))
            errors["torch" if is_torchs else repr(error)] += 1
        else:
            assert all(map(torch.equal, results, call()))
            return errors
    raise AssertionError(f"no call succeeded: {errors}")


def main():
    rows, images = torch.randn(128, 8192), torch.randn(2, 256, 12, 12)
    cases = {
        "bf16 linear": (mixprec.convert(nn.Linear(8192, 128)), rows),
        "fp8 linear": (mixprec.convert(nn.Linear(8192, 128), "fp8"), rows),
        "convolution": (mixprec.convert(nn.Conv2d(256, 64, 3)), images),
        "int8 linear": (mixprec.quantize(nn.Linear(8192, 128)), rows),
        "int8 convolution": (mixprec.quantize(nn.Conv2d(256, 64, 3)), images),
        "frozen fp8": (mixprec.quantize(nn.Linear(8192, 128), "fp8"), rows),
    }
    outcomes = {}
    for name, (layer, input) in cases.items():
        both_passes(layer, input)  # whatever is imported on first use
        # A new thread and its team hold no scratch memory yet.
        with ThreadPoolExecutor(1) as pool:
            outcomes[name] = pool.submit(starve, layer, input).result()
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
