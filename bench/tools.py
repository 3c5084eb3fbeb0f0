"""The ways to run a model, ours and the peers'. An entry in TOOLS serves every benchmark."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import mixprec
from bench import engines
from bench.harness import Side
from mixprec._accelerate import overrides

# Far longer than OpenMP's threads spin after their work.
SPIN_SECONDS = 0.02


@contextlib.contextmanager
def _without_overrides() -> Iterator[None]:
    if overrides.KERNELS.is_installed():
        raise RuntimeError("accelerate()'s overrides are still in place, and would slow stock")
    yield


@contextlib.contextmanager
def _in_own_threads() -> Iterator[None]:
    """For a peer with a thread pool of its own, which must not share cores with torch's."""
    time.sleep(SPIN_SECONDS)
    yield
    time.sleep(SPIN_SECONDS)


class Tool(NamedTuple):
    # Takes a model in `dtype`, which it may change, and example inputs. Returns what to call.
    prepare: Callable[..., Any] = lambda model, *inputs: model
    dtype: torch.dtype = torch.float32  # Of weights and inputs.
    autocast: bool = False
    frozen: bool = False  # With weights that cannot be trained.
    around: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    state_bits: int | None = None  # Of the optimizer, if it gets master weights.

    def load(self, model: nn.Module, *inputs: Tensor) -> tuple[Any, list[Tensor]]:
        cast = [x.to(self.dtype) if x.is_floating_point() else x for x in inputs]
        return self.prepare(model.to(self.dtype), *cast), cast

    def optimizer(self, model: nn.Module, make: Callable[..., Any]) -> torch.optim.Optimizer:
        optimizer = make([x for x in model.parameters() if x.requires_grad])
        if self.state_bits is not None:
            mixprec.master_weights(model, optimizer, state_bits=self.state_bits)
        return optimizer

    def forward(self, call: Callable[..., Any]) -> Callable[..., Any]:
        return torch.autocast("cpu", torch.bfloat16)(call) if self.autocast else call

    def side(self, call: Callable[[], object], training: bool = False) -> Side:
        @contextlib.contextmanager
        def around() -> Iterator[None]:
            with self.around(), torch.set_grad_enabled(training):
                yield

        return Side(call, around)


def _converted(precision: str, dtype: torch.dtype = torch.float32, **recipe: Any) -> Tool:
    return Tool(lambda model, *_: mixprec.convert(model, precision, **recipe), dtype)


def _quantized(precision: str, activations: str | None) -> Tool:
    def prepare(model: nn.Module, *inputs: Tensor) -> nn.Module:
        calibration = None
        if activations == "static":
            with mixprec.calibrate(model) as calibration, torch.no_grad():
                model(*inputs)
        return mixprec.quantize(model, precision, activations, calibration)

    return Tool(prepare, frozen=True)


def _compiled(tool: Tool) -> Tool:
    return tool._replace(prepare=lambda *given: mixprec.compile(tool.prepare(*given), logits=False))


def _accelerated() -> contextlib.AbstractContextManager:
    return mixprec.accelerate(force=True)


def _quantize_dynamic(model: nn.Module, *_: Tensor) -> nn.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated.
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(model), inplace=True)[0]


@torch.no_grad()
def _q4_0_rounding(model: nn.Module, *_: Tensor) -> nn.Module:
    """llama.cpp's rule, simulated in fp32 on the layers that int4 takes."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    for layer in model.modules():
        is_transposed = type(layer).__name__ == "Conv1D"
        if (is_transposed or isinstance(layer, nn.Linear)) and layer is not head:
            for group in (layer.weight.t() if is_transposed else layer.weight).split(32, 1):
                step = group.gather(1, group.abs().argmax(1, keepdim=True)) / -8
                codes = (group / step).nan_to_num().add(8.5).floor().clamp(max=15)
                group.copy_((codes - 8) * step.half())
    return model


def _torchao(model: nn.Module, *_: Tensor) -> nn.Module:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(nn.Sequential(model), Int8DynamicActivationInt8WeightConfig())
    return model


def _onnxruntime(layer: nn.Module, *_: Tensor) -> Callable[[Tensor], Tensor]:
    """The fused operator of its dynamic quantization, with `reduce_range`'s 7-bit weights."""
    from onnx import TensorProto, helper, numpy_helper

    if not isinstance(layer, nn.Linear):
        raise SystemExit("error: the onnxruntime peer runs only a single Linear")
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
        [numpy_helper.from_array(x.detach().numpy(), name) for name, x in constants.items()],
    )
    domains = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=domains, ir_version=8)
    session = engines.onnx_session(model.SerializeToString())
    return lambda input: torch.from_numpy(session.run(None, {"x": input.numpy()})[0])


TOOLS = {
    "bf16": _converted("bf16"),
    "bf16-tensors": _converted("bf16", torch.bfloat16),
    "fp16": _converted("fp16"),
    "fp8": _converted("fp8"),
    "fp8-tensors": _converted("fp8", torch.bfloat16),
    "fp8-delayed": _converted("fp8", recipe=mixprec.DelayedScaling()),
    "fp8-delayed-tensors": _converted("fp8", torch.bfloat16, recipe=mixprec.DelayedScaling()),
    "fp8-block": _converted("fp8", recipe=mixprec.BlockScaling()),
    "fp8-block-tensors": _converted("fp8", torch.bfloat16, recipe=mixprec.BlockScaling()),
    "int8-training": _converted("int8"),
    "accelerate": Tool(autocast=True, around=_accelerated),
    "accelerate-tensors": Tool(dtype=torch.bfloat16, around=_accelerated),
    "int8": _quantized("int8", "dynamic"),
    "int8-per-row": _quantized("int8", "per_row"),
    "int8-static": _quantized("int8", "static"),
    "int8-weights": _quantized("int8", None),
    "int4": _quantized("int4", "dynamic"),
    "int4-weights": _quantized("int4", None),
    "fp8-frozen": _quantized("fp8", "dynamic"),
    "stock-fp32": Tool(around=_without_overrides),
    "stock-bf16": Tool(dtype=torch.bfloat16, around=_without_overrides),
    "stock-autocast": Tool(autocast=True, around=_without_overrides),
    "quantize_dynamic": Tool(_quantize_dynamic, frozen=True),
    "q4_0-rounding": Tool(_q4_0_rounding, frozen=True),
    "torchao": Tool(_torchao, frozen=True),
    "onnxruntime": Tool(_onnxruntime, frozen=True, around=_in_own_threads),
}
TOOLS |= {
    f"{name}-compiled": _compiled(TOOLS[name])
    for name in ("bf16", "bf16-tensors", "fp8", "int8", "int4", "int8-training")
}
TOOLS |= {
    f"{name}-8-bit-state": TOOLS[f"{name}-compiled"]._replace(state_bits=8)
    for name in ("bf16", "fp8", "int8-training")
}
TRAINABLE = [name for name, tool in TOOLS.items() if not tool.frozen]
# Each of these runs one kind of whole model.
ENCODER_PEERS = {
    "onnxruntime": Tool(engines.onnxruntime_encoder, frozen=True, around=_in_own_threads),
    "openvino": Tool(engines.openvino_encoder, frozen=True, around=_in_own_threads),
}
GENERATOR_PEERS = {
    name: Tool(partial(engines.llama_cpp_generator, kind), frozen=True, around=_in_own_threads)
    for name, kind in {"llama.cpp": "Q8_0", "llama.cpp-q4_0": "Q4_0"}.items()
}
