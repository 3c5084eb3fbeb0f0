"""The resident memory of a model from `from_pretrained`, and its peak while loading."""

import itertools
import tempfile
from collections.abc import Iterator

import torch
from huggingface_hub import snapshot_download

import mixprec
from bench import harness, models, processes
from bench.results import Row

FILES = ["config.json", "generation_config.json", "model*.safetensors*"]


def add_options(parser: harness.Parser) -> None:
    harness.add_sides(parser, ["int8", "fp8", "bf16"], ours=["int8", "fp8"])
    parser.set_defaults(threads=[torch.get_num_threads()])


def _megabytes(source: models.Model, precision: str, tiny: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as toy:
        source.load(tiny=True).save_pretrained(toy)
        mixprec.from_pretrained(toy, precision)  # So that imports and code pages are not counted.
        name = toy if tiny else snapshot_download(source.hub_name, allow_patterns=FILES)
        model, resident, peak = processes.growth(lambda: mixprec.from_pretrained(name, precision))
    fp32 = 4 * sum(parameter.numel() for parameter in model.parameters())
    sizes = {"fp32 weights, MB": fp32, "Resident, MB": resident, "Peak, MB": peak}
    return {title: round(size / 1e6) for title, size in sizes.items()}


def measure(options: harness.Options) -> Iterator[Row]:
    for (work, source), name in itertools.product(models.LANGUAGE_MODELS.items(), options.ours):
        if harness.wanted(options, work):
            with processes.new_process() as process:
                values = process.submit(_megabytes, source, name, options.tiny).result()
            yield Row(work, ours=name, values=values)
