"""The work and the table of the benchmark of converted models."""

import argparse
import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from bench.linear_calls import convert
from bench.model_calls import ENCODER, quiet_transformers
from bench.setup import each_thread_count
from mixprec._tools.commands import timing
from mixprec._tools.commands.markdown import format_speedup, print_header, print_row

Batch = dict[str, torch.Tensor]


def _distilbert() -> tuple[nn.Module, Batch]:
    model = quiet_transformers().AutoModelForSequenceClassification.from_pretrained(ENCODER)
    return model, {"input_ids": torch.randint(1000, 20000, (8, 128)), "labels": torch.arange(8) % 2}


def _resnet18() -> tuple[nn.Module, Batch]:
    transformers = quiet_transformers()
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    batch = {"pixel_values": torch.randn(16, 3, 224, 224), "labels": torch.arange(16)}
    return transformers.ResNetForImageClassification(config), batch


def _gpt2() -> tuple[nn.Module, Batch]:
    from pydoc_data.topics import topics

    transformers, name = quiet_transformers(), "openai-community/gpt2"
    text = transformers.AutoTokenizer.from_pretrained(name)(topics["execmodel"]).input_ids
    tokens = torch.tensor(text[:512]).view(4, 128)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, {"input_ids": tokens, "labels": tokens}


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def _sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)


class Workload(NamedTuple):
    title: str
    precision: str
    build: Callable[[], tuple[nn.Module, Batch]]
    optimizer: Callable[[nn.Module], torch.optim.Optimizer] | None

    def call(self, precision: str | None) -> timing.Call:
        torch.manual_seed(0)
        model, batch = self.build()
        model.train(self.optimizer is not None)
        if precision:
            convert(model, precision)
        if self.optimizer is None:
            return torch.no_grad()(lambda: model(**batch))
        optimizer = self.optimizer(model)

        def step() -> None:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step


WORKLOADS = {
    "distilbert": Workload("DistilBERT, 8 x 128 tokens, AdamW step", "bf16", _distilbert, _adamw),
    "distilbert-inference": Workload("The same, inference", "bf16", _distilbert, None),
    "resnet18": Workload("ResNet-18, batch 16, SGD step", "bf16", _resnet18, _sgd),
    "gpt2": Workload("GPT-2, 4 x 128 tokens, AdamW step", "fp8", _gpt2, _adamw),
}


def _peak_of_two_calls(name: str, precision: str | None) -> int:
    call = WORKLOADS[name].call(precision)
    call()
    call()
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def _print_memory(rows: list[tuple[str, str]]) -> None:
    print_header("Peak resident memory, MB", "Work", "Precision", "Stock fp32", "Converted")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, precision in rows:
            peaks = [pool.apply(_peak_of_two_calls, (name, side)) for side in (None, precision)]
            print_row(WORKLOADS[name].title, precision, *(f"{peak / 1e6:.0f}" for peak in peaks))


def print_all(options: argparse.Namespace) -> None:
    rows = [
        (name, precision)
        for name in options.workloads
        for precision in options.precision or [WORKLOADS[name].precision]
    ]
    for threads in each_thread_count(options):
        columns = ("Work", "Precision", "Stock fp32, ms", "Converted, ms", "Speed-up")
        print_header(f"Converted models, threads: {threads}", *columns)
        for name, precision in rows:
            work = WORKLOADS[name]
            result = timing.compare(work.call(precision), work.call(None), options.budget)
            times = (f"{1e3 * x:.0f}" for x in (result.peer_seconds, result.our_seconds))
            print_row(work.title, precision, *times, format_speedup(result))
    if options.memory:
        _print_memory(rows)
