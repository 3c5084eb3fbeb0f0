"""Models whose `forward` is no plain function, so that it cannot be called with `self` in front."""

import functools

import torch
from torch import nn


class Plain(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32))


class Dispatching(Plain):
    @functools.singledispatchmethod
    def forward(self, input):
        return -super().forward(torch.as_tensor(input))

    @forward.register
    def _(self, input: torch.Tensor):
        return super().forward(input)


class Partial(Plain):
    def scaled(self, input, scale):
        return super().forward(input) * scale

    forward = functools.partialmethod(scaled, scale=2)


class Static(Plain):
    @staticmethod
    def forward(input):
        return input @ input.T


class Builtin(Plain):
    forward = torch.relu


ODD_FORWARDS = [Dispatching, Partial, Static, Builtin]
