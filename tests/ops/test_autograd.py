"""What backward keeps, and the operators under PyTorch's transforms and modes."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import mixprec
from support.linear import (
    HYBRID,
    OPERATORS,
    forward_and_backward,
    gaussian_problem,
    integer_problem,
    small_integers,
)
from support.rounding import E4M3, FORMATS
from support.same import assert_same
from support.training import saved_tensors

mp = torch.ops.mp
every_operator = pytest.mark.parametrize("operator", OPERATORS, ids=str)


@every_operator
def test_backward_keeps_the_narrow_input_and_no_copy_of_the_weight(operator):
    input, weight, bias, _ = (t.requires_grad_() for t in gaussian_problem(64, 96, 80))
    _, saved = saved_tensors(lambda: operator(input, weight, bias))
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    assert sizes.pop(weight.data_ptr()) == weight.nbytes
    room_for_scales = 64
    narrow = input.numel() * operator.operand_format.itemsize
    assert narrow <= sum(sizes.values()) <= narrow + room_for_scales


@every_operator
@pytest.mark.parametrize("needed", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_only_needed_gradients_are_computed(operator, needed):
    *operands, gradient = integer_problem(6, 9, 5)
    expected = forward_and_backward(F.linear, *operands, gradient)[1:]
    output = operator(*map(torch.Tensor.requires_grad_, operands, needed))
    with mixprec._ops.recording() as products:
        output.backward(gradient)
    assert len(products) == sum(needed[:2])
    for operand, stock in zip(operands, expected, strict=True):
        assert_same(operand.grad, stock if operand.requires_grad else None)


@every_operator
def test_a_weight_edited_before_backward_is_an_error(operator):
    input, weight, _, gradient = gaussian_problem(6, 9, 5)
    output = operator(input.requires_grad_(), weight)
    weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward(gradient)


@every_operator
def test_the_output_may_be_edited_in_place_and_the_graph_reused(operator):
    def run(linear):
        torch.manual_seed(0)
        input = small_integers(2, 3, 9).requires_grad_()
        total = linear(input, small_integers(5, 9)).relu_().sum() * 7
        total.backward(retain_graph=True)
        total.backward()
        return input.grad

    assert_same(run(operator), run(F.linear))


@every_operator
def test_double_backward(operator):
    input, weight, bias, gradient = (t.requires_grad_() for t in integer_problem(6, 9, 5))
    directions = integer_problem(6, 9, 5)[:3]

    def second_order(linear):
        leaves = input, weight, bias
        first = torch.autograd.grad(linear(*leaves), leaves, gradient, create_graph=True)
        return torch.autograd.grad(first, (input, weight, gradient), directions)

    assert_same(second_order(operator), second_order(F.linear))


@every_operator
def test_func_grad(operator):
    *operands, gradient = gaussian_problem(6, 9, 5)
    actual = torch.func.grad(lambda *args: (operator(*args) * gradient).sum(), (0, 1, 2))(*operands)
    expected = forward_and_backward(operator, *operands, gradient)[1:]
    assert_same(actual[:2], expected[:2])
    torch.testing.assert_close(actual[2], expected[2])  # Stock sums it, in another order.


@every_operator
@pytest.mark.parametrize("in_dims", [(0, None, None), (1, None, None), (None, 0, 0), (0, 2, None)])
def test_vmap_matches_a_loop(operator, in_dims):
    samples = [gaussian_problem(6, 9, 5)[:3] for _ in range(3)]
    samples = [
        [s[i] if in_dims[i] is not None else samples[0][i] for i in range(3)] for s in samples
    ]
    batched = [
        column[0] if dim is None else torch.stack(column, dim)
        for column, dim in zip(zip(*samples, strict=True), in_dims, strict=True)
    ]
    expected = torch.stack([operator(*sample) for sample in samples])
    torch.testing.assert_close(torch.func.vmap(operator, in_dims)(*batched), expected)


@every_operator
def test_per_sample_gradients(operator):
    input, weight, _, gradient = gaussian_problem(6, 9, 5)
    grad = torch.func.grad(lambda w, x, g: (operator(x, w) * g).sum())
    expected = torch.stack([grad(weight, x, g) for x, g in zip(input, gradient, strict=True)])
    actual = torch.func.vmap(grad, (None, 0, 0))(weight, input, gradient)
    torch.testing.assert_close(actual, expected)


@every_operator
def test_forward_mode(operator):
    primals, tangents = (tuple(integer_problem(6, 9, 5)[:3]) for _ in range(2))
    expected = torch.func.jvp(F.linear, primals, tangents)
    assert_same(torch.func.jvp(operator, primals, tangents), expected)
    with forward_ad.dual_level():
        output = operator(*map(forward_ad.make_dual, primals, tangents))
        assert_same(tuple(forward_ad.unpack_dual(output)), expected)


@every_operator
def test_meta_tensors(operator):
    shapes = (2, 3, 9), (5, 9), (5,), (2, 3, 5)
    problem = [torch.empty(shape, device="meta", dtype=torch.bfloat16) for shape in shapes]
    actual = forward_and_backward(operator, *problem)
    assert_same(actual, forward_and_backward(F.linear, *problem))


@every_operator
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(operator, mode):
    operands = [t.requires_grad_() for t in gaussian_problem(70, 67, 53)[:3]]
    with mode():
        output = operator(*operands)
    assert not output.requires_grad
    assert_same(output, operator(*operands))


@every_operator
def test_torch_autocast_changes_nothing(operator):
    problem = gaussian_problem(6, 9, 5)
    with torch.autocast("cpu", torch.bfloat16):
        actual = forward_and_backward(operator, *problem)
    assert_same(actual, forward_and_backward(operator, *problem))


@every_operator
def test_compiles_as_one_graph(operator):
    torch.compiler.reset()
    op = operator.op
    compiled = torch.compile(lambda x, w, b: op(x, w, b), fullgraph=True, backend="aot_eager")
    for rows in (6, 70):
        problem = gaussian_problem(rows, 67, 53)
        expected = forward_and_backward(operator, *problem)
        torch.testing.assert_close(forward_and_backward(compiled, *problem), expected)


@every_operator
@pytest.mark.parametrize("requires_grad", [False, True])
def test_opcheck_linear(operator, requires_grad):
    operands = torch.randn(3, 2, 9).transpose(0, 1), torch.randn(5, 9).bfloat16(), torch.randn(5)
    operands = tuple(tensor.requires_grad_(requires_grad) for tensor in operands)
    torch.library.opcheck(operator.op.default, operands, operator.options)


def test_opcheck_linear_with_scales():
    input, weight, _, _ = (t.requires_grad_() for t in gaussian_problem(6, 9, 5))
    scales = torch.tensor(0.5), torch.tensor([0.1])
    torch.library.opcheck(HYBRID.op.default, (input, weight, None, *scales, "e5m2"))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_opcheck_casts(requires_grad):
    input, scale = torch.randn(9, 4).T.requires_grad_(requires_grad), torch.tensor(0.5)
    stored = input.detach().half().requires_grad_(requires_grad)
    torch.library.opcheck(mp.encode.default, (input, torch.bfloat16, scale))
    torch.library.opcheck(mp.encode.default, (input.detach(), E4M3))
    torch.library.opcheck(mp.decode.default, (stored, torch.float32, scale))
    torch.library.opcheck(mp.amax.default, (input,))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_casts_of_meta_tensors(dtype):
    input = torch.randn(4, 9)
    stored, amax = mp.encode(input.to("meta"), dtype)
    assert_same((stored, amax), [tensor.to("meta") for tensor in mp.encode(input, dtype)])
    assert_same(mp.decode(stored, torch.float32), input.to("meta"))
