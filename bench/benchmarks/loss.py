"""A language model's head with its cross-entropy, in both passes: the time and the peak memory."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench import harness, processes
from bench.results import Row
from bench.tools import TOOLS, TRAINABLE

CHUNKED = "linear_cross_entropy"  # stock's, in fp32, with its default chunks
WORK = "Head and loss, 1024 x 576 x 49152"


class Head(nn.Module):
    def __init__(self, width: int, classes: int, is_chunked: bool) -> None:
        super().__init__()
        self.layer, self.is_chunked = nn.Linear(width, classes, bias=False), is_chunked

    def forward(self, input: Tensor, labels: Tensor) -> Tensor:
        if not self.is_chunked:
            return F.cross_entropy(self.layer(input), labels)
        options = nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(input, self.layer.weight, labels, options=options)


def add_options(parser: harness.Parser) -> None:
    ours = ["bf16-compiled", "int8-training-compiled"]
    harness.add_sides(parser, [*TRAINABLE, CHUNKED], ours=ours, peers=["stock-fp32", CHUNKED])
    parser.set_defaults(budget=10.0, threads=[torch.get_num_threads()])


def _both_passes(tiny: bool, name: str) -> Callable[[], None]:
    rows, width, classes = (8, 16, 32) if tiny else (1024, 576, 49152)
    tool, labels = TOOLS["stock-fp32" if name == CHUNKED else name], torch.randint(classes, (rows,))
    head, (input,) = tool.load(Head(width, classes, name == CHUNKED), torch.randn(rows, width))

    def call() -> None:
        with tool.around():
            loss = tool.forward(head)(input.requires_grad_(), labels)
            torch.autograd.grad(loss, [input, *head.parameters()])

    return call


def _peak_bytes(tiny: bool, name: str) -> int:
    _both_passes(True, name)()  # So that imports are not counted.
    return processes.growth(_both_passes(tiny, name))[2]


def measure(options: harness.Options) -> Iterator[Row]:
    build = partial(_both_passes, options.tiny)
    yield from harness.compare(options, lambda name: harness.Side(build(name)), WORK)
    for name in (*options.ours, *options.peers) if harness.wanted(options, WORK) else ():
        with processes.new_process() as process:
            peak = process.submit(_peak_bytes, options.tiny, name).result()
        yield Row(f"{WORK}, memory", ours=name, values={"Peak, MB": round(peak / 1e6)})
