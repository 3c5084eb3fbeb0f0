"""The median error of a pretrained language model's weight gradients, against fp32's."""

import copy
import itertools
import statistics
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Module

import mixprec
from bench import harness, models
from bench.results import Row
from bench.tools import TOOLS, TRAINABLE


def add_options(parser: harness.Parser) -> None:
    ours = ["bf16", "fp8", "int8-training", "fp8-compiled", "int8-training-compiled"]
    harness.add_sides(parser, TRAINABLE, ours=ours)
    parser.set_defaults(threads=[torch.get_num_threads()])


def _gradients(name: str, model: Module, tokens: Tensor, rounds_head: bool) -> list[Tensor]:
    tool = TOOLS[name]
    model, _ = tool.load(copy.deepcopy(model))
    if not rounds_head:
        mixprec.revert(model.get_output_embeddings())
    with tool.around():
        tool.forward(model)(tokens, labels=tokens, use_cache=False).loss.backward()
    return [x.grad.float() for x in model.parameters() if x.dim() == 2]


def measure(options: harness.Options) -> Iterator[Row]:
    for (title, source), rounds_head in itertools.product(
        models.LANGUAGE_MODELS.items(), (False, True)
    ):
        if harness.wanted(options, work := title if rounds_head else f"{title}, head in fp32"):
            model, tokens = source.load(options.tiny), source.tokens(2, 512, options.tiny)
            exact, values = _gradients("stock-fp32", model, tokens, rounds_head), {}
            for name in options.ours:
                pairs = zip(_gradients(name, model, tokens, rounds_head), exact, strict=True)
                errors = (float((a - b).norm() / b.norm()) for a, b in pairs)
                values[f"{name}, %"] = round(100 * statistics.median(errors), 1)
            yield Row(work, values=values)
