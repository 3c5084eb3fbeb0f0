"""The perplexity of language models in low precision, as its rise over fp32's."""

import copy
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from bench import harness, models
from bench.results import Row
from bench.tools import TOOLS

WINDOW = 512
CALIBRATION_WINDOWS = 2


def add_options(parser: harness.Parser) -> None:
    harness.add_sides(parser, TOOLS, ours=["int8", "int8-per-row", "int8-static", "fp8-frozen"])
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    add("--windows", type=harness.positive, default=8, help=f"of {WINDOW} tokens each")
    parser.set_defaults(threads=[torch.get_num_threads()])


def _perplexity(name: str, model: torch.nn.Module, tokens: torch.Tensor) -> float:
    tool, scored = TOOLS[name], tokens[:-CALIBRATION_WINDOWS].split(1)
    model, _ = tool.load(copy.deepcopy(model), tokens[-CALIBRATION_WINDOWS:])
    with tool.around(), torch.no_grad():
        losses = [tool.forward(model)(ids, labels=ids, use_cache=False).loss for ids in scored]
    return math.exp(sum(map(float, losses)) / len(losses))


def measure(options: harness.Options) -> Iterator[Row]:
    text = options.text.read_text("utf-8-sig") if options.text else None
    for work, source in models.LANGUAGE_MODELS.items():
        if harness.wanted(options, work):
            tokens = source.tokens(
                options.windows + CALIBRATION_WINDOWS, WINDOW, options.tiny, text
            )
            model = source.load(options.tiny)
            stock = _perplexity("stock-fp32", model, tokens)
            values = {"fp32 perplexity": round(stock, 2)}
            for name in options.ours:
                values[f"{name}, +%"] = round(
                    100 * (_perplexity(name, model, tokens) / stock - 1), 2
                )
            yield Row(work, values=values)
