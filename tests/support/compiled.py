"""Compiles a function, and says what ran."""

import warnings

import torch
from torch import nn

import mixprec
from mixprec._compile.timing import timed_parts


class Wrapped(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*inputs)


def compiled(function):
    return mixprec.compile(Wrapped(function).eval())


def run_fused(model, *args, **kwargs):
    """The result, the steps of its programs, and the calls in stock. It must be one graph."""
    with torch.no_grad(), timed_parts() as parts, warnings.catch_warnings():
        warnings.filterwarnings("error", "the compiled")
        result = model(*args, **kwargs)
    fused = [part.name for part in parts if part.reason is None]
    return result, fused, [part.name for part in parts if part.reason is not None]
