"""Models and oracles for the layer tests. The oracles use no mixprec code."""

import ml_dtypes
import numpy as np
import torch
from torch import nn

from support.contract import relative_error

PRECISIONS = ["bf16", "fp16", "fp8"]
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
HISTORY = "amax_history_v1"


class Tagged(nn.Linear):
    """A subclass that keeps the stock forward."""

    def tag(self):
        return "tagged"


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 5))


def dense(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(12, 7)


def batch(seed=1, rows=6, features=12):
    return torch.randn(rows, features, generator=torch.Generator().manual_seed(seed))


def to_fp8(tensor, dtype=E4M3, scale=None):
    values = tensor.detach().float().numpy()
    top = np.float32(ml_dtypes.finfo(dtype).max)
    scale = np.float32(np.abs(values).max() / top if scale is None else scale)
    stored = np.clip(values / scale, -top, top).astype(dtype)
    return torch.from_numpy(stored.astype(np.float64) * float(scale))


def rounded(tensor, precision):
    if precision == "fp8":
        return to_fp8(tensor)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "stock": torch.float32}[precision]
    return tensor.detach().to(dtype).double()


def oracle(layer, x, precision):
    return rounded(x, precision) @ rounded(layer.weight, precision).T + layer.bias.double()


def precision_used(layer, x, output=None):
    """Which rounding of the operands explains the layer's output."""
    output = layer(x) if output is None else output
    distances = {
        precision: relative_error(output, oracle(layer, x, precision).to(output.dtype))
        for precision in ["stock", *PRECISIONS]
    }
    best = min(distances, key=distances.get)
    assert distances[best] < 1e-3, distances
    return best


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(batch(step) * (1 + step % 3)).square().mean().backward()
        optimizer.step()
