"""What compiling costs and keeps: the first call, captures, memory, and the encoders' accuracy."""

import copy
import random
import resource
import time
from collections.abc import Iterator

import torch
from torch._dynamo.utils import counters

from bench import harness, models
from bench.results import Row
from bench.tools import ENCODER_PEERS, TOOLS

SHAPES = 100


def add_options(parser: harness.Parser) -> None:
    harness.add_sides(parser, TOOLS | ENCODER_PEERS, ours=["int8-compiled"])
    parser.set_defaults(threads=[torch.get_num_threads()])


def _resident_megabytes() -> int:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() >> 20


def _first_calls(name: str, tiny: bool) -> dict[str, float | str]:
    """A prompt and a decoding step each have a graph."""
    network, (prompt,) = TOOLS[name].load(
        models.SMOLLM2.load(tiny), models.SMOLLM2.tokens(1, 16, tiny)
    )
    values = {}
    for title, count in ("First call, s", 1), ("Then the first decoding step, s", 2):
        start = time.perf_counter()
        network.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        values[title] = round(time.perf_counter() - start, 1)
    return values


def _many_shapes(name: str, tiny: bool) -> dict[str, float | str]:
    source, chance = models.ENCODERS["MiniLM-L6"], random.Random(0)
    tokens, mask = source.padded(16, 256, tiny)
    network, _ = TOOLS[name].load(source.load(tiny))
    sizes = [(rows, length) for rows in range(1, 17) for length in range(1, tokens.shape[1] + 1)]
    before, resident = counters["stats"]["unique_graphs"], []
    for _ in range(4):
        for rows, length in [(1, 1), (1, 5), (5, 1), *chance.sample(sizes, SHAPES - 3)]:
            network(
                tokens[:rows, :length].contiguous().clone(),
                mask[:rows, :length].contiguous().clone(),
            )
        resident.append(_resident_megabytes())
    return {
        "Captures": counters["stats"]["unique_graphs"] - before,
        f"Resident MB after each {SHAPES}": ", ".join(map(str, resident)),
    }


def _cosine(source: models.Model, name: str, tiny: bool) -> dict[str, float | str]:
    tokens, mask = source.padded(16, 128, tiny)
    stock = source.load(tiny)
    network, _ = (TOOLS | ENCODER_PEERS)[name].load(copy.deepcopy(stock), tokens, mask)
    states = [each(tokens, mask)[0][mask.bool()].double() for each in (network, stock)]
    return {"Mean cosine with fp32": round(float(torch.cosine_similarity(*states).mean()), 4)}


def measure(options: harness.Options) -> Iterator[Row]:
    tiny = options.tiny
    works = {
        "SmolLM2-135M": lambda name: _first_calls(name, tiny),
        f"MiniLM-L6, {4 * SHAPES} shapes": lambda name: _many_shapes(name, tiny),
    }
    for work, source in models.ENCODERS.items():
        works[f"{work}, hidden states"] = lambda name, source=source: _cosine(source, name, tiny)
    for work, find in works.items():
        for name in options.ours if harness.wanted(options, work) else ():
            with torch.no_grad():
                values = find(name)
            yield Row(work, ours=name, values=values)
