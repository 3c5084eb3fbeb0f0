"""What ``selftest`` runs for one backend. Each step is announced first, in case it crashes."""

import contextlib
import itertools
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from mixprec import _C
from mixprec._autocast import exact
from mixprec._core.backends import set_backend
from mixprec.nn._conversion.convert import convert

STEP, FAILURE, DONE = "mixprec step: ", "mixprec failure: ", "done"

# The formats of the forward operands and of the gradient.
FORMATS = {
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "fp8": (torch.float8_e4m3fn, torch.float8_e5m2),
}
# M, K, N: few rows, few columns, small, several blocks of K, and a K that threads share.
SHAPES = [(1, 300, 70), (50, 200, 3), (17, 33, 19), (130, 1100, 150), (48, 4200, 50)]
FLOAT_TOLERANCE, BLOCK_INTEGER_TOLERANCE = 1e-5, 1e-3


def _operand(rows: int, cols: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Random values, and the float64 ones that they round to."""
    values = torch.randn(rows, cols).clamp(-3, 3)
    if dtype.itemsize > 1:
        return values, values.to(dtype).double()
    values[0, 0] = 3.5  # a power of two times either format's maximum, so scaling is exact
    scale = 3.5 / torch.finfo(dtype).max
    return values, (values / scale).to(dtype).double() * scale


def _linear_errors(precision: str, m: int, k: int, n: int) -> Iterator[tuple[str, float]]:
    forward_format, gradient_format = FORMATS[precision]
    input, x = _operand(m, k, forward_format)
    weight, w = _operand(n, k, forward_format)
    gradient, g = _operand(m, n, gradient_format)
    layer = torch.nn.Linear(k, n)
    layer.weight.data = weight
    output = convert(layer, precision)(input.requires_grad_())
    gradients = torch.autograd.grad(output, (input, layer.weight), gradient)
    for what, actual, expected in [
        ("output", output.detach(), x @ w.T + layer.bias.detach().double()),
        ("input gradient", gradients[0], g @ w),
        ("weight gradient", gradients[1], g.T @ x),
    ]:
        yield what, float((actual - expected).norm() / expected.norm())


def check_operators() -> Iterator[str]:
    torch.manual_seed(0)
    for precision, (m, k, n), is_exact in itertools.product(FORMATS, SHAPES, (False, True)):
        step = f"{precision} Linear, {m} x {k} x {n} (M, K, N){', exact' if is_exact else ''}"
        print(STEP + step, flush=True)
        tolerance = FLOAT_TOLERANCE if is_exact else BLOCK_INTEGER_TOLERANCE
        with exact() if is_exact else contextlib.nullcontext():
            errors = list(_linear_errors(precision, m, k, n))
        for what, error in errors:
            if not error <= tolerance:
                yield f"{step}: the {what} is {error:.1e} from float64, over {tolerance:.0e}"


def check(backend: str) -> Iterator[str]:
    """Yields the failures."""
    sound = True
    for entry in _C.own_entries(backend):
        print(STEP + entry, flush=True)
        for failure in _C.verify_entry(backend, entry, True):
            sound = False
            yield failure
    if sound:
        print(STEP + "self-check", flush=True)
        set_backend(backend)
        yield from check_operators()
    print(STEP + DONE, flush=True)


if __name__ == "__main__":
    for failure in check(sys.argv[1]):
        print(FAILURE + failure, flush=True)
