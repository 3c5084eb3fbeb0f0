"""Training's memory: what a Linear layer saves for backward, and a whole step's peak."""

from collections.abc import Iterator

import torch

from bench import harness, processes
from bench.benchmarks import training
from bench.results import Row
from bench.tools import TOOLS, TRAINABLE


def add_options(parser: harness.Parser) -> None:
    harness.add_sides(parser, TRAINABLE, ours=["stock-fp32", "stock-autocast", "bf16", "fp8"])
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


def measure(options: harness.Options) -> Iterator[Row]:
    if harness.wanted(options, work := "Saved for backward by Linear, 4096 x 768 x 768"):
        yield Row(work, values={f"{n}, MB": round(_saved_bytes(n) / 1e6, 1) for n in options.ours})
    for step in "DistilBERT step, 8 x 128 tokens", "GPT-2 step, 4 x 128 tokens":
        if harness.wanted(options, work := f"Peak of a {step}"):
            values = {}
            for name in options.ours:
                with processes.new_process() as process:
                    peak = process.submit(_peak_bytes, name, step, options.tiny).result()
                values[f"{name}, MB"] = round(peak / 1e6)
            yield Row(work, values=values)
