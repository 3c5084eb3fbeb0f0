"""A write to a frozen weight does what it does to a stock one, and is rounded again."""

import copy
import io
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from transformers.pytorch_utils import Conv1D

import mixprec
from support.contract import relative_error
from support.quantized import TOLERANCE, mlp, quantized_copy, snapshot, tied_model, tokens

pytestmark = pytest.mark.filterwarnings("ignore:values that are written")


def in_blocks():
    model = mixprec.quantize(nn.Sequential(nn.Linear(10, 12)), "fp8", None)
    state = model.state_dict()
    state["0.weight_scale"] = torch.rand(3, 2) / 1000 + 1e-3
    state["0.weight_format_v2"][2:] = torch.tensor([5, 8])
    model.load_state_dict(state)
    return model


def weights_only(layer, precision="int8"):
    return mixprec.quantize(nn.Sequential(layer), precision, None)


# A model whose first layer is written to, an input, and the error that a rounding may cause.
MODELS = {
    "linear": (lambda: weights_only(nn.Linear(10, 12)), torch.eye(10), 0.01),
    "fp8": (lambda: weights_only(nn.Linear(10, 12), "fp8"), torch.eye(10), 0.04),
    "bf16": (lambda: weights_only(nn.Linear(10, 12).bfloat16()), torch.eye(10).bfloat16(), 0.015),
    "transposed": (lambda: weights_only(Conv1D(12, 10)), torch.eye(10), 0.01),
    "convolution": (lambda: weights_only(nn.Conv1d(10, 12, 2)), torch.eye(10), 0.01),
    "blocks": (in_blocks, torch.eye(10), 0.04),
    "tied": (lambda: quantized_copy(tied_model(), "int8", None), tokens(), 0.02),
}


def like(tensor):
    return (torch.randn(tensor.shape) * tensor.abs().max()).to(tensor.dtype)


def through_two_views(layer):
    first, second = layer.weight[:4], layer.weight.transpose(0, 1)[1]
    first.mul_(2), second.neg_(), first.mul_(0.25)


def add_to_data(layer):
    layer.weight.data += like(layer.weight)


def add_to_slice(layer):
    layer.weight[1:3] += like(layer.weight[1:3])


WRITES = {
    "setitem": lambda x: x.weight.__setitem__(3, 0),
    "last row": lambda x: x.weight.data.__setitem__(-1, like(x.weight[0])),
    "stepped slice": lambda x: x.weight.data[1::3].zero_(),
    "column": lambda x: x.weight[:, 2].neg_(),
    "element": lambda x: x.weight[2][3].mul_(-2),
    "indices": lambda x: x.weight.__setitem__([1, 7], like(x.weight[:2])),
    "mask": lambda x: x.weight.__setitem__(x.weight > 0, 0),
    "flat view": lambda x: x.weight.view(-1)[5:40].zero_(),
    "chunk": lambda x: x.weight.chunk(2)[1].mul_(3),
    "rows in turn": lambda x: [row.neg_() for row in x.weight],
    "foreach": lambda x: torch._foreach_neg_([x.weight[:, 0], x.weight[:, 1]]),
    "in place": lambda x: x.weight.add_(x.weight),
    "copy": lambda x: x.weight.detach().copy_(like(x.weight)),
    "out": lambda x: torch.neg(x.weight, out=x.weight),
    "out to a slice": lambda x: torch.neg(x.weight[:2], out=x.weight[2:4]),
    "init": lambda x: nn.init.xavier_uniform_(x.weight),
    "eye": lambda x: nn.init.eye_(x.weight.flatten(1)),
    "data": lambda x: setattr(x.weight, "data", like(x.weight)),
    "parameter": lambda x: setattr(x, "weight", nn.Parameter(like(x.weight))),
    "apply": lambda x: x.weight.data.apply_(lambda value: -value),
    "apply to a slice": lambda x: x.weight.data[2:].apply_(lambda value: -value),
    "two views": through_two_views,
    "data +=": add_to_data,
    "slice +=": add_to_slice,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_takes_effect_with_one_warning(write, mode):
    for name, (make, x, bound) in MODELS.items():
        model = make()
        stock, kinds = mixprec.revert(copy.deepcopy(model)), snapshot(model)[0]
        with warnings.catch_warnings(record=True) as seen, mode():
            warnings.simplefilter("always")
            for each in stock, model:
                torch.manual_seed(1)
                WRITES[write](each[0])
        assert ["rounded" in str(warning.message) for warning in seen] == [True], name
        assert relative_error(model[0].weight, stock[0].weight) < bound, name
        with torch.no_grad():
            assert relative_error(model(x), stock(x)) < 2 * bound, name
        assert len(list(model.parameters())) == len(list(stock.parameters()))
        assert snapshot(model)[0] == kinds and model.state_dict()["0.weight"].element_size() == 1
        assert not model[0].weight.is_inference()


def test_a_model_warns_once_and_only_if_a_value_changes():
    model = mixprec.quantize(mlp())
    before = snapshot(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model[0].weight.copy_(model[0].weight.clone())
        model[0].weight.data = model[0].weight.data.bfloat16()
        model[0].weight.data = model[0].weight.data.float()
        with pytest.raises(UserWarning, match="rounded"):
            model[0].weight[0] = 1
    assert snapshot(model) == before
    with pytest.warns(UserWarning, match="rounded") as seen:
        model[0].reset_parameters(), model[2].reset_parameters()
    assert len(seen) == 1


@pytest.mark.parametrize("name", ["linear", "fp8", "bf16", "tied"])
def test_other_rows_keep_their_bits(name):
    weight = MODELS[name][0]()[0].weight
    before = weight.clone()
    weight[torch.tensor([2])] = 0.5
    weight.data = torch.cat([weight, before[:2]])
    assert torch.equal(weight[3:-2], before[3:]) and len(weight) == len(before) + 2


@pytest.mark.parametrize("name", MODELS)
def test_views_and_copies_are_told_apart(name):
    model = MODELS[name][0]()
    weight, before = model[0].weight, snapshot(model)
    for copied in weight.clone(), weight.half(), weight[[0, 1]], copy.deepcopy(weight[0]):
        copied.zero_()
    with pytest.raises(ValueError, match="read-only"):
        weight[0].view(torch.uint8).numpy()[:] = 0
    view, old, expected = weight[1], weight.data, weight.clone()
    weight.data = like(weight)
    assert torch.equal(old, expected) and torch.equal(view, expected[1])
    weight.data = old
    assert snapshot(model) == before
    weight.neg_()
    assert torch.equal(view, weight.clone()[1]) and relative_error(view, -expected[1]) < 0.04


def test_a_view_serves_as_an_ordinary_tensor():
    layer, other, file = mixprec.quantize(nn.Linear(6, 8)), nn.Linear(6, 3), io.BytesIO()
    before, expected = snapshot(layer), layer.weight.clone()[:3]
    torch.save(layer.weight[:3], file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), expected)
    assert layer.weight[:3].t_().unsqueeze_(0).tolist() == [expected.t().tolist()]
    other.weight.data = layer.weight.data[:3]
    assert torch.equal(other.weight, expected)
    other.weight = nn.Parameter(layer.weight[:3])
    other(torch.ones(6)).sum().backward()
    torch.optim.SGD(other.parameters(), 1e-4).step()
    torch.testing.assert_close(other.weight - expected, torch.full((3, 6), -1e-4))
    assert snapshot(layer) == before


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_float_tensor_takes_the_decoded_values(name, mode):
    model, other = MODELS[name][0](), nn.Parameter(torch.ones(2))
    weight, before = model[0].weight, snapshot(model)
    with mode():
        with pytest.raises(TypeError, match="clone"):
            other.data = weight
        assert other.tolist() == [1, 1]
        other.data = alias = weight.data
    assert type(other) is nn.Parameter and other.tolist() == weight.tolist() == alias.tolist()
    other.sum().backward()
    torch.optim.SGD([other], 1).step()
    assert torch.equal(other, weight - 1) and snapshot(model) == before


def test_calls_that_take_the_memory():
    layer, tied = mixprec.quantize(nn.Linear(6, 8)), nn.Linear(6, 8)
    weight, expected = layer.weight, layer.weight.clone()
    assert torch.equal(torch.from_dlpack(weight), expected)
    with pytest.raises(BufferError, match="copy"):
        weight.__dlpack__(copy=False)
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(weight)
    with pytest.raises(RuntimeError, match="storage"):
        safetensors.torch.save(dict(layer.named_parameters()))
    tied.weight = weight
    assert not weight.is_shared()
    assert tied.share_memory().weight.is_shared() and layer.state_dict()["weight"].is_shared()
    assert torch.equal(weight, expected)


@pytest.mark.parametrize("name", MODELS)
def test_another_shape(name):
    make, _, bound = MODELS[name]
    for assign in "data", "parameter":
        model = make()
        values = like(model[0].weight)[:7, :9].float()
        if assign == "data":
            model[0].weight.data = values
        else:
            model[0].weight = nn.Parameter(values)
        assert relative_error(model[0].weight, values) < bound
        assert model.state_dict()["0.weight"].shape == (*values.shape, 1)
        assert model[0].weight.dtype == torch.float32
    with pytest.raises(TypeError, match="revert"):
        model[0].weight.data = torch.ones(3)


def test_assignment_ties_and_unties_as_in_stock():
    model = quantized_copy(tied_model(), "int8", "static", tokens())
    embedding, shared = model[0].weight.clone(), nn.Parameter(torch.randn(60, 32))
    model[4].weight = nn.Parameter(-embedding)
    assert torch.equal(model[0].weight, embedding)
    model[4].weight = model[0].weight
    assert model[4].weight is model[0].weight
    model[0].weight = model[4].weight = shared
    assert model[4].weight is model[0].weight and model(tokens()).shape == (3, 5, 60)
    assert type(shared) is nn.Parameter and relative_error(model[4].weight, shared) < 0.01
    model[4] = nn.Linear(32, 60, bias=False)
    model[4].weight = model[0].weight
    mixprec.revert(model)
    assert model[4].weight is model[0].weight and type(model[4].weight) is nn.Parameter


def test_a_write_before_backward_is_an_error_as_in_stock():
    layer = mixprec.quantize(nn.Linear(4, 4))
    output = layer(torch.ones(4, requires_grad=True))
    layer.weight[0] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        output.sum().backward()


def test_a_compiled_model_sees_writes():
    torch._dynamo.reset()
    model, x = mixprec.quantize(mlp()), torch.randn(2, 33)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for write in "setitem", "data", "parameter":
        compiled(x)
        WRITES[write](model[0])
        assert torch.equal(compiled(x), model(x))


@pytest.mark.parametrize(
    "replace", [lambda x: prune.l1_unstructured(x, "weight", 0.5), parametrizations.weight_norm]
)
def test_a_computed_weight_is_multiplied_by_stock(replace):
    layer, x = mixprec.quantize(nn.Linear(8, 8)), torch.eye(8)
    stock = replace(mixprec.revert(copy.deepcopy(layer)))
    with pytest.warns(UserWarning, match="as a stock one"):
        assert relative_error(replace(layer)(x), stock(x)) < TOLERANCE["int8"]
    assert "as a stock one" in mixprec.report(layer)[""].skipped
    assert relative_error(mixprec.revert(layer)(x), stock(x)) < TOLERANCE["int8"]
