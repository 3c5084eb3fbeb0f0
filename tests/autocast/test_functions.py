import copy
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mixprec
from layers.common import E5M2, PRECISIONS, batch, dense, precision_used, rounded, to_fp8
from mixprec._ops import recording
from support.contract import relative_error
from support.same import assert_same

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float32}

# A function of two operands that are rounded and one that is not, and the three shapes.
CALLS = {
    "linear": (lambda a, b, c: F.linear(a, weight=b, bias=c), (2, 5, 9), (4, 9), (4,)),
    "operator": (lambda a, b, c: a @ b, (2, 1, 5, 9), (3, 9, 4), ()),
    "reflected": (lambda a, b, c: b.__rmatmul__(a), (5, 9), (9, 4), ()),
    "linalg": (lambda a, b, c: torch.linalg.matmul(a, b), (9,), (3, 9, 4), ()),
    "mm": (lambda a, b, c: torch.mm(mat2=b, input=a), (5, 9), (9, 4), ()),
    "bmm": (lambda a, b, c: a.bmm(b), (2, 5, 9), (2, 9, 4), ()),
    "mv": (lambda a, b, c: torch.mv(a, vec=b), (5, 9), (9,), ()),
    "dot": (lambda a, b, c: a.dot(b), (9,), (9,), ()),
    "addmm": (lambda a, b, c: torch.addmm(c, mat2=b, mat1=a), (5, 9), (9, 4), (4,)),
    "baddbmm": (lambda a, b, c: c.baddbmm(a, b, beta=-2, alpha=0.5), (2, 5, 9), (2, 9, 4), (5, 1)),
    "addbmm": (lambda a, b, c: torch.addbmm(c, a, b), (2, 5, 9), (2, 9, 4), (5, 4)),
    "addmv": (lambda a, b, c: torch.addmv(c * math.nan, a, b, beta=0), (5, 9), (9,), (5,)),
    "einsum": (lambda a, b, c: torch.einsum("...ik,jk->j...i", a, b), (2, 5, 9), (4, 9), ()),
    "tensordot": (lambda a, b, c: torch.tensordot(a, b, ([0, -1], [1, 0])), (3, 5, 4), (4, 3), ()),
    "conv1d": (lambda a, b, c: F.conv1d(a, b, c, padding="same"), (2, 3, 9), (4, 3, 3), (4,)),
    "conv2d": (lambda a, b, c: F.conv2d(a, b, c, 2, 1, 1, 2), (2, 4, 7, 6), (6, 2, 3, 3), (6,)),
    "conv3d": (lambda a, b, c: F.conv3d(a, b, dilation=2), (2, 4, 5, 5), (3, 2, 2, 2, 2), ()),
    "transposed": (
        lambda a, b, c: F.conv_transpose2d(a, b, c, 2, 1, 1),
        (2, 3, 4, 5),
        (3, 2, 3, 3),
        (2,),
    ),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", CALLS)
def test_products_and_their_gradients(name, precision):
    function, *shapes = CALLS[name]
    a, b, c = (torch.randn(shape, requires_grad=True) for shape in shapes)
    with mixprec.autocast(precision), recording() as products:
        result = function(a, b, c)
    wide = [rounded(x, precision).requires_grad_() for x in (a, b)]
    reference = function(*wide, c.double())
    assert products
    assert result.dtype == DTYPES[precision]
    assert relative_error(result, reference.to(result.dtype)) < 1e-4

    gradient = torch.randn_like(result)
    seen = (
        to_fp8(gradient.reshape(-1), E5M2).view(gradient.shape)
        if precision == "fp8"
        else gradient.double()
    )
    expected = torch.autograd.grad(reference, wide, seen)
    for ours, theirs in zip(torch.autograd.grad(result, (a, b), gradient), expected, strict=True):
        assert ours.dtype == torch.float32
        assert relative_error(ours, theirs) < 1e-4


def test_the_bias_is_not_rounded_and_operands_may_differ_in_dtype():
    one, bias = torch.ones(1, 1), torch.tensor([-1.001])
    with mixprec.autocast("bf16"):
        results = F.linear(one.half(), one, bias), torch.addmm(bias[None], one, one.bfloat16())
    assert [float(x) for x in results] == pytest.approx([-0.001] * 2, rel=0.01)


@given(st.lists(st.text("abcd", max_size=4), min_size=2, max_size=3), st.data())
def test_any_einsum(terms, data):
    letters = data.draw(st.permutations(sorted(set("".join(terms)))))
    ending = data.draw(st.sampled_from(["", *("->..." + "".join(letters[:n]) for n in range(4))]))
    operands = []
    for term in terms:
        sizes = {x: data.draw(st.sampled_from([1, n, n, n])) for n, x in enumerate("abcd", 2)}
        leading = data.draw(st.sampled_from([(), (2,), (3, 1)]))
        # Products of these are exact in fp16.
        operands.append(torch.randint(-1, 2, (*leading, *map(sizes.get, term))).float())
    equation = ", ".join("..." + term for term in terms) + ending
    with mixprec.autocast("fp16"):
        result = torch.einsum(equation, operands)
    assert_same(result.float(), torch.einsum(equation, *operands))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.einsum("ij,jk->iz", x, x.T),
        lambda x: torch.einsum("ij,jk", x, x),
        lambda x: torch.einsum("i,jk", x, x),
        lambda x: torch.tensordot(x, x, 3),
        lambda x: torch.mm(x[None], x.T),
        lambda x: torch.addmm(x[None, :, :6], x, x.T),
        lambda x: F.linear(x, x.T),
        lambda x: F.conv2d(x[None], x[None]),
        lambda x: F.scaled_dot_product_attention(x, x.T, x),
    ],
)
def test_what_stock_refuses_is_refused(call):
    with pytest.raises(RuntimeError):
        call(batch())
    with mixprec.autocast("fp8"), pytest.raises(RuntimeError):
        call(batch())


def test_other_kinds_of_call_are_left_to_stock():
    x, whole = batch(), torch.ones(3, 3, dtype=torch.long)
    positions = torch.arange(1000.0)[None]

    def calls():
        out = torch.mm(x, x.T, out=torch.empty(0))
        return (
            out,
            whole @ whole,
            x.double() @ x.double().T,
            x.to_sparse() @ x.T,
            x[:, :1] @ positions,
        )

    with mixprec.autocast("fp8"):
        results = calls()
    assert_same(results, calls())


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "mask, length", [(None, 9), ("causal", 9), ("bool", 9), ("float", 9), ("bool", 512)]
)
def test_attention(precision, mask, length):
    heads = [torch.randn(1, n, length, 8, requires_grad=True) for n in (4, 2, 2)]
    scores = torch.randn(length, length)
    scores[1] = -math.inf
    given = {"bool": scores > -1, "float": scores}.get(mask)

    def attend():
        return F.scaled_dot_product_attention(
            *heads, given, is_causal=mask == "causal", scale=0.2, enable_gqa=True
        )

    with mixprec.autocast(precision), recording() as products:
        result = attend()
    assert [product.reason for product in products] == ["attention, block by block"]
    assert result.dtype == DTYPES[precision]
    outputs = [
        [y, *torch.autograd.grad(y.float().square().sum(), heads)] for y in (result, attend())
    ]
    for ours, theirs in zip(*outputs, strict=True):
        assert 0 < relative_error(ours, theirs) < 0.02


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("training", [True, False])
def test_a_stock_transformer_layer_leaves_its_fast_path(precision, training):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True).train(training)
    x = torch.randn(2, 5, 16)
    with torch.no_grad(), mixprec.autocast(precision), recording() as products:
        result = layer(x)
    assert len(products) == 5
    assert relative_error(result, layer(x)) < 0.05


@pytest.mark.parametrize("precision", PRECISIONS)
def test_stock_and_converted_layers_agree(precision):
    model = nn.Sequential(nn.Conv1d(6, 4, 3), nn.Linear(10, 3))
    with mixprec.autocast(precision):
        assert_same(model(batch()), mixprec.convert(copy.deepcopy(model), "fp16")(batch()))


def test_precedence_and_state_after_an_exception():
    layer = dense()

    def used():
        output = layer(batch())
        with mixprec.autocast(enabled=False):
            return precision_used(layer, batch(), output)

    with pytest.raises(KeyError), mixprec.autocast("fp8"):
        with mixprec.autocast("fp16"):
            assert used() == "fp16"
            with torch.autocast("cpu", enabled=False):
                assert used() == "fp8"
            with mixprec.autocast(enabled=False):
                assert used() == "stock"
        with pytest.raises(RuntimeError):
            layer(batch().T)
        assert used() == "fp8"
        raise KeyError
    assert used() == "stock"
    assert not torch.overrides.has_torch_function((batch(),))


def test_a_region_is_one_threads():
    layer, outputs = dense(), []
    with mixprec.autocast("fp8"):
        thread = threading.Thread(target=lambda: outputs.append(layer(batch())))
        thread.start()
        thread.join()
    assert_same(outputs, [layer(batch())])


def test_another_function_mode_inside_a_region():
    attention, x = mixprec.nn.MultiheadAttention(12, 2), batch()
    with mixprec.autocast("fp8"):
        expected = attention(x, x, x)
        with torch.device("cpu"):
            assert_same(attention(x, x, x), expected)
