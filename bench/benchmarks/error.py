"""A Linear layer's relative L2 error against float64, on normally distributed inputs."""

import copy
from collections.abc import Iterator

import torch

from bench import harness
from bench.results import Row
from bench.tools import TOOLS


def add_options(parser: harness.Parser) -> None:
    sides = ["bf16", "fp8", "int8", "int8-per-row", "stock-bf16", "quantize_dynamic"]
    harness.add_sides(parser, TOOLS, ours=sides)
    parser.set_defaults(threads=[torch.get_num_threads()])


def measure(options: harness.Options) -> Iterator[Row]:
    torch.manual_seed(0)
    m, k, n = (32, 64, 32) if options.tiny else (512, 768, 3072)
    layer, input = torch.nn.Linear(k, n), torch.randn(m, k)
    expected = copy.deepcopy(layer).double()(input.double())
    errors = {}
    for name in options.ours:
        tool = TOOLS[name]
        model, inputs = tool.load(copy.deepcopy(layer), input)
        with tool.around(), torch.no_grad():
            error = (tool.forward(model)(*inputs) - expected).norm() / expected.norm()
        errors[f"{name}, %"] = round(100 * error.item(), 2)
    yield Row("Linear's error", f"{m} x {k} x {n}", values=errors)
