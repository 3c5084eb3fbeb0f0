"""A mixture's experts, converted and quantized, against transformers' own loop in float64."""

import copy
import io
import warnings

import peft
import pytest
import torch

import mixprec
from support.architectures import build, inputs_for
from support.contract import relative_error
from support.mixtures import EXPERTS, FORMS, experts, routed
from support.training import gradients, saved_tensors

pytestmark = pytest.mark.filterwarnings("ignore:the model is no language model")
FROZEN = ["int8", "int4", "fp8"]


def passes(layer, input, indices, weights):
    input, weights = input.clone().requires_grad_(), weights.clone().requires_grad_()
    output = layer(input, indices, weights)
    leaves = input, weights, *(x for x in layer.parameters() if x.requires_grad)
    slopes = torch.arange(output.numel()).view_as(output).cos().to(output.dtype)
    return output, *torch.autograd.grad(output, leaves, slopes)


def exact(layer, input, indices, weights):
    return passes(
        mixprec.revert(copy.deepcopy(layer)).double(), input.double(), indices, weights.double()
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("precision", "limit"), [("bf16", 0.015), ("int8", 0.05), ("fp8", 0.2)])
def test_converted_experts_have_stocks_gradients(form, precision, limit):
    layer, arguments = mixprec.convert(experts(form), precision), routed(37)
    found = passes(layer, *arguments)
    assert relative_error(found[0], (expected := exact(layer, *arguments))[0]) > 1e-4
    assert all(relative_error(*pair) < limit for pair in zip(found, expected, strict=True))
    assert not any(x[EXPERTS - 1].any() for x in found[3:] if x.dim() == 3)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("precision", FROZEN)
@pytest.mark.parametrize("activations", ["dynamic", None])
def test_quantized_experts_multiply_by_their_own_weights(form, precision, activations):
    stock = experts(form, inner=64)
    layer = mixprec.quantize(copy.deepcopy(stock), precision, activations)
    assert mixprec.report(layer)[""].precision == precision
    assert relative_error(layer.down_proj + 0, stock.down_proj) < (
        0.01 if precision == "int8" else 0.1
    )
    limit = 1e-5 if activations is None else 0.1 if precision == "fp8" else 0.04
    # One token's routing weights have too few gradients for a relative error.
    for arguments, count in (routed(1), 2), (routed(90), 3):
        pairs = zip(passes(layer, *arguments)[:count], exact(layer, *arguments), strict=False)
        assert all(relative_error(*pair) < limit for pair in pairs)


@pytest.mark.parametrize("change", [mixprec.convert, mixprec.quantize])
def test_no_tokens_keywords_and_wrong_shapes(change):
    layer, (input, indices, weights) = change(experts()), routed(5)
    assert layer(input[:0], indices[:0], weights[:0]).shape == (0, 64)
    named = layer(top_k_weights=weights, hidden_states=input, top_k_index=indices)
    assert named.equal(layer(input, indices, weights))
    with pytest.raises(RuntimeError, match="does not match indices"):
        layer(input[:4], indices, weights)
    with pytest.raises(RuntimeError, match="routing weights"):
        layer(input, indices, weights[:, :1])


@pytest.mark.parametrize("form", ["gated", "interleaved-transposed-biased"])
@pytest.mark.parametrize("precision", FROZEN)
@torch.no_grad()
def test_frozen_experts_are_saved_copied_and_written(form, precision):
    layer, other = (mixprec.quantize(experts(form, inner=64), precision) for _ in range(2))
    arguments, file = routed(9), io.BytesIO()
    other.load_state_dict(layer.state_dict())
    torch.save(layer, file)
    for each in (
        other,
        copy.deepcopy(layer),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert each(*arguments).equal(layer(*arguments))
    before = layer.down_proj + 0
    with pytest.warns(UserWarning, match="rounded"):
        layer.down_proj[2] = 0
    before[2] = 0
    assert (layer.down_proj + 0).equal(before)
    with pytest.raises(ValueError, match="of 6 experts cannot take 2"):
        layer.down_proj.data = before[:2]


@pytest.mark.parametrize("precision", ["int8", "int4"])
@torch.no_grad()
def test_a_tokens_bits_depend_on_neither_backend_nor_threads(precision, set_threads):
    layer, arguments = mixprec.quantize(experts(inner=64), precision), routed(70)
    results = []
    for threads, backend in enumerate(mixprec.backends(), 1):
        set_threads(threads)
        mixprec.set_backend(backend)
        results.append(layer(*arguments))
    mixprec.set_backend(None)
    assert all(x.equal(results[0]) for x in results)


def mixtral():
    return build("MixtralForCausalLM", hidden_size=64, intermediate_size=128)


@pytest.mark.parametrize("change", [mixprec.convert, mixprec.quantize])
def test_report_measures_them(change):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = change(mixtral())
    report = mixprec.report(model, **inputs_for(model))
    row = report["model.layers.0.mlp.experts"]
    assert row.kernel and 1e-4 < row.error < 0.03 and report.coverage > 0.95


def test_a_region_reaches_unconverted_experts():
    model = mixtral()
    with mixprec.autocast("bf16"):
        row = mixprec.report(model, **inputs_for(model))["model.layers.0.mlp.experts"]
    assert row.precision == "bf16" and row.kernel


def test_delayed_scaling_gives_them_no_history():
    model = mixprec.convert(mixtral(), "fp8", mixprec.DelayedScaling())
    model(**inputs_for(model)).logits.sum().backward()
    assert not any("amax" in key for key in model.state_dict() if "experts" in key)
    assert "current scaling" in mixprec.report(model)["model.layers.0.mlp.experts"].note


def test_a_static_calibration_leaves_them_dynamic():
    with mixprec.calibrate(model := mixtral()) as calibration:
        model(**inputs_for(model))
    report = mixprec.report(mixprec.quantize(model, "int8", "static", calibration))
    assert "each expert sees other tokens" in report["model.layers.0.mlp.experts"].note


@pytest.mark.parametrize("change", [mixprec.convert, mixprec.quantize, lambda model: model])
def test_torch_func_runs_them_in_stock(change):
    def gradient(model):
        return torch.func.grad(lambda x: model(inputs_embeds=x).logits.square().sum())(embeddings)

    stock = build("MixtralForCausalLM", hidden_size=64, num_experts_per_tok=4)
    if torch.__version__ < "2.11":  # There transformers' default fails under torch.func by itself.
        stock.set_experts_implementation("eager")
    embeddings = torch.randn(1, 5, 64)
    with mixprec.autocast("bf16"):
        found = gradient(change(copy.deepcopy(stock)))
    assert relative_error(found, gradient(stock)) < 0.05


def test_a_state_with_float_experts_makes_them_stock():
    saved, model = mixprec.quantize(mixtral(), exclude="*.experts"), mixprec.quantize(mixtral())
    with pytest.warns(UserWarning, match="stock again"):
        model.load_state_dict(saved.state_dict())
    assert model(**inputs_for(model)).logits.equal(saved(**inputs_for(model)).logits)


@pytest.mark.parametrize("architecture", ["MixtralForCausalLM", "GptOssForCausalLM"])
@pytest.mark.parametrize("adapts_first", [False, True])
@pytest.mark.filterwarnings("error:a quantized layer")
def test_lora_on_the_stacks_never_decodes_them(architecture, adapts_first):
    def adapted(model):
        names = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=names, init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    def frozen(model):
        return mixprec.quantize(model, "int4", None)

    stock = build(architecture, hidden_size=64, intermediate_size=128, num_experts_per_tok=4)
    model = frozen(adapted(stock)) if adapts_first else adapted(frozen(stock))
    reference, ids = mixprec.revert(copy.deepcopy(model)), inputs_for(stock, 1, 3)["input_ids"]
    for name, parameter in reference.named_parameters():
        parameter.requires_grad_("lora" in name)
    loss, saved = saved_tensors(lambda: model(ids, labels=ids).loss)
    assert max(x.numel() for x in saved if x.is_floating_point()) < 64 * 128
    expected = gradients(reference, reference(ids, labels=ids).loss)
    assert relative_error(gradients(model, loss), expected) < 0.02
    with model.disable_adapter(), reference.disable_adapter():
        assert relative_error(model(ids).logits, reference(ids).logits) < 1e-4
