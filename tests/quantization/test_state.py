import copy
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import mixprec
from support.contract import relative_error
from support.process import python_output
from support.quantized import (
    TOLERANCE,
    mlp,
    quantized_copy,
    snapshot,
    tied_model,
    tiny_gpt2,
    tokens,
)

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(params=TOLERANCE)
def precision(request):
    return request.param


@pytest.fixture
def model(precision):
    return quantized_copy(tied_model(), precision, "static", tokens())


def through_torch(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_brings_its_input_scales_along(model, precision, assign):
    state = through_torch(model.state_dict(), weights_only=True)
    assert all(type(x) is torch.Tensor and x.is_contiguous() for x in state.values())
    with torch.device("meta" if assign else "cpu"):
        fresh = mixprec.quantize(tied_model(), precision)
    fresh.load_state_dict(state, assign=assign)
    assert torch.equal(fresh(tokens()), model(tokens()))
    assert fresh[0].weight is fresh[4].weight and fresh[0].weight.is_cpu


def test_safetensors_holds_tied_codes_once(model, precision, tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_model(model, path)
    assert [x.shape for x in safetensors.torch.load_file(path).values()].count((50, 32, 1)) == 1
    fresh = mixprec.quantize(tied_model(), precision)
    safetensors.torch.load_model(fresh, path)
    assert torch.equal(fresh(tokens()), model(tokens()))


def test_save_pretrained(precision, tmp_path):
    stock = tiny_gpt2()
    model = quantized_copy(stock, precision)
    model.tie_weights()
    model.save_pretrained(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for name, p in stock.named_parameters():
        assert state[name].shape == ((*p.shape, 1) if p.dim() > 1 else p.shape)
    assert "lm_head.weight" not in state
    fresh = mixprec.quantize(tiny_gpt2(), precision)
    assert not fresh.load_state_dict(state, strict=False).unexpected_keys
    assert torch.equal(fresh(tokens()).logits, model(tokens()).logits)
    assert model.get_memory_footprint() < 0.3 * stock.get_memory_footprint()


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: through_torch(model, weights_only=False),
    ],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_copies_are_equal_and_independent(model, precision, duplicate):
    expected, other = model(tokens()), duplicate(model)
    assert torch.equal(other(tokens()), expected)
    assert other[0].weight is other[4].weight
    other.load_state_dict(mixprec.quantize(tied_model(), precision).state_dict())
    assert not torch.equal(other(tokens()), expected)
    assert torch.equal(other[0].weight[3], other[0](torch.tensor(3)))
    assert torch.equal(model(tokens()), expected)


def test_a_generated_class_unpickles_in_a_new_process(tmp_path):
    layer, x = mixprec.quantize(nn.MultiheadAttention(8, 2)).out_proj, torch.randn(2, 8)
    (tmp_path / "saved").write_bytes(pickle.dumps((layer, x, layer(x).detach())))
    code = (
        "import pickle, sys; f, x, y = pickle.load(open(sys.argv[1], 'rb')); print(f(x).equal(y))"
    )
    assert python_output("-c", code, tmp_path / "saved").strip() == "True"


def test_a_cast_leaves_codes_and_scales_alone(model):
    def frozen_state():
        return {key: value for key, value in snapshot(model)[1].items() if "weight" in key}

    before = frozen_state()
    assert model.bfloat16()(tokens()).dtype == model[3].weight.dtype == torch.bfloat16
    assert model[0].weight is model[4].weight
    assert frozen_state() == before
    assert model.to(torch.float32).share_memory()(tokens()).dtype == torch.float32
    assert frozen_state() == before
    assert model.to("meta")(tokens().to("meta")).shape == (3, 5, 50)


def later_version(state):
    state["3.weight_format_v9"] = state.pop("3.weight_format_v2")


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.pop("3.weight_scale"),
        lambda state: state.pop("3.weight_input_scale"),
        lambda state: state["3.weight_input_scale"].zero_(),
        lambda state: state["3.weight_format_v2"][0].fill_(9),
        lambda state: state["3.weight_format_v2"][0].fill_(2),
        lambda state: state["3.weight_format_v2"][2].fill_(16),
        lambda state: state.update({"3.weight": state["3.weight"][:5]}),
        lambda state: state.update({"3.weight": state["3.weight"].float()}),
        lambda state: state.update({"3.weight": state["3.weight"].to(torch.float8_e5m2)}),
        lambda state: state.update({"3.weight_scale": state["3.weight_scale"].half()}),
        lambda state: state.update({"3.bias": torch.ones(3)}),
        lambda state: state.update({"3.weight": state["3.weight"].squeeze(-1)}),
        lambda state: state.update({"3.weight_format_v1": state["3.weight_format_v2"]}),
        lambda state: state.update({"3.weight_format_v1": state.pop("3.weight_format_v2")}),
        later_version,
    ],
)
def test_a_bad_state_names_the_layer_and_loads_nothing(model, precision, damage):
    state, fresh = model.state_dict(), mixprec.quantize(tied_model(), precision)
    damage(state)
    before = snapshot(fresh)
    with pytest.raises(RuntimeError, match=r'"3\.(weight|bias)"'):
        fresh.load_state_dict(state, strict=False)
    assert snapshot(fresh) == before


def test_states_of_other_models_are_refused():
    untied = tied_model()
    untied[4].weight = nn.Parameter(torch.randn(50, 32))
    for source, options, message in [
        (tied_model(), {}, r'"0\.weight".*not saved from a quantized'),
        (mixprec.quantize(tied_model()), {"exclude": "3"}, r'"3\.weight".*the layer is not'),
        (mixprec.quantize(untied), {}, r'"4\.weight".*its tie'),
    ]:
        fresh = mixprec.quantize(tied_model(), **options)
        before = snapshot(fresh)
        with pytest.raises(RuntimeError, match=message):
            fresh.load_state_dict(source.state_dict())
        assert snapshot(fresh) == before


def test_absent_layers_are_missing_keys():
    model = mixprec.quantize(mlp())
    result = model.load_state_dict({"2.bias": torch.ones(10)}, strict=False)
    assert {*result.missing_keys, "2.bias"} == model.state_dict().keys()
    assert model[2].bias.eq(1).all()


def saved_state(version, precision):
    saved = safetensors.torch.load_file(DATA / f"quantized_v{version}.safetensors")
    state = {k.split("/")[1]: x for k, x in saved.items() if k.startswith(precision)}
    return state, state.pop("output")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("assign", [False, True])
def test_each_version_goes_on_loading(precision, version, assign):
    state, expected = saved_state(version, precision)
    model = mixprec.quantize(tied_model(), precision)
    model.load_state_dict(state, assign=assign)
    assert relative_error(model(tokens()), expected) < TOLERANCE[precision]
    torch.testing.assert_close(model.state_dict(), saved_state(2, precision)[0], rtol=0, atol=0)


def test_a_checkpoint_with_version_1_goes_on_loading(precision, tmp_path):
    state, expected = saved_state(1, precision)
    writer, model = nn.Module(), mixprec.quantize(tied_model(), precision)
    writer.state_dict = lambda: state
    mixprec.save_checkpoint(tmp_path / "run", {"model": writer})
    mixprec.load_checkpoint(tmp_path / "run", {"model": model})
    assert relative_error(model(tokens()), expected) < TOLERANCE[precision]


def test_a_loader_that_does_not_know_the_format_raises(precision):
    with pytest.raises(RuntimeError, match=r"size mismatch for 3\.weight"):
        tied_model().load_state_dict(saved_state(2, precision)[0], strict=False)
