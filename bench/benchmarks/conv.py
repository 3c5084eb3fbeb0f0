"""The distinct convolutions of ResNet-50, MobileNetV2 and two small CNNs, forward and backward."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from bench import harness
from bench.layers import both_passes
from bench.results import Row
from bench.tools import TRAINABLE

LAYOUTS = {"channels first": torch.contiguous_format, "channels last": torch.channels_last}


class Layer(NamedTuple):
    inputs: int
    outputs: int
    size: int
    kernel: int
    stride: int = 1
    groups: int = 1
    padded: bool = True
    batch: int = 16

    def __str__(self) -> str:
        kind = ", depthwise" if self.groups > 1 else ""
        shape = f"{self.inputs} to {self.outputs} at {self.size}"
        return f"{shape}, {self.kernel}x{self.kernel}/{self.stride}{kind}"


def _resnet50() -> list[Layer]:
    layers, channels, size = [Layer(3, 64, 224, 7, 2)], 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        layers += [Layer(channels, width, size, 1), Layer(width, width, size, 3, stride)]
        layers += [Layer(channels, 4 * width, size, 1, stride)]
        channels, size = 4 * width, size // stride
        layers += [Layer(width, channels, size, 1), Layer(channels, width, size, 1)]
        layers += [Layer(width, width, size, 3)]
    return list(dict.fromkeys(layers))


def _mobilenet_v2() -> list[Layer]:
    layers = [Layer(3, 32, 224, 3, 2), Layer(32, 32, 112, 3, 1, 32), Layer(32, 16, 112, 1)]
    channels, size = 16, 112
    stages = ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for outputs, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = 6 * channels
            layers += [Layer(channels, wide, size, 1), Layer(wide, wide, size, 3, stride, wide)]
            channels, size = outputs, size // stride
            layers += [Layer(wide, channels, size, 1)]
    return list(dict.fromkeys([*layers, Layer(320, 1280, 7, 1)]))


NETWORKS = {
    "ResNet-50": _resnet50(),
    "MobileNetV2": _mobilenet_v2(),
    # Two small classifiers of 28 x 28 images.
    "Small CNN": [
        Layer(1, 8, 28, 3, 2, padded=False, batch=64),
        Layer(8, 64, 13, 3, 2, padded=False, batch=64),
        Layer(1, 10, 28, 5, padded=False, batch=20),
        Layer(10, 20, 12, 5, padded=False, batch=20),
    ],
}
TINY = {"Toy": [Layer(3, 8, 8, 3, batch=2), Layer(8, 8, 8, 3, groups=8, batch=2)]}


def add_options(parser: harness.Parser) -> None:
    harness.add_sides(parser, TRAINABLE, ours=["bf16", "fp8"], peers=["stock-fp32", "stock-bf16"])
    parser.set_defaults(budget=0.5)


def _both_passes(layer: Layer, layout: torch.memory_format, name: str) -> harness.Side:
    padding = layer.kernel // 2 if layer.padded else 0
    module = torch.nn.Conv2d(
        layer.inputs, layer.outputs, layer.kernel, layer.stride, padding, 1, layer.groups, False
    ).to(memory_format=layout)
    input = torch.randn(layer.batch, layer.inputs, layer.size, layer.size).to(memory_format=layout)
    # A network's first layer reads images, which need no gradient.
    return both_passes(module, input, name, input_grad=layer.inputs > 3)


def measure(options: harness.Options) -> Iterator[Row]:
    networks = TINY if options.tiny else NETWORKS
    for network, layout in itertools.product(networks, LAYOUTS):
        for layer in networks[network]:
            build = partial(_both_passes, layer, LAYOUTS[layout])
            work = f"{network} convolutions, {layout}"
            yield from harness.compare(options, build, work, str(layer))
