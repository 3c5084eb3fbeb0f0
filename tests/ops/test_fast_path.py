"""A call that skips the dispatcher runs once, and unusual tensors take the other way."""

import pytest
import torch
from torch import nn

import mixprec
from mixprec import _C

LAYERS = {
    "converted": (mixprec.convert, _C, "linear_forward"),
    "int8": (mixprec.quantize, _C, "frozen_linear"),
    "fp8": (lambda model: mixprec.quantize(model, "fp8"), _C, "frozen_linear"),
}


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_kernels_error_is_raised_and_the_call_is_not_repeated(monkeypatch, kind, gradients):
    change, module, name = LAYERS[kind]
    model, attempts = change(nn.Sequential(nn.Linear(8, 8))), []

    def fail(*arguments):
        attempts.append(arguments)
        raise RuntimeError("not enough memory")

    monkeypatch.setattr(module, name, fail)
    with torch.set_grad_enabled(gradients), pytest.raises(RuntimeError, match="not enough memory"):
        model(torch.ones(2, 8))
    assert len(attempts) == 1


def left_by_torch_func(tensor):
    left = []
    torch.func.grad(lambda x: left.append(x * 1) or x.sum())(tensor)
    return left[0]


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    "disguise",
    [left_by_torch_func, lambda x: (-x)._neg_view(), lambda x: torch._efficientzerotensor(x.shape)],
    ids=["wrapper", "negated", "zero"],
)
def test_operands_whose_memory_is_not_their_values(disguise, position):
    operands = [torch.randint(-4, 5, shape).float() for shape in ((2, 8), (3, 8), (3,))]
    operands[position] = disguise(operands[position])
    input, weight, bias = (torch.zeros(x.shape).copy_(x) for x in operands)
    assert torch.equal(torch.ops.mp.bf16_linear(*operands), input @ weight.T + bias)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 4), lambda: nn.Conv1d(2, 4, 3)])
@torch.no_grad()
def test_a_quantized_layer_takes_an_input_without_memory(make, precision):
    model, input = mixprec.quantize(nn.Sequential(make()), precision), torch.randn(2, 8)
    assert torch.equal(model(left_by_torch_func(input)), model(input))
    assert torch.equal(model(torch._efficientzerotensor(2, 8)), model(torch.zeros(2, 8)))
