"""Thread counts, determinism and concurrent callers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from support import hostile, rounding
from support.linear import (
    BF16,
    HYBRID,
    OPERATORS,
    check_product,
    forward_and_backward,
    gaussian_problem,
    integer_problem,
)

SIZES = [(200, 530, 150), (2, 700, 900), (5, 30_000, 7), (900, 40, 9)]


@pytest.mark.parametrize("threads", range(1, 9))
def test_every_thread_count(backend, set_threads, threads):
    problems = [integer_problem(*sizes) for sizes in SIZES]
    expected = [forward_and_backward(F.linear, *problem) for problem in problems]
    partly_redone = hostile.operands(hostile.spike_in_one_row, 1e4, 200, 530, 150)
    set_threads(threads)
    for problem, stock in zip(problems, expected, strict=True):
        for operator in (BF16, HYBRID):
            assert all(map(torch.equal, forward_and_backward(operator, *problem), stock))
    check_product(BF16, "forward", *partly_redone)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_casts_on_several_threads(set_threads, threads):
    input = torch.randn(400_003)
    input[-1] = -100
    set_threads(threads)
    stored, amax = torch.ops.mp.encode(input, rounding.E4M3)
    rounding.assert_same_bits(stored, rounding.encode(input, rounding.E4M3))
    assert amax.item() == 100


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
@pytest.mark.parametrize("threads", [1, 3])
def test_the_same_call_gives_the_same_bits(backend, set_threads, operator, threads):
    set_threads(threads)
    problems = [gaussian_problem(*sizes) for sizes in SIZES]
    problems[0][:2] = hostile.operands(hostile.outlier_features, 50, *SIZES[0])
    first = [forward_and_backward(operator, *problem) for problem in problems]
    # Another order and other addresses, with NaN left behind in the scratch memory.
    for problem, expected in reversed(list(zip(problems, first, strict=True))):
        forward_and_backward(operator, *(tensor * torch.nan for tensor in problems[0]))
        again = forward_and_backward(operator, *(tensor.clone() for tensor in problem))
        assert all(map(torch.equal, again, expected))


def test_concurrent_callers_get_their_own_results(backend):
    problems = [integer_problem(1 + 13 * i, 600 - 31 * i, 50 + 7 * i) for i in range(16)]

    def run(index):
        return forward_and_backward(OPERATORS[index % 3], *problems[index % 16])

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(run, range(48)))
    for index, result in enumerate(results):
        assert all(map(torch.equal, result, forward_and_backward(F.linear, *problems[index % 16])))
