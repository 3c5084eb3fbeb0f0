"""The tables of the benchmark of models on 8-bit weights."""

import argparse
import copy
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

import mixprec
from bench.model_calls import LANGUAGE_MODEL, language_model, quiet_transformers
from bench.setup import each_thread_count
from mixprec._tools.commands import timing
from mixprec._tools.commands.markdown import format_speedup, print_header, print_row

IMAGE_MODEL = "microsoft/resnet-50"
PROMPT = "The three most important things to know about the history of computing are"
NEW_TOKENS = 32
SIDE = 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Row = tuple[str, timing.Call, timing.Call]


def _generation(options: argparse.Namespace) -> Iterator[Row]:
    tokenizer = quiet_transformers().AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    tokens = tokenizer(PROMPT, return_tensors="pt")
    length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    def call(model: nn.Module) -> timing.Call:
        return lambda: model.generate(**tokens, **length, do_sample=False)

    stock = language_model(torch.float32)
    for precision in options.precision:
        ours = mixprec.quantize(copy.deepcopy(stock), precision)
        yield (
            f"SmolLM2-135M, `generate` of {NEW_TOKENS} tokens, {precision}",
            call(ours),
            call(stock),
        )


def _crops(files: list[Path], count: int) -> torch.Tensor:
    from PIL import Image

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


class ResNet:
    """Every third photograph calibrates it, and the others are for comparing."""

    def __init__(self, options: argparse.Namespace) -> None:
        files = sorted(
            file
            for folder in options.images
            for file in folder.iterdir()
            if file.suffix.lower() in (".jpg", ".jpeg", ".png")
        )
        if len(files) < 2:
            raise SystemExit("error: --images must hold at least two JPEG or PNG files")
        self.calibrating = files[::3]
        self.comparing = [file for file in files if file not in self.calibrating]
        self.images = _crops(self.comparing, options.crops)
        loader = quiet_transformers().AutoModelForImageClassification
        self.stock = loader.from_pretrained(IMAGE_MODEL)
        self.ours = copy.deepcopy(self.stock)
        with mixprec.calibrate(self.ours) as calibration:
            for batch in _crops(self.calibrating, 4).split(4):
                self.ours(batch)
        mixprec.quantize(self.ours, "int8", "static", calibration)

    def rows(self) -> Iterator[Row]:
        layouts = {"first": torch.contiguous_format, "last": torch.channels_last}
        for name, layout in layouts.items():
            stock = copy.deepcopy(self.stock).to(memory_format=layout)
            for batch in (1, 8):
                input = self.images[:batch].contiguous(memory_format=layout)
                calls = (lambda m=m, x=input: m(x) for m in (self.ours, stock))
                yield f"ResNet-50, static int8, batch {batch}, channels {name}", *calls

    def print_agreement(self) -> None:
        ours, stock = (
            torch.cat([model(batch).logits for batch in self.images.split(8)])
            for model in (self.ours, self.stock)
        )
        agrees = ours.argmax(1) == stock.argmax(1)
        sure = stock.softmax(1).amax(1) > 0.5
        print(
            f"\nResNet-50 in static int8 picks fp32's class for {agrees.sum()} of {len(ours)}"
            f" crops, and for {agrees[sure].sum()} of the {sure.sum()} that fp32 gives over 50%."
            f" They are from {len(self.comparing)} photographs, and {len(self.calibrating)} others"
            " calibrated it."
        )


@torch.no_grad()
def print_all(options: argparse.Namespace) -> None:
    resnet = ResNet(options) if {"resnet", "agreement"} & set(options.workloads) else None
    for threads in each_thread_count(options):
        columns = ("Work", "Stock fp32, ms", "Quantized, ms", "Speed-up")
        print_header(f"Models on 8-bit weights, threads: {threads}", *columns)
        tables = [_generation(options)] if "generate" in options.workloads else []
        tables += [resnet.rows()] if "resnet" in options.workloads else []
        for rows in tables:
            for title, ours, stock in rows:
                result = timing.compare(ours, stock, options.budget)
                times = (f"{1e3 * x:.1f}" for x in (result.peer_seconds, result.our_seconds))
                print_row(title, *times, format_speedup(result))
    if "agreement" in options.workloads:
        resnet.print_agreement()
