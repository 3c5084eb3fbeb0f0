"""The convolution benchmark's tables."""

import argparse
import itertools
import statistics

import torch
from torch import nn

from bench.conv_layers import NETWORKS, Layer
from bench.linear_calls import convert
from bench.setup import each_thread_count
from mixprec._tools.commands import timing
from mixprec._tools.commands.markdown import format_speedup, print_header, print_row

FORMATS = {"channels first": torch.contiguous_format, "channels last": torch.channels_last}


def _training_pass(layer: Layer, layout: torch.memory_format, precision: str | None) -> timing.Call:
    padding = layer.kernel // 2 if layer.padded else 0
    module = nn.Conv2d(
        layer.inputs, layer.outputs, layer.kernel, layer.stride, padding, 1, layer.groups, False
    ).to(memory_format=layout)
    module = convert(module, precision) if precision else module
    input = torch.randn(layer.batch, layer.inputs, layer.size, layer.size).to(memory_format=layout)
    # A network's first layer reads images, which need no gradient.
    leaves = [module.weight, input.requires_grad_()] if layer.inputs > 3 else [module.weight]
    gradient = torch.randn_like(module(input))
    return lambda: torch.autograd.grad(module(input), leaves, gradient)


def print_layers(network: str, options: argparse.Namespace) -> None:
    columns = list(itertools.product(options.precision, FORMATS))
    print_header(
        f"{network}, forward and backward against stock fp32, threads: {torch.get_num_threads()}",
        "Layer",
        *(", ".join(column) for column in columns),
    )
    rows = []
    for layer in NETWORKS[network]:
        results = [
            timing.compare(
                *(_training_pass(layer, FORMATS[layout], side) for side in (precision, None)),
                options.budget,
            )
            for precision, layout in columns
        ]
        print_row(layer, *map(format_speedup, results))
        rows.append([result.speedup for result in results])
    for title, summary in (("geometric mean", statistics.geometric_mean), ("least", min)):
        print_row(title, *(f"**{summary(column):.2f}x**" for column in zip(*rows, strict=True)))


def _classifier_step(precision: str | None) -> timing.Call:
    features = [nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 64, 3, 2), nn.ReLU()]
    head = [nn.Dropout(), nn.Linear(256, 128), nn.Dropout(), nn.Linear(128, 10), nn.Softmax(1)]
    model = nn.Sequential(*features, nn.AvgPool2d(3, 2), nn.Flatten(), *head)
    model = convert(model, precision) if precision else model
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    images, labels = torch.rand(64, 1, 28, 28), torch.randint(10, (64,))

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


def print_classifier(options: argparse.Namespace) -> None:
    title = f"A training step of a small classifier, threads: {torch.get_num_threads()}"
    print_header(title, "Precision", "ms, ours / fp32", "against stock fp32")
    for precision in options.precision:
        result = timing.compare(_classifier_step(precision), _classifier_step(None), options.budget)
        times = f"{result.our_seconds * 1e3:.2f} / {result.peer_seconds * 1e3:.2f}"
        print_row(precision, times, format_speedup(result))


def print_all(options: argparse.Namespace) -> None:
    for _ in each_thread_count(options):
        for network in options.networks:
            if network == "classifier":
                print_classifier(options)
            else:
                print_layers(network, options)
