"""The distinct convolutions of the networks that the benchmark times."""

from typing import NamedTuple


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
    "resnet50": _resnet50(),
    "mobilenet_v2": _mobilenet_v2(),
    # Two small classifiers of 28 x 28 images.
    "small": [
        Layer(1, 8, 28, 3, 2, padded=False, batch=64),
        Layer(8, 64, 13, 3, 2, padded=False, batch=64),
        Layer(1, 10, 28, 5, padded=False, batch=20),
        Layer(10, 20, 12, 5, padded=False, batch=20),
    ],
}
