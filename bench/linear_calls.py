"""The calls that the Linear benchmark times. Each pays for its own casts, scales and Python."""

import copy
import itertools
import math
from dataclasses import dataclass

import torch

import mixprec
from bench import machine
from mixprec._tools.commands.timing import Call

FEW_ROWS = 16
MAX_ROTATED_LAYERS = 1024


@dataclass(frozen=True)
class Workload:
    rows: int
    in_features: int
    out_features: int
    training: bool
    dtype: torch.dtype = torch.float32
    rotate: bool = True

    @property
    def operations(self) -> int:
        return (6 if self.training else 2) * self.rows * self.in_features * self.out_features

    def layers(self) -> list[torch.nn.Linear]:
        """One layer; for few rows, enough of them that the weights come from memory."""
        torch.manual_seed(0)
        layer = torch.nn.Linear(self.in_features, self.out_features, dtype=self.dtype)
        count = 1
        if self.rotate and self.rows <= FEW_ROWS:
            count = math.ceil(2 * machine.last_level_cache_bytes() / layer.weight.nbytes)
        return [layer] + [copy.deepcopy(layer) for _ in range(min(count, MAX_ROTATED_LAYERS) - 1)]

    def activations(self, features: int) -> torch.Tensor:
        return torch.randn(self.rows, features, dtype=self.dtype)


def convert(layer: torch.nn.Module, precision: str) -> torch.nn.Module:
    if precision == "fp8-delayed":
        return mixprec.convert(layer, "fp8", recipe=mixprec.DelayedScaling())
    if precision == "fp8-block":
        return mixprec.convert(layer, "fp8", recipe=mixprec.BlockScaling())
    return mixprec.convert(layer, precision)


def ours(work: Workload, precision: str) -> Call:
    layers = [convert(layer, precision) for layer in work.layers()]
    return _layer_call(work, layers, roll_scales=precision == "fp8-delayed")


def stock(work: Workload) -> Call:
    return _layer_call(work, work.layers())


def stock_autocast(work: Workload) -> Call:
    return _layer_call(work, work.layers(), autocast=True)


def _layer_call(work: Workload, layers: list, autocast=False, roll_scales=False) -> Call:
    rotation = itertools.cycle(layers)
    input = work.activations(work.in_features).requires_grad_(work.training)
    gradient = work.activations(work.out_features).to(torch.bfloat16 if autocast else work.dtype)

    def forward(layer: torch.nn.Module) -> torch.Tensor:
        if not autocast:
            return layer(input)
        with torch.autocast("cpu", torch.bfloat16):
            return layer(input)

    def infer() -> None:
        with torch.no_grad():
            forward(next(rotation))

    def train() -> None:
        layer = next(rotation)
        torch.autograd.grad(forward(layer), (input, layer.weight, layer.bias), gradient)
        if roll_scales:
            mixprec.update_scales(layer)

    return train if work.training else infer


def _to_fp8(tensor: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    scale = tensor.abs().amax() / torch.finfo(dtype).max
    return (tensor / scale).to(dtype), scale


def stock_scaled_mm(work: Workload) -> Call:
    """The products of an fp8 layer written out, since torch._scaled_mm has no gradient."""
    rotation = itertools.cycle(work.layers())
    input = work.activations(work.in_features)
    gradient = work.activations(work.out_features)

    def product(a, a_scale, b, b_scale, bias=None) -> torch.Tensor:
        return torch._scaled_mm(
            a.contiguous(), b.contiguous().t(), a_scale, b_scale, bias, out_dtype=torch.float32
        )

    @torch.no_grad()
    def call() -> None:
        layer = next(rotation)
        x, x_scale = _to_fp8(input, torch.float8_e4m3fn)
        w, w_scale = _to_fp8(layer.weight, torch.float8_e4m3fn)
        product(x, x_scale, w, w_scale, layer.bias)
        if work.training:
            g, g_scale = _to_fp8(gradient, torch.float8_e5m2)
            product(g, g_scale, w.t(), w_scale)
            product(g.t(), g_scale, x.t(), x_scale)
            gradient.sum(0)

    return call
