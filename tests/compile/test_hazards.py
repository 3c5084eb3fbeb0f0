"""Aliases, writes and broadcasts, which fusing and reordering must not change."""

import copy

import pytest
import torch
import torch.nn.functional as F

from support.compiled import compiled, run_fused


def copy_of_an_alias(y, other):
    other.copy_(torch.cat([y[:4], other.data[:-4]]))


def copy_in_place(y, other):
    other.copy_(other.data + y)


def write_by_keyword(y, other):
    F.relu(input=y, inplace=True)
    return y


def write_through_out(y, other):
    gate = y.sigmoid()
    torch.mul(y, 2, out=y)
    return y * gate


def write_to_copied_keys(y, other):
    keys = other.transpose(-1, -2).contiguous()
    keys.mul_(0.25)
    return (y @ keys).softmax(-1) @ other


def norm_beside_stock(y, other):
    normed = F.batch_norm(y, other[0], other[1].abs())
    return normed + y.cumsum(0)


def inference_mode_inside(y, other):
    with torch.inference_mode():
        total = y.sum()
    return y.add_(total)


def repeated_heads(y, other):
    keys = other[None, None, None].expand(1, 1, 3, -1, -1).reshape(1, 3, *other.shape)
    return F.scaled_dot_product_attention(y[None, None], keys, keys)


def mask_of_one(y, other):
    heads = y.view(-1, 1, 2, 4)
    return F.scaled_dot_product_attention(heads, heads, heads, other[::8, None, None, :2])


def narrow_keys(y, other):
    query, key = y.view(1, 1, 1, -1, 8), other.bfloat16().view(1, 1, 1, -1, 8)
    return (query @ key.transpose(-1, -2).float()).softmax(-1) @ query


# Each takes the result of a product and an input, both [rows, 8].
CASES = {
    "a slice of one row": lambda y, other: y - y[::8],
    "a floor of the user's": lambda y, other: (
        y[:4] + other.view(-1, max(1, y.shape[0] // 16))[:4, :1]
    ),
    "a view that reads a result": lambda y, other: torch.maximum(y, other.type_as(y)),
    "expand_as": lambda y, other: torch.where(other[:1].expand_as(y) > 0, y, 0.0),
    "rounding": lambda y, other: (other + y) - (other * 3 + y[:1] * 0).bfloat16().float(),
    "shared keys": lambda y, other: (y.expand(2, 16, -1, -1) @ other.mT).softmax(-1) @ other,
    "numbers": lambda y, other: y * torch.div(1.0, 2.0),
    **{
        each.__name__: each
        for each in (
            *(copy_of_an_alias, copy_in_place, write_by_keyword, write_through_out),
            *(write_to_copied_keys, norm_beside_stock, inference_mode_inside, repeated_heads),
            *(mask_of_one, narrow_keys),
        )
    },
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_results_and_inputs_are_eagers(name):
    def function(x, weight, other):
        return CASES[name](F.linear(x, weight), other)

    inputs = torch.randn(6, 5), torch.randn(8, 5), torch.randn(6, 8)
    own = copy.deepcopy(inputs)
    result, _, _ = run_fused(compiled(function), *inputs)
    torch.testing.assert_close([result, inputs], [function(*own), own], rtol=1e-4, atol=1e-4)


def test_a_pooled_gate_is_broadcast():
    def function(x, weight):
        y = F.conv2d(x, weight, padding=1)
        return y * F.avg_pool2d(y, 7).sigmoid()

    inputs = torch.randn(2, 4, 7, 7), torch.randn(4, 4, 3, 3)
    torch.testing.assert_close(run_fused(compiled(function), *inputs)[0], function(*inputs))


def test_a_returned_view_is_an_object_of_its_own():
    def function(x):
        y = F.linear(x, x)
        return y, y.view(y.shape)

    first, second = run_fused(compiled(function), torch.randn(3, 5))[0]
    assert first is not second and first.data_ptr() == second.data_ptr()
