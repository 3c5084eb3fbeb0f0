"""Training's memory: what a Linear layer saves for backward, and a whole step's peak."""

from collections.abc import Iterator
from typing import Any

import torch

from bench import harness, processes
from bench.benchmarks import training
from bench.results import Row
from bench.tools import TOOLS, TRAINABLE


def add_options(parser: harness.Parser) -> None:
    harness.add_sides(
        parser, TRAINABLE, ours=["stock-fp32", "stock-autocast", "bf16", "fp8", "fp8-8-bit-state"]
    )
    parser.set_defaults(threads=[torch.get_num_threads()])


def _saved_bytes(name: str) -> int:
    """Apart from the layer's own parameters."""
    tool, storages = TOOLS[name], {}
    layer, (input,) = tool.load(torch.nn.Linear(768, 768), torch.randn(4096, 768))

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with tool.around(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        tool.forward(layer)(input.requires_grad_())
    for parameter in layer.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def _peak_bytes(name: str, work: str, tiny: bool) -> int:
    def two_steps(tiny: bool) -> None:  # The second holds the optimizer's state throughout.
        side = training.step(work, tiny, name)
        with side.around():
            side.call()
            side.call()

    two_steps(tiny=True)  # So that imports and code pages are not counted.
    return processes.growth(lambda: two_steps(tiny))[2]


def _attention_bytes(name: str, length: int) -> int:
    """The peak of both passes, for 8 heads of 64 features with dropout."""
    tool = TOOLS[name]
    layer = torch.nn.MultiheadAttention(512, 8, 0.1, batch_first=True)
    layer, _ = tool.load(layer)

    def both_passes(length: int) -> None:
        input = torch.randn(1, length, 512, dtype=tool.dtype)
        with tool.around():
            tool.forward(layer)(input, input, input, need_weights=False)[0].sum().backward()

    both_passes(3)
    return processes.growth(lambda: both_passes(length))[2]


def _in_new_processes(options: harness.Options, work: str, *call: Any) -> Iterator[Row]:
    if harness.wanted(options, work):
        values = {}
        for name in options.ours:
            with processes.new_process() as process:
                peak = process.submit(call[0], name, *call[1:]).result()
            values[f"{name}, MB"] = round(peak / 1e6)
        yield Row(work, values=values)


def measure(options: harness.Options) -> Iterator[Row]:
    if harness.wanted(options, work := "Saved for backward by Linear, 4096 x 768 x 768"):
        yield Row(work, values={f"{n}, MB": round(_saved_bytes(n) / 1e6, 1) for n in options.ours})
    for step in training.STEPS:
        if step.startswith(("DistilBERT", "GPT-2", "SmolLM2")):
            yield from _in_new_processes(
                options, f"Peak of a {step}", _peak_bytes, step, options.tiny
            )
    for length in 512, 5120:
        work = f"Peak of an attention layer, {length} tokens"
        yield from _in_new_processes(
            options, work, _attention_bytes, length // 64 if options.tiny else length
        )
