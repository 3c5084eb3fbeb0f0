"""The int8 benchmark's table: speed and error beside each peer."""

import argparse
import copy
import itertools
import math
import statistics
import warnings
from collections.abc import Callable

import torch
from torch import nn

import mixprec
from bench import machine
from bench.linear_calls import FEW_ROWS
from bench.setup import each_thread_count
from mixprec._tools.commands import timing
from mixprec._tools.commands.markdown import format_speedup, print_header, print_row

Layer = Callable[[torch.Tensor], torch.Tensor]


def _quantize_dynamic(layer: nn.Linear) -> Layer:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated.
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer), inplace=True)[0]


def _torchao(layer: nn.Linear) -> Layer:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(nn.Sequential(layer), Int8DynamicActivationInt8WeightConfig())
    return layer


def _onnxruntime(layer: nn.Linear) -> Layer:
    """The fused operator of its dynamic quantization, with `reduce_range`'s 7-bit weights."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    scale = layer.weight.abs().amax(1) / 64
    codes = (layer.weight / scale[:, None]).round().to(torch.int8).t().contiguous()
    constants = {"w": codes, "scale": scale, "zero": torch.zeros_like(codes[0]), "bias": layer.bias}
    graph = helper.make_graph(
        [
            helper.make_node(
                "DynamicQuantizeMatMul", ["x", *constants], ["y"], domain="com.microsoft"
            )
        ],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["m", layer.in_features])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["m", layer.out_features])],
        [
            numpy_helper.from_array(value.detach().numpy(), name)
            for name, value in constants.items()
        ],
    )
    domains = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would take the cores from the other side.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    model = helper.make_model(graph, opset_imports=domains, ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda input: torch.from_numpy(session.run(None, {"x": input.numpy()})[0])


TOOLS = {
    "dynamic": lambda layer: mixprec.quantize(layer, "int8"),
    "per_row": lambda layer: mixprec.quantize(layer, "int8", activations="per_row"),
    "quantize_dynamic": _quantize_dynamic,
    "fp32": lambda layer: layer,
    "onnxruntime": _onnxruntime,
    "torchao": _torchao,
}


class Bench:
    """One float layer in each tool's form, and enough copies that few rows read from memory."""

    def __init__(self, k: int, n: int) -> None:
        torch.manual_seed(0)
        self.layer = nn.Linear(k, n)
        self.copies: dict[str, list[Layer]] = {}

    def call_and_error(self, tool: str, input: torch.Tensor) -> tuple[timing.Call, float]:
        size = self.layer.weight.numel() * (4 if tool == "fp32" else 1)
        count = 1
        if len(input) <= FEW_ROWS:
            count = math.ceil(2 * machine.last_level_cache_bytes() / size)
        layers = self.copies.setdefault(tool, [])
        layers += [TOOLS[tool](copy.deepcopy(self.layer)) for _ in range(count - len(layers))]
        rotation = itertools.cycle(layers[:count])
        weight, bias = self.layer.weight.double(), self.layer.bias.double()
        expected = nn.functional.linear(input[:64].double(), weight, bias)
        error = (layers[0](input)[:64] - expected).norm() / expected.norm()
        return lambda: next(rotation)(input), error.item()


@torch.no_grad()
def print_all(options: argparse.Namespace) -> None:
    pairs = list(itertools.product(options.peers, options.precision))
    tools = [*options.precision, *options.peers]
    for threads in each_thread_count(options):
        print_header(
            f"int8 Linear on normal inputs, threads: {threads}",
            "M x K x N",
            f"{options.precision[0]}, ms",
            *(f"{ours} against {peer}" for peer, ours in pairs),
            *(f"error of {tool}" for tool in tools),
        )
        rows = []
        for size, shapes in itertools.groupby(options.shapes, lambda shape: shape[1:]):
            bench = Bench(*size)
            for m, k, n in shapes:
                input = torch.randn(m, k)
                calls = {tool: bench.call_and_error(tool, input) for tool in tools}
                results = [
                    timing.compare(calls[ours][0], calls[peer][0], options.budget)
                    for peer, ours in pairs
                ]
                errors = [error for _, error in calls.values()]
                rows.append([result.speedup for result in results] + errors)
                print_row(
                    f"{m} x {k} x {n}",
                    f"{results[0].our_seconds * 1e3:.3f}",
                    *map(format_speedup, results),
                    *(f"{error:.2%}" for error in errors),
                )
        means = [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]
        speedups = (f"**{mean:.2f}x**" for mean in means[: len(pairs)])
        print_row("geometric mean", "", *speedups, *(f"{e:.2%}" for e in means[len(pairs) :]))
