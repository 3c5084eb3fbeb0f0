"""The numerical contract of a matrix product, as an assertion against float64."""

import math

import torch

WHOLE_TOLERANCE = 1e-3
ROW_TOLERANCE = 2.0**-7
FP32_ROUNDOFF = 2.0**-24
FP32_SMALLEST = 2.0**-149


def is_block_integer(product):
    return "_i16_" in product.kernel


def assert_product(actual, a, b, *, block_integer, bias=None, label="product"):
    """Check `actual` against a @ b.T + bias, where a and b are rounded operands in float64."""
    depth = a.shape[1]
    bias = torch.zeros(len(b), dtype=torch.float64) if bias is None else bias.detach().double()
    reference = a @ b.T + bias
    magnitude = a.abs() @ b.abs().T + bias.abs()
    assert actual.shape == reference.shape, label

    finite = reference.isfinite()
    wide = actual.detach().double()
    assert torch.equal(wide.isfinite(), finite), f"{label}: non-finite values are misplaced"
    wide, reference, magnitude = (t.where(finite, 0) for t in (wide, reference, magnitude))

    error = (wide - reference).abs()
    if actual.dtype != torch.float32:
        info = torch.finfo(actual.dtype)
        own_rounding = info.eps / 2 * wide.abs().clamp(min=info.smallest_normal)
        error = (error - own_rounding).clamp(min=0)
    underflow = (depth + 1) * FP32_SMALLEST

    if not block_integer:
        # The textbook bound for a sum in any order, with four more roundings for scales and bias.
        _assert_within(error, (depth + 4) * FP32_ROUNDOFF * magnitude + underflow, label)
        return
    # Where the sum cancels, allow what fp32 typically loses, which is far under its worst case.
    cancellation = math.sqrt(depth) * FP32_ROUNDOFF * magnitude + underflow
    # The contract speaks of the product, which a bias can cancel or dwarf.
    product = (reference - bias).where(finite, 0)
    for name, dim, tolerance in [
        ("whole result", None, WHOLE_TOLERANCE),
        ("row", 1, ROW_TOLERANCE),
        ("column", 0, ROW_TOLERANCE),
    ]:
        allowed = torch.maximum(tolerance * product.norm(dim=dim), cancellation.norm(dim=dim))
        _assert_within(error.norm(dim=dim), allowed, f"{label}, {name}")


def _assert_within(error, allowed, label):
    assert (error <= allowed).all(), (
        f"{label}: the error is {(error / allowed).max():.3g} times what the contract allows"
    )


def relative_error(actual, reference):
    actual, reference = actual.detach().double(), reference.detach().double()
    return float((actual - reference).norm() / reference.norm())
