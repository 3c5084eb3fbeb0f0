"""An optimizer's step on master weights, against torch's fused step on fp32 or bf16 weights."""

from collections.abc import Iterator
from functools import partial

import torch

import mixprec
from bench import harness
from bench.results import Row

_BLOCK = [(768, 768), (768,)] * 4 + [(3072, 768), (3072,), (768, 3072), (768,)]
SHAPES = {
    "MLP 784-2048-2048-10": [(2048, 784), (2048,), (2048, 2048), (2048,), (10, 2048), (10,)],
    "6 transformer blocks of width 768": _BLOCK * 6,
    "20 layers of 128 x 128": [(128, 128), (128,)] * 20,
}
OPTIMIZERS = {"AdamW": {}, "Adam": {}, "Adagrad": {}, "SGD": {"momentum": 0.9}}
STOCK = {"stock-fp32": torch.float32, "stock-bf16": torch.bfloat16}


def add_options(parser: harness.Parser) -> None:
    ours = ["master_weights"]
    harness.add_sides(parser, [*ours, *STOCK], ours=ours, peers=list(STOCK))
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="AdamW")


def step(kind: str, shapes: list[tuple[int, ...]], name: str) -> harness.Side:
    model = torch.nn.ParameterList(torch.randn(shape, dtype=STOCK.get(name)) for shape in shapes)
    new_optimizer = partial(getattr(torch.optim, kind), model.parameters(), **OPTIMIZERS[kind])
    if name in STOCK:
        optimizer = new_optimizer(fused=True)
    else:
        _, optimizer = mixprec.master_weights(model, new_optimizer())
    for parameter in model:
        parameter.grad = torch.randn(parameter.shape, dtype=parameter.dtype)
    return harness.Side(optimizer.step)


def measure(options: harness.Options) -> Iterator[Row]:
    for title, shapes in ({"Toy": [(8, 8), (8,)]} if options.tiny else SHAPES).items():
        build = partial(step, options.optimizer, shapes)
        yield from harness.compare(options, build, f"{options.optimizer}, {title}")
