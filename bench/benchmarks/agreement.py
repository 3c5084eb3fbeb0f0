"""How often ResNet-50 in low precision picks fp32's class, on crops of your photographs."""

import copy
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from bench import harness, models
from bench.results import Row
from bench.tools import TOOLS

SIDE = 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def add_options(parser: harness.Parser) -> None:
    harness.add_sides(parser, TOOLS, ours=["int8-static"])
    help = "JPEG or PNG files. Every third one calibrates, and the others are compared"
    parser.add_argument("--images", type=Path, nargs="+", default=[], help=help)
    parser.set_defaults(threads=[torch.get_num_threads()])


def _crops(files: list[Path], count: int) -> torch.Tensor:
    chance, crops = random.Random(0), []
    for file in files:
        image = Image.open(file).convert("RGB")
        for _ in range(count):
            side = int(min(image.size) * chance.uniform(0.6, 1.0))
            left, top = (chance.randint(0, size - side) for size in image.size)
            box = left, top, left + side, top + side
            crops.append(np.asarray(image.resize((SIDE, SIDE), box=box, reducing_gap=2.0)))
    pixels = torch.from_numpy(np.stack(crops)) / 255
    return ((pixels - torch.tensor(MEAN)) / torch.tensor(DEVIATION)).movedim(-1, 1).contiguous()


def measure(options: harness.Options) -> Iterator[Row]:
    if len(options.images) < 2:
        raise SystemExit("error: --images must name at least two files")
    samples = _crops(options.images[::3], 4)
    images = _crops([file for i, file in enumerate(options.images) if i % 3], 8)
    stock = models.RESNET50.load(options.tiny)

    def logits(name: str) -> torch.Tensor:
        tool = TOOLS[name]
        forward = tool.forward(tool.load(copy.deepcopy(stock), samples)[0])
        with tool.around(), torch.no_grad():
            return torch.cat([forward(batch).logits for batch in images.to(tool.dtype).split(8)])

    confidence, expected = logits("stock-fp32").softmax(1).max(1)
    for name in options.ours:
        agrees, sure = logits(name).argmax(1) == expected, confidence > 0.5
        values = {
            "Crops with fp32's class": f"{agrees.sum()} of {len(agrees)}",
            "Where fp32 is over 50% sure": f"{agrees[sure].sum()} of {sure.sum()}",
        }
        yield Row("ResNet-50", ours=name, values=values)
