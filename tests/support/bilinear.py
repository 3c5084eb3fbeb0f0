"""Checks any layer that is linear in its input and in its weight against stock in float64."""

import torch

import mixprec
from mixprec._core.numerics import Numerics
from support.contract import FP32_ROUNDOFF, WHOLE_TOLERANCE, is_block_integer
from support.rounding import E4M3, E5M2, rounded

FORMATS = {
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "fp8": (E4M3, E5M2),
}


def passes(function, input, weight, gradient):
    """The output, and the gradients of input and weight."""
    leaves = [tensor.detach().requires_grad_() for tensor in (input, weight)]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, gradient)]


def check_passes(ours, stock, precision, input, weight, draw=torch.randn_like, exact=False):
    """`ours` takes input, weight and numerics. Returns the results and the recorded products."""
    operand_format, gradient_format = FORMATS[precision]
    gradient = draw(stock(input.float(), weight.float()))
    with mixprec._ops.recording() as products:
        results = passes(lambda x, w: ours(x, w, Numerics(precision)), input, weight, gradient)
    operands = [rounded(tensor, operand_format).contiguous() for tensor in (input, weight)]
    operands.append(rounded(gradient, gradient_format).contiguous())
    references = passes(stock, *operands)
    magnitudes = passes(stock, *(operand.abs() for operand in operands))
    terms = passes(stock, *(torch.ones_like(operand) for operand in operands))
    names = ("output", "input gradient", "weight gradient")
    for name, result, reference, magnitude, count in zip(
        names, results, references, magnitudes, terms, strict=True
    ):
        assert result.shape == reference.shape, name
        error = (result.double() - reference).abs()
        allowed = (count + 4) * FP32_ROUNDOFF * magnitude
        if result.dtype != torch.float32:
            info = torch.finfo(result.dtype)
            allowed += info.eps * reference.abs().clamp(min=info.smallest_normal)
        if exact:
            assert torch.equal(result, reference.to(result.dtype)), name
        elif any(map(is_block_integer, products)):
            assert error.norm() <= WHOLE_TOLERANCE * reference.norm() + allowed.norm(), name
        else:
            assert (error <= allowed).all(), name
    return results, products
