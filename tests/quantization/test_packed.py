"""Codes in the kernels' layout behave as plain ones do."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mixprec
from mixprec._ops.frozen import packing
from support.contract import relative_error


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@given(
    groups=st.integers(1, 3),
    rows=st.integers(1, 40),
    rest=st.sampled_from([(1,), (64,), (130,), (5, 3), (16, 1, 1), (7, 3, 2)]),
)
def test_packed_rows_are_read_and_written(groups, rows, rest):
    groups = groups if rest[1:] else 1
    codes = torch.randint(-128, 128, (groups * rows, *rest), dtype=torch.int8)
    packed, chosen = packing.pack(codes, groups), torch.randperm(len(codes))[:5]
    assert torch.equal(packing.read_rows(packed, codes.shape, chosen), codes[chosen])
    codes[chosen] = ~codes[chosen]
    packing.write_rows(packed, codes.shape, chosen, codes[chosen])
    traced = torch.jit.trace(lambda x: packing.plain_codes(x, codes.shape), packed * 0)
    for plain in packing.plain_codes(packed, codes.shape), traced(packed):
        assert torch.equal(plain, codes) and plain.stride() == codes.stride()
    assert torch.equal(packed, packing.pack(codes, groups))


def tied():
    model = nn.Sequential(nn.Embedding(160, 128), nn.Linear(128, 128), nn.Linear(128, 160))
    model[2].weight = model[0].weight
    return model


def test_there_is_no_second_copy():
    layer = mixprec.quantize(nn.Linear(512, 512, bias=False))
    layer(torch.ones(3, 512))
    assert 512 * 512 < len(pickle.dumps(layer)) < 1.05 * 512 * 512


def test_a_state_dict_holds_plain_codes():
    layer = nn.Linear(128, 64)
    scales = layer.weight.detach().abs().amax(1, keepdim=True) / 127
    expected = (layer.weight.detach() / scales).round().to(torch.int8)
    (codes,) = (x for x in mixprec.quantize(layer).state_dict().values() if x.numel() == 128 * 64)
    assert torch.equal(codes.view(torch.int8).view(64, 128), expected)


def test_a_model_serves_every_backend(backend):
    model, tokens = mixprec.quantize(tied()), torch.randint(160, (3, 9))
    output, other = model(tokens), mixprec.quantize(tied())
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(tokens), output)
    mixprec.set_backend("portable")
    torch.testing.assert_close(model(tokens), output, rtol=0, atol=0.02 * output.std().item())
    reverted = mixprec.revert(other)
    assert torch.equal(model[0](tokens), reverted[0](tokens))
    assert relative_error(output, reverted(tokens).detach().double()) < 0.02


@pytest.mark.parametrize("rows", [slice(16, 32), slice(3, 21), slice(60, 64)], ids=str)
def test_a_write_to_some_rows_leaves_the_others(rows):
    layer = mixprec.quantize(nn.Linear(128, 64, bias=False))
    expected = mixprec.revert(copy.deepcopy(layer)).weight.detach()
    expected[rows] = 127 * torch.randn_like(expected[rows]).sign()
    with pytest.warns(UserWarning, match="rounded to 8"), torch.no_grad():
        layer.weight[rows] = expected[rows]
    torch.testing.assert_close(layer(torch.eye(128)).T, expected)


def layer_of(size, activations="dynamic"):
    layer = nn.Linear(128, 128, bias=False)
    layer.weight.data *= size
    return mixprec.quantize(layer, "int8", activations)


def values(layer):
    return layer.weight.dequantize()


def test_a_state_dict_is_a_whole_snapshot():
    a, b, c = layer_of(1), layer_of(5), layer_of(9)
    before, state = values(a), a.state_dict()
    b.load_state_dict(state, assign=True)
    b.load_state_dict(c.state_dict())
    assert torch.equal(values(a), before)
    a.load_state_dict(c.state_dict())
    a.load_state_dict(state)
    assert torch.equal(values(a), before)


def test_tied_layers_share_their_entries_within_one_state_dict():
    model = mixprec.quantize(tied())
    first, second = model.state_dict(), model.state_dict()
    for key in "weight", "weight_scale", "weight_column_mean":
        assert first[f"0.{key}"].data_ptr() == first[f"2.{key}"].data_ptr()
        assert first[f"0.{key}"].data_ptr() != second[f"2.{key}"].data_ptr()


@mixprec.exact()
def test_entries_taken_in_inference_mode_can_be_trained_through():
    a, b, input = layer_of(1), layer_of(5), torch.ones(128, requires_grad=True)
    with torch.inference_mode():
        state = a.state_dict()
    b.load_state_dict(state, assign=True)
    b(input).sum().backward()
    torch.testing.assert_close(input.grad, values(a).sum(0))


@pytest.mark.parametrize("kinds", [("dynamic", None), (None, "dynamic")])
def test_a_view_follows_a_change_of_layout(kinds):
    a, b = layer_of(1, kinds[0]), layer_of(5, kinds[1])
    view = a.weight.t()
    a.load_state_dict(b.state_dict())
    assert torch.equal(view.clone(), values(b).t())


def test_a_cast_leaves_shared_codes_where_they_are():
    a, b = layer_of(1), layer_of(1, None)
    b.weight = a.weight
    model = nn.Sequential(b, a).share_memory()
    held = a.weight.stored.held
    assert model.float()[1].weight.stored.held is held


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_packed_embedding_is_an_ordinary_lookup():
    model, ids = mixprec.quantize(tied()), torch.randint(160, (3, 7))
    embedding, table = model[0], values(model[0])
    assert embedding(ids.t()).is_contiguous()
    torch.testing.assert_close(embedding(ids.t().int()), table[ids.t()])
    torch.testing.assert_close(torch.jit.trace(embedding, ids)(ids[0]), table[ids[0]])
    nested = torch.nested.nested_tensor([ids[0], ids[1, :2]], layout=torch.jagged)
    torch.testing.assert_close(embedding(nested).values(), table[nested.values()])


def test_packed_rows_are_read_on_the_meta_device():
    model = mixprec.quantize(tied()).to("meta")
    assert model[1].weight[3:9].shape == (6, 128)
    assert model(torch.ones(3, dtype=torch.int64, device="meta")).shape == (3, 160)


@mixprec.exact()
def test_the_gradient_passes_through():
    layer, input = mixprec.quantize(nn.Linear(128, 64)), torch.randn(5, 128, requires_grad=True)
    gradient = torch.randn(5, 64)
    layer(input).backward(gradient)
    torch.testing.assert_close(input.grad, gradient @ mixprec.revert(layer).weight.detach())
