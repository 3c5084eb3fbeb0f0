"""What compiling costs and keeps: the first calls, captures, memory, and the encoders' accuracy.

Each figure is from a new process, in which a model that stops being one graph is an error.
"""

import copy
import random
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch._dynamo.utils import counters

from bench import harness, models, processes
from bench.results import Row
from bench.tools import TOOLS

SHAPES, ROUNDS = 100, 8
_Values = dict[str, float | str]


def add_options(parser: harness.Parser) -> None:
    names = [name for name in TOOLS if name.endswith("-compiled")]
    harness.add_sides(parser, names, ours=["int8-compiled"])
    parser.set_defaults(threads=[torch.get_num_threads()])


def _first_calls(name: str, tiny: bool) -> _Values:
    """A prompt and a decoding step each have a graph."""
    source, values = models.SMOLLM2, {}
    network, (prompt,) = TOOLS[name].load(source.load(tiny), source.tokens(1, 16, tiny))
    for title, count in ("First call, s", 1), ("Then the first decoding step, s", 2):
        start = time.perf_counter()
        network.generate(prompt, max_new_tokens=count, do_sample=False, eos_token_id=None)
        values[title] = round(time.perf_counter() - start, 1)
    return values


def _many_shapes(name: str, tiny: bool) -> _Values:
    source, chance = models.ENCODERS["MiniLM-L6"], random.Random(0)
    inputs, (network, _) = source.padded(8, 128, tiny), TOOLS[name].load(source.load(tiny))
    sizes = [(rows, length) for rows in range(1, 9) for length in range(1, inputs[0].shape[1] + 1)]

    def run() -> str:
        for rows, length in (
            (1, 1),
            (1, 5),
            (5, 1),
            *chance.sample(sizes, min(SHAPES - 3, len(sizes))),
        ):
            network(
                *(x[:rows, :length].clone(memory_format=torch.contiguous_format) for x in inputs)
            )

        return str(processes.resident_bytes() >> 20)

    resident = [run() for _ in range(ROUNDS)]
    return {
        "Captures": counters["stats"]["unique_graphs"],
        f"Resident MB after each {SHAPES}": ", ".join(resident),
    }


def _cosine(source: models.Model, name: str, tiny: bool) -> _Values:
    stock, (tokens, mask) = source.load(tiny), source.padded(16, 128, tiny)
    network, _ = TOOLS[name].load(copy.deepcopy(stock))
    states = [each(tokens, mask)[0][mask.bool()].double() for each in (network, stock)]
    return {"Mean cosine with fp32": round(float(torch.cosine_similarity(*states).mean()), 4)}


def _find(figure: Callable[[str, bool], _Values], name: str, tiny: bool) -> _Values:
    warnings.filterwarnings("error", "the compiled")
    with torch.no_grad():
        return figure(name, tiny)


WORKS = {
    "SmolLM2-135M": _first_calls,
    f"MiniLM-L6, {ROUNDS * SHAPES} shapes": _many_shapes,
    **{f"{work}, hidden states": partial(_cosine, each) for work, each in models.ENCODERS.items()},
}


def measure(options: harness.Options) -> Iterator[Row]:
    for work, figure in WORKS.items():
        for name in options.ours if harness.wanted(options, work) else ():
            with processes.new_process() as process:
                values = process.submit(_find, figure, name, options.tiny).result()
            yield Row(work, ours=name, values=values)
