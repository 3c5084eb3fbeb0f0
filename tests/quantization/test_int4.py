"""4-bit weights: their products against float64, their rounding, and their state."""

import copy
import io
import warnings
from pathlib import Path

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import mixprec
from mixprec._ops.frozen import DYNAMIC, UNROUNDED, Scheme, frozen_linear, int4
from support.architectures import build, inputs_for
from support.contract import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:the model is no language model")
FIXTURE = Path(__file__).parents[1] / "data/quantized_v3.safetensors"


def random_matrix(rows, cols, size, dtype):
    groups = rows, -(-cols // size)
    codes, zeros = torch.randint(16, (rows, cols)).byte(), torch.randint(256, groups).byte()
    matrix = int4.Affine(codes, torch.rand(groups).add(0.5).to(dtype), zeros)
    scales, zeros = (x.double().repeat_interleave(size, 1)[:, :cols] for x in matrix[1:])
    return matrix, scales * (codes - zeros / 16)


@given(
    sizes=st.tuples(*map(st.integers, (1, 1, 1), (40, 300, 600))),
    size=st.sampled_from([32, 64, 128, 640]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    activations=st.sampled_from([DYNAMIC, UNROUNDED]),
)
def test_both_passes_against_float64(backend, sizes, size, dtype, activations):
    (tokens, rows, cols), scheme = sizes, Scheme(activations, block_rows=1, block_cols=size)
    matrix, weight = random_matrix(rows, cols, size, dtype)
    packed = int4.pack(matrix, 1)
    assert all(map(torch.equal, int4.unpack(*packed, weight.shape), matrix))
    torch.testing.assert_close(int4.decode(*packed, weight.shape, size), weight.float())
    input, bias = torch.randn(tokens, cols, requires_grad=True), torch.randn(rows)
    output = frozen_linear(input, *packed, bias, scheme, torch.float32, weight.shape)
    (gradient,) = torch.autograd.grad(output, input, slopes := torch.randn_like(output))
    # Rounding is relative to what the codes can stand for, which is up to 24 here.
    limit = 24 * (0.02 if activations else 1e-5)
    expected = input.double() @ weight.t() + bias
    assert (output - expected).norm() < limit * input.norm() * rows**0.5 / 2 + 1e-5
    assert (gradient - slopes.double() @ weight).norm() < limit * slopes.norm() * cols**0.5 / 2


def layers(width=128):
    return nn.Sequential(nn.Linear(width, 96), nn.GELU(), nn.Linear(96, 64), nn.Linear(64, 64))


def uneven_inputs(rows):
    return torch.randn(rows, 128) * torch.where(torch.arange(128) % 16 == 0, 20, 1)


@torch.no_grad()
def test_a_calibration_lowers_the_error_where_inputs_are_large(tmp_path):
    model, input = layers(), uneven_inputs(200)
    with mixprec.calibrate(model) as calibration:
        model(uneven_inputs(50))
    calibration.save(tmp_path / "inputs.json")
    with pytest.warns(UserWarning, match="pass a calibration"):
        blind = mixprec.quantize(copy.deepcopy(model), "int4")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        given, read = (
            mixprec.quantize(copy.deepcopy(model), "int4", calibration=x)
            for x in (calibration, tmp_path / "inputs.json")
        )
    errors = [relative_error(x[0](input), model[0](input)) for x in (blind, given)]
    assert errors[1] < 0.7 * errors[0] < 0.05 and read(input).equal(given(input))
    with pytest.raises(ValueError, match="layer '0': it has 128 mean squares, not 64"):
        mixprec.quantize(other := layers(64), "int4", calibration=calibration)
    assert type(other[0]) is nn.Linear


def test_fitting_beats_plain_rounding():
    weight = torch.randn(200, 256)
    plain, fitted = (int4.round_to_groups(weight, 32, x) for x in (None, torch.ones(256)))
    errors = [
        relative_error(int4.decode(*int4.pack(x, 1), weight.shape, 32), weight)
        for x, _ in (plain, fitted)
    ]
    assert errors[1] == pytest.approx(fitted[1], rel=0.01) and errors[1] < 0.93 * errors[0] < 0.08


@pytest.mark.parametrize("factor", [0.0, 1e-30, 1e30])
@pytest.mark.parametrize("tokens", [2, 30])
@torch.no_grad()
def test_extreme_weights(factor, tokens):
    layer, input = nn.Linear(64, 32, bias=False), torch.randn(tokens, 64)
    expected = input.double() @ layer.weight.mul_(factor).double().t()
    output = mixprec.quantize(layer, "int4")(input)
    assert (output - expected).norm() <= 0.12 * expected.norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("activations", ["dynamic", None])
@pytest.mark.parametrize("tokens", [2, 30])
@torch.no_grad()
def test_a_value_that_is_not_finite_stays_visible(value, activations, tokens):
    layer, input = nn.Linear(64, 32), torch.randn(tokens, 64)
    layer.weight[5, 40] = input[1, 3] = value
    is_spoiled = ~mixprec.quantize(layer, "int4", activations)(input).isfinite()
    assert is_spoiled.equal((torch.arange(tokens)[:, None] == 1) | (torch.arange(32) == 5))


def llama(**changes):
    return build("LlamaForCausalLM", hidden_size=64, intermediate_size=128, **changes)


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_calibrates_itself_and_keeps_its_ends_in_int8(tied):
    model, state = llama(tie_word_embeddings=tied).train(), torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report = mixprec.report(mixprec.quantize(model, "int4", group_size=64))
    assert {row.name for row in report if row.precision == "int8"} == {
        "lm_head",
        "model.embed_tokens",
    }
    assert "groups of 64" in report["model.layers.0.mlp.up_proj"].note
    assert all(x.training for x in model.modules()) and torch.get_rng_state().equal(state)


@torch.no_grad()
def test_random_tokens_find_the_large_inputs_of_each_language_model():
    stock, path = llama(), "model.layers.0.mlp.up_proj"
    stock.model.layers[0].post_attention_layernorm.weight[::16] *= 30
    input = torch.randn(99, 64) * stock.model.layers[0].post_attention_layernorm.weight
    both = mixprec.quantize(nn.ModuleList([llama(), copy.deepcopy(stock)]), "int4")
    blind = mixprec.quantize(copy.deepcopy(stock.get_submodule(path)), "int4")
    expected = stock.get_submodule(path)(input)
    assert relative_error(both[1].get_submodule(path)(input), expected) < 0.7 * relative_error(
        blind(input), expected
    )
    assert "without knowing its inputs" in mixprec.report(blind)[""].note


@torch.no_grad()
def test_random_tokens_leave_no_trace_in_a_model_that_changes_itself():
    rwkv = build(
        "RwkvForCausalLM",
        hidden_size=64,
        intermediate_size=64,
        attention_hidden_size=64,
        rescale_every=1,
    )
    before = rwkv.rwkv.blocks[1].feed_forward.value.weight.clone()
    mixprec.quantize(rwkv, "int4")
    assert not rwkv.rwkv.layers_are_rescaled
    assert relative_error(rwkv.rwkv.blocks[1].feed_forward.value.weight + 0, before) < 0.1


def test_a_failed_pass_is_a_warning():
    (model := llama()).model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="fails on random tokens.*ZeroDivisionError"):
        mixprec.quantize(model, "int4")


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (
            lambda: peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["lm_head"])),
            "lm_head.base_layer",
        ),
        (lambda: build("BertForTokenClassification", hidden_size=64, num_labels=80), "classifier"),
        (lambda: build("PhimoeForCausalLM", hidden_size=64, num_local_experts=16), "0.mlp.router"),
    ],
)
def test_heads_and_routers_are_not_int4(model, name):
    report = mixprec.report(mixprec.quantize(model(), "int4"))
    (precision,) = (row.precision for row in report if row.name.endswith(name))
    assert precision != "int4"


def test_int8_and_int4_models_refuse_each_others_state():
    models = [mixprec.quantize(layers(), precision) for precision in ("int8", "int4")]
    for model, other in models, models[::-1]:
        with pytest.raises(RuntimeError, match="but the layer holds"):
            model.load_state_dict(other.state_dict())


@torch.no_grad()
def test_a_layer_whose_error_stands_out_stays_int8():
    model = layers()
    model[2].weight[:, ::8] *= 12
    with mixprec.calibrate(model) as calibration:
        model(torch.randn(40, 128))
        model[2](torch.randn(400, 96) * 50 * (torch.arange(96) % 8 > 0))
    report = mixprec.report(mixprec.quantize(model, "int4", calibration=calibration))
    assert [row.precision for row in report] == ["int4", "int8", "int4"]
    assert "times the usual" in report["2"].note
    other = mixprec.quantize(layers(), "int4")
    other.load_state_dict(model.state_dict())
    assert other(input := torch.randn(3, 128)).equal(model(input))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "int4", "group_size": 48}, "multiple of 32"),
        ({"precision": "int4", "group_size": True}, "multiple of 32"),
        ({"precision": "int8", "group_size": 32}, "only to the precision 'int4'"),
        ({"precision": "int4", "activations": "static"}, "no static inputs"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        mixprec.quantize(layers(), **arguments)


@torch.no_grad()
def test_it_is_an_ordinary_model():
    model, input, file = mixprec.quantize(layers(), "int4"), torch.randn(5, 128), io.BytesIO()
    expected = model(input)
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    recorded = torch.jit.trace(model, input), torch.export.export(model, (input,)).module()
    assert all(each(input).equal(expected) for each in (*copies, *recorded))
    assert relative_error(mixprec.revert(copies[0])(input), expected) < 0.02
    assert relative_error(copies[1].bfloat16()(input.bfloat16()), expected) < 0.03
    assert 0.03 < mixprec.report(model, input)["0"].error < 0.1
    before = model[0].weight + 0
    with pytest.warns(UserWarning, match="rounded to 4 bits again"):
        model[0].weight[3] = before[3] = 0.25
    assert (model[0].weight + 0 != before).any(1).nonzero().flatten().tolist() in ([], [3])
    assert relative_error(model[0].weight[3], before[3]) < 0.01


def test_version_3_opens():
    saved = load_file(FIXTURE)
    input, output, weight = (saved.pop(name) for name in ("input", "output", "decoded"))
    model = mixprec.quantize(nn.Sequential(nn.Linear(100, 40)), "int4")
    model.load_state_dict(saved)
    assert (model[0].weight + 0).equal(weight) and model(input).equal(output)
    assert all(x.equal(saved[key]) for key, x in model.state_dict().items())


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("", lambda x: x[:, 1:], "must have shape"),
        ("_scale", lambda x: x.double(), "must be torch.float32"),
        ("_format_v3", lambda x: x * 3, "not a known way"),
        ("_format_v3", lambda x: x + torch.tensor([0, 1, 0, 0]).int(), "multiple of 32"),
        ("_format_v3", lambda x: x - torch.tensor([0, 0, 1, 0]).int(), r"shape \[95, 128\]"),
        ("_order", lambda _: torch.zeros(1, 128).int(), "each input once"),
    ],
)
def test_a_damaged_state_is_refused(key, change, message):
    state = (model := mixprec.quantize(layers(), "int4")).state_dict()
    state[f"0.weight{key}"] = change(state.get(f"0.weight{key}"))
    with pytest.raises(RuntimeError, match=f'"0.weight".*{message}.*Nothing was loaded'):
        model.load_state_dict(state)


def test_lora_trains_on_it():
    base = mixprec.quantize(llama(), "int4")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).train()
    optimizer, ids = (
        torch.optim.AdamW(model.parameters(), 0.01),
        inputs_for(base, 2, 20)["input_ids"],
    )
    losses = []
    for _ in range(15):
        losses.append(model(ids, labels=ids).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.5
