"""Random formulas and graphs against float64, and programs that are malformed."""

import contextlib
import operator
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from mixprec import _C
from support.compiled import compiled, run_fused
from support.programs import run_program

# By mp_function.
FUNCTIONS = {
    0: operator.add,
    1: operator.sub,
    2: operator.mul,
    4: torch.maximum,
    5: torch.minimum,
    7: torch.sigmoid,
    8: torch.tanh,
    9: F.silu,
    10: F.gelu,
    11: lambda x: F.gelu(x, approximate="tanh"),
}
DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16]


def strided(rng, sizes, dtype, may_broadcast):
    """With its dimensions in any order, and with gaps."""
    order = rng.sample(range(len(sizes)), len(sizes))
    own = [1 if may_broadcast and rng.random() < 0.3 else size for size in sizes]
    steps = [rng.choice([1, 1, 1, 2]) for _ in sizes]
    tensor = torch.randn([own[dim] * steps[dim] + rng.randrange(2) for dim in order]).to(dtype)
    tensor = tensor.permute([order.index(dim) for dim in range(len(sizes))])
    return tensor[
        tuple(slice(0, n * step, step) for n, step in zip(own, steps, strict=True))
    ].expand(sizes)


def random_formula(rng, operands, depth):
    """Its terms and its value."""
    if depth == 0 or rng.random() < 0.15:
        at = rng.randrange(len(operands) + 1)
        is_constant = at == len(operands)
        return (
            ([(2, 0, 0.75)], torch.tensor(0.75).double())
            if is_constant
            else ([(0, at, 0.0)], operands[at].double())
        )
    index = rng.choice(list(FUNCTIONS))
    terms, values = zip(
        *(random_formula(rng, operands, depth - 1) for _ in range(1 + (index < 6))), strict=True
    )
    return [term for each in terms for term in each] + [(3, index, 0.0)], FUNCTIONS[index](*values)


@settings(max_examples=150)
@given(seed=st.integers(0, 1 << 30))
def test_formulas_on_any_strides(backend, seed):
    rng = random.Random(seed)
    sizes = rng.choice([(), (1,), (37,), (5, 1100), (70, 3, 17), (2, 1, 300, 64), (3, 4, 2, 5, 6)])
    operands = [strided(rng, sizes, rng.choice([*DTYPES, torch.int8]), True) for _ in range(3)]
    result = strided(rng, sizes, rng.choice(DTYPES), False)
    terms, expected = random_formula(rng, operands, rng.randrange(5))
    run_program(
        [*operands, result], [_C.pointwise_instruction((3, [0, 1, 2], terms))], rng.choice([1, 3])
    )
    tolerance = 1e-5 + torch.finfo(result.dtype).eps
    torch.testing.assert_close(result.double(), expected.expand(sizes), rtol=tolerance, atol=1e-4)


def rotated(x):
    return torch.cat((-x[..., 12:], x[..., :12]), -1)


def written(x, y):
    x = x * 1
    x += y
    return F.relu(x, inplace=True)


def shared_write(x, y):
    z = x * 1
    view = z[..., :5]
    z.mul_(y)
    return torch.cat([view, z[..., 5:]], -1)


# Each takes two [batch, length, 24] values, a [24, 24] weight and a vector.
MOVES = [
    lambda x, y, w, b: F.linear(x, w, b),
    lambda x, y, w, b: F.linear(x.transpose(0, 1), w.t()).transpose(0, 1),
    lambda x, y, w, b: F.silu(F.linear(x, w)) * F.linear(x, w.t(), b),
    lambda x, y, w, b: F.layer_norm(x + y, (24,), b, w[:, 3]),
    lambda x, y, w, b: b * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2)),
    lambda x, y, w, b: F.conv1d(x.mT, w[:, :, None].expand(-1, -1, 3), b, padding=1).mT / 2,
    lambda x, y, w, b: x * y[:1] + rotated(x) * b,
    lambda x, y, w, b: rotated(x) - rotated(y),
    lambda x, y, w, b: torch.cat([x[:1] * 2, y[1:]]),
    lambda x, y, w, b: 0.5 * x * (1 + torch.erf(x / 2**0.5)),
    lambda x, y, w, b: (1 - x.clamp(-1, 2)) * y[..., :1],
    lambda x, y, w, b: x.mT.contiguous().mT.sin() + y.cumsum(1) / 4,
    lambda x, y, w, b: x.transpose(0, 1).reshape(x.shape),
    lambda x, y, w, b: F.scaled_dot_product_attention(x, y, y),
    lambda x, y, w, b: F.dropout(x, 0.5, False).clone(),
    lambda x, y, w, b: written(x, y),
    lambda x, y, w, b: shared_write(x, y),
]


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(seed):
    rng = random.Random(seed)
    moves = [
        (rng.choice(MOVES), max(at - rng.choice([0, 0, 0, 1]), 0), rng.randint(0, at))
        for at in range(7)
    ]

    def function(x, w, b):
        values = [F.linear(x, w)]
        for move, first, second in moves:
            values.append(move(values[first], values[second], w, b))
        return values[-1], values[seed % 7]

    model, w, b = compiled(function), torch.randn(24, 24) / 5, torch.randn(24)
    for batch, length in (2, 5), (3, 40):
        inputs = torch.randn(batch, length, 24), w, b
        results, fused, _ = run_fused(model, *inputs)
        assert fused
        for result, exact, eager in zip(
            results, function(*(x.double() for x in inputs)), function(*inputs), strict=True
        ):
            torch.testing.assert_close(
                result.double(), exact, rtol=1e-3, atol=1e-4 * exact.abs().max()
            )
            assert result.stride() == eager.stride()


@given(
    views=st.lists(
        st.tuples(
            st.integers(0, 3),
            st.sampled_from([0, 0, 0, 1, 5, 7]),
            st.integers(-2, 2),
            st.lists(
                st.tuples(st.integers(-2, 4), st.sampled_from([0, 1, 1, 4, 1 << 47])), max_size=4
            ),
        ),
        min_size=4,
        max_size=4,
    ),
    kind=st.integers(0, 4),
)
@settings(max_examples=300)
def test_no_program_leaves_its_tensors(views, kind):
    memory = torch.zeros(3, 64)
    references = [
        (0, 0, 0, [64], [1]),
        *((*start, [n for n, _ in dims], [s for _, s in dims]) for *start, dims in views),
    ]
    formula = 1, [2], [(1, 0, 0.0), (0, 0, 0.0), (3, 0, 0.0)]
    instruction = [
        lambda: _C.pointwise_instruction((1, [2], [(0, 0, 0.0)])),
        lambda: _C.norm_instruction(3, True, 1.0, (0, (2, 1.0, -1, 0, 0)), formula),
        lambda: _C.layer_instruction(3, 4, None, None, None, 0, False, None, formula),
        lambda: _C.lookup_instruction(2, 3, 1),
        lambda: _C.attention_instruction(2, 3, 4, 1, None, 1.0, 0.0, False, 0, False),
    ][kind]()
    tensor = torch.from_numpy(memory.numpy()[1])  # Its storage ends with the row.
    tensor.fill_(1)
    with contextlib.suppress(ValueError, IndexError, RuntimeError):
        _C.Program(1, 0, references, [instruction]).run(
            [3], (tensor,), torch.empty(0), False, 2, None
        )
    assert not memory[0].any() and not memory[2].any()


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([], "one value"),
        ([(3, 0, 0.0)], "too few"),
        ([(0, 1, 0.0)], "lacks an operand"),
        ([(1, 0, 0.0)], "producer"),
        ([(2, 0, 0.0)] * 7, "too many"),
        ([(2, 0, 0.0), (3, 99, 0.0)], "unknown"),
        ([(2, 0, 0.0), (3, -1, 0.0)], "unknown"),
    ],
)
def test_a_malformed_formula_is_refused(terms, message):
    with pytest.raises(ValueError, match=message):
        _C.pointwise_instruction((0, [0], terms))
