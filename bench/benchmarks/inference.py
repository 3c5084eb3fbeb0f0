"""Whole models without gradients: an encoder, a language model and a CNN."""

from collections.abc import Iterator
from functools import partial

import torch

from bench import harness, models
from bench.harness import Side
from bench.results import Row
from bench.tools import TOOLS

NEW_TOKENS = 32


def _text(model: models.Model, rows: int, length: int, tiny: bool, name: str) -> Side | None:
    if name == "int8-static":
        return None  # One fixed scale ruins a transformer's accuracy.
    tool = TOOLS[name]
    network, (tokens,) = tool.load(model.load(tiny), model.tokens(rows, length, tiny))
    return tool.side(tool.forward(lambda: network(tokens)))


def _generate(model: models.Model, tiny: bool, name: str) -> Side | None:
    if name == "int8-static":
        return None
    tool, count = TOOLS[name], 2 if tiny else NEW_TOKENS
    network, (prompt,) = tool.load(model.load(tiny), model.tokens(1, 16, tiny))
    settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    return tool.side(tool.forward(lambda: network.generate(prompt, **settings)))


def _images(model: models.Model, count: int, tiny: bool, name: str) -> Side | None:
    if name == "quantize_dynamic":
        return None  # It leaves convolutions in fp32.
    tool, layout = TOOLS[name], torch.channels_last
    images = models.images(count, 224, tiny).to(memory_format=layout)
    network, (images,) = tool.load(model.load(tiny).to(memory_format=layout), images)
    return tool.side(tool.forward(lambda: network(images)))


WORKS = {
    "DistilBERT, 8 x 128 tokens": partial(_text, models.DISTILBERT, 8, 128),
    "SmolLM2-135M, 256-token prompt": partial(_text, models.SMOLLM2, 1, 256),
    f"SmolLM2-135M, generating {NEW_TOKENS} tokens": partial(_generate, models.SMOLLM2),
    "ResNet-50, batch 8, channels last": partial(_images, models.RESNET50, 8),
}


def add_options(parser: harness.Parser) -> None:
    peers = ["stock-fp32", "stock-bf16", "quantize_dynamic"]
    harness.add_sides(parser, TOOLS, ours=["bf16-tensors", "int8", "int8-static"], peers=peers)
    parser.set_defaults(budget=5.0)


def measure(options: harness.Options) -> Iterator[Row]:
    for work, build in WORKS.items():
        yield from harness.compare(options, partial(build, options.tiny), work)
