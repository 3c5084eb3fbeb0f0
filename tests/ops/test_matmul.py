"""Batched products against stock in float64, on rounded operands."""

import pytest
import torch

from mixprec._ops import matmul
from support.bilinear import FORMATS, check_passes, passes
from support.linear import small_integers

mp = torch.ops.mp
SHAPES = [
    ((3, 5, 7), (3, 7, 4)),
    ((2, 3, 50, 40), (2, 3, 40, 49)),
    ((2, 1, 5, 7), (3, 7, 4)),
    ((5, 7), (2, 7, 4)),
    ((2, 5, 7), (7, 4)),
    ((7,), (2, 7, 4)),
    ((2, 5, 7), (7,)),
    ((7,), (7,)),
    ((4, 1, 200), (4, 200, 33)),
    ((4, 33, 1), (4, 1, 20)),
    ((0, 5, 7), (1, 7, 4)),
    ((2, 5, 0), (2, 0, 4)),
]


def ours(input, other, numerics):
    return matmul(input, other, numerics, torch.float32)


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_broadcast_shapes(backend, precision, shapes):
    check_passes(ours, torch.matmul, precision, *(torch.randn(shape) for shape in shapes))


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
@pytest.mark.parametrize("batch", [1, 2, 5])
def test_any_thread_count(threads, batch, set_threads):
    set_threads(threads)
    operands = small_integers(batch, 130, 90), small_integers(batch, 90, 170)
    check_passes(
        ours, torch.matmul, "bf16", *operands, lambda y: small_integers(*y.shape), exact=True
    )


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.mT,
        lambda x: x.transpose(1, 2),
        lambda x: x.permute(0, 2, 3, 1),
        lambda x: x.permute(3, 2, 1, 0),
        lambda x: x[:1].expand_as(x),
        lambda x: x.repeat(1, 1, 1, 2)[..., ::2],
    ],
)
def test_strided_operands(precision, view):
    operands = [view(torch.randn(9, 9, 9, 9)) for _ in range(2)]
    check_passes(ours, torch.matmul, precision, *operands)


@pytest.mark.parametrize("precision", FORMATS)
def test_the_public_operators(precision):
    operator = getattr(mp, f"{precision}_matmul")
    operands = small_integers(2, 1, 5, 7), small_integers(3, 7, 4), small_integers(2, 3, 5, 4)
    for result, expected in zip(
        *(passes(f, *operands) for f in (operator, torch.matmul)), strict=True
    ):
        assert torch.equal(result, expected)
    torch.library.opcheck(operator.default, tuple(x.requires_grad_() for x in operands[:2]))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((2, 5, 7), (2, 6, 4)), "inner sizes differ"),
        (((2, 5, 7), (3, 7, 4)), "do not broadcast"),
        (((), (3,)), "at least one dimension"),
    ],
)
def test_shapes_that_do_not_match(shapes, message):
    with pytest.raises(RuntimeError, match=message):
        mp.bf16_matmul(*(torch.randn(shape) for shape in shapes))


def test_an_empty_product_with_a_vast_batch():
    output = torch.ops.mp.bf16_matmul(torch.empty(2**40, 0, 4), torch.ones(1, 4, 4))
    assert output.shape == (2**40, 0, 4)
