"""Compiled models, through their ordinary calls, against other engines and uncompiled ones.

Each engine runs only its own kind of model, and is left out of the other works.
"""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch

from bench import harness, models
from bench.harness import Side
from bench.results import Row
from bench.tools import ENCODER_PEERS, GENERATOR_PEERS, TOOLS

PLAIN = {name: tool for name, tool in TOOLS.items() if name not in ENCODER_PEERS}


def _warm(side: Side) -> Side:
    """A sample of a short call would otherwise time the waking of threads and caches."""

    @contextlib.contextmanager
    def around() -> Iterator[None]:
        with side.around():
            side.call()
            yield

    return Side(side.call, around)


def _encode(model: models.Model, rows: int, length: int, tiny: bool, name: str) -> Side | None:
    if not (tool := (PLAIN | ENCODER_PEERS).get(name)):
        return None
    network, inputs = tool.load(model.load(tiny), *model.padded(rows, length, tiny))
    side = tool.side(tool.forward(lambda: network(*inputs)))
    return _warm(side) if rows == 1 else side


def _generate(model: models.Model, length: int, count: int, tiny: bool, name: str) -> Side | None:
    if not (tool := (PLAIN | (GENERATOR_PEERS if model is models.SMOLLM2 else {})).get(name)):
        return None
    if model is models.WHISPER:
        prompt = torch.randn(1, 80, 20 if tiny else length)
    else:
        prompt = model.tokens(1, length, tiny)
    network, (prompt,) = tool.load(model.load(tiny), prompt)
    count = min(count, 2) if tiny else count
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    if model is models.WHISPER:  # It needs its end token.
        settings = {"min_new_tokens": count, "max_new_tokens": count}
        settings |= {} if tiny else {"language": "en"}
    return tool.side(tool.forward(lambda: network.generate(prompt, **settings)))


def _classify(model: models.Model, count: int, tiny: bool, name: str) -> Side | None:
    if not (tool := PLAIN.get(name)):
        return None
    network, (images,) = tool.load(model.load(tiny), models.images(count, 224, tiny))
    return tool.side(tool.forward(lambda: network(images)))


WORKS = {
    **{
        (name, shape): partial(_encode, model, *sizes)
        for name, model in models.ENCODERS.items()
        for shape, sizes in {"1 x 16": (1, 16), "padded 16 x 128": (16, 128)}.items()
    },
    ("SmolLM2-135M", "generating 64 tokens"): partial(_generate, models.SMOLLM2, 16, 64),
    ("SmolLM2-135M", "first token after 512"): partial(_generate, models.SMOLLM2, 512, 1),
    ("Whisper-base", "30 s to 32 tokens"): partial(_generate, models.WHISPER, 3000, 32),
    ("flan-t5-base", "64 tokens to 32"): partial(_generate, models.FLAN_T5, 64, 32),
    ("ViT-base", "1 image"): partial(_classify, models.VIT, 1),
    ("ResNet-50", "1 image"): partial(_classify, models.RESNET50, 1),
    ("ResNet-50", "8 images"): partial(_classify, models.RESNET50, 8),
}


def add_options(parser: harness.Parser) -> None:
    engines = ENCODER_PEERS | GENERATOR_PEERS
    peers = ["stock-fp32", "stock-bf16", "int8", *engines]
    harness.add_sides(parser, PLAIN | engines, ours=["int8-compiled"], peers=peers)
    parser.set_defaults(budget=5.0)


def measure(options: harness.Options) -> Iterator[Row]:
    for (work, shape), build in WORKS.items():
        yield from harness.compare(options, partial(build, options.tiny), work, shape)
