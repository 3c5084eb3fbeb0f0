"""The Linear operators, and checks of their three products."""

from dataclasses import dataclass

import torch

import mixprec
from support.contract import FP32_ROUNDOFF, assert_product, is_block_integer
from support.rounding import E4M3, E5M2, rounded


@dataclass(frozen=True)
class Operator:
    """A Linear operator with the formats that it promises."""

    name: str
    operand_format: torch.dtype
    gradient_format: torch.dtype
    fp8_format: str | None = None

    def __str__(self):
        return self.fp8_format or self.name.removesuffix("_linear")

    @property
    def op(self):
        return getattr(torch.ops.mp, self.name)

    @property
    def options(self):
        return {"fp8_format": self.fp8_format} if self.fp8_format else {}

    def __call__(self, *operands, **scales):
        return self.op(*operands, **scales, **self.options)


BF16 = Operator("bf16_linear", torch.bfloat16, torch.bfloat16)
FP16 = Operator("fp16_linear", torch.float16, torch.float16)
HYBRID = Operator("fp8_linear", E4M3, E5M2, "hybrid")
ALL_E4M3 = Operator("fp8_linear", E4M3, E4M3, "e4m3")
ALL_E5M2 = Operator("fp8_linear", E5M2, E5M2, "e5m2")
OPERATORS = [BF16, FP16, HYBRID]
FP8_OPERATORS = [HYBRID, ALL_E4M3, ALL_E5M2]
PRODUCTS = ["forward", "input gradient", "weight gradient"]


def gaussian_problem(rows, in_features, out_features):
    """An input, a weight, a bias and an output gradient."""
    shapes = (rows, in_features), (out_features, in_features), (out_features,), (rows, out_features)
    return [torch.randn(shape) for shape in shapes]


def small_integers(*shape):
    """Values that every format holds exactly: an amax of 7 makes fp8 scales powers of two."""
    values = torch.randint(-7, 8, shape).float()
    values.view(-1)[:1] = 7
    return values


def integer_problem(*sizes):
    return [small_integers(*tensor.shape) for tensor in gaussian_problem(*sizes)]


def forward_and_backward(linear, input, weight, bias, gradient, **scales):
    """The output, then the gradients of input, weight and (if there is one) bias."""
    leaves = [t.detach().requires_grad_() for t in (input, weight, bias) if t is not None]
    output = linear(*leaves, **scales)
    return [output.detach(), *torch.autograd.grad(output, leaves, gradient)]


def check_training_step(operator, input, weight, bias, gradient, **scales):
    """Hold the output and all gradients to the contract. Returns the recorded products."""
    with mixprec._ops.recording() as products:
        results = forward_and_backward(operator, input, weight, bias, gradient, **scales)
    for result, like in zip(results, (gradient, input, weight, bias), strict=False):
        assert (result.shape, result.dtype) == (like.shape, like.dtype)

    x = rounded(input, operator.operand_format, scales.get("input_scale")).flatten(0, -2)
    w = rounded(weight, operator.operand_format, scales.get("weight_scale"))
    g = rounded(gradient, operator.gradient_format).flatten(0, -2)
    forward = {"block_integer": is_block_integer(products[0])}
    backward = {"block_integer": any(map(is_block_integer, products[1:]))}
    assert_product(results[0].flatten(0, -2), x, w, bias=bias, label="output", **forward)
    assert_product(results[1].flatten(0, -2), g, w.T, label="input gradient", **backward)
    assert_product(results[2], g.T, x.T, label="weight gradient", **backward)
    if bias is not None:
        unrounded = gradient.double().flatten(0, -2)
        allowed = (len(g) * FP32_ROUNDOFF) * unrounded.abs().sum(0)
        allowed += torch.finfo(bias.dtype).eps * unrounded.sum(0).abs()
        assert ((results[3].double() - unrounded.sum(0)).abs() <= allowed).all(), "bias gradient"
    return products


def multiply(operator, which, a, b):
    """Compute a @ b.T as one of PRODUCTS. Returns the result and its record."""
    if which == "forward":
        with mixprec._ops.recording() as products:
            result = operator(a, b)
    else:
        leaf = torch.zeros(len(a), len(b), requires_grad=True)
        if which == "input gradient":
            output, gradient = operator(leaf, b.T.contiguous()), a
        else:
            output, gradient = operator(b.T.contiguous(), leaf), a.T.contiguous()
        with mixprec._ops.recording() as products:
            (result,) = torch.autograd.grad(output, leaf, gradient)
    (product,) = products
    return result, product


def rounded_operands(operator, which, a, b):
    a_format = operator.operand_format if which == "forward" else operator.gradient_format
    return rounded(a, a_format), rounded(b, operator.operand_format)


def check_product(operator, which, a, b, label=""):
    """Hold a @ b.T, computed as one of PRODUCTS, to the contract. Returns its record."""
    result, product = multiply(operator, which, a, b)
    assert_product(
        result,
        *rounded_operands(operator, which, a, b),
        block_integer=is_block_integer(product),
        label=f"{label} {operator} {which} by {product}",
    )
    return product
