"""Whole programs of the kinds that IPEX's users write, on small models."""

import copy

import pytest
import torch
from torch import nn

from mixprec._compile.timing import timed_parts
from mixprec._torch.dynamo import register_backend
from mixprec.compat import ipex
from mixprec.compat.ipex.quantization import convert, prepare
from support.architectures import build
from support.contract import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")

IMAGES = torch.arange(4 * 3 * 8 * 8.0).view(4, 3, 8, 8).sin()
TOKENS = torch.arange(3, 17).view(2, 7)


def cnn():
    norm = nn.BatchNorm2d(8)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
    return nn.Sequential(nn.Conv2d(3, 8, 3), norm, nn.ReLU(), *head).eval()


def deployed(model, example, path):
    with torch.no_grad():
        traced = torch.jit.trace(model, example, check_trace=False, strict=False)
        torch.jit.freeze(traced).save(path)
    return torch.jit.freeze(torch.jit.load(path).eval())


def test_static_int8_is_traced_frozen_saved_and_loaded(tmp_path):
    stock = cnn()
    prepared = prepare(stock, ipex.quantization.default_static_qconfig, example_inputs=IMAGES[:1])
    prepared(IMAGES)
    model = convert(prepared)
    loaded, larger = deployed(model, IMAGES[:1], tmp_path / "m.pt"), IMAGES.repeat(1, 1, 2, 1)
    for _ in range(3):  # TorchScript optimizes after its first calls.
        assert torch.equal(loaded(larger), model(larger))
    assert 0 < relative_error(loaded(larger), stock(larger)) < 0.02


def test_a_dynamic_int8_bert_is_traced_frozen_saved_and_loaded(tmp_path):
    stock = build("BertModel")
    mapping = ipex.quantization.default_dynamic_qconfig_mapping
    loaded = deployed(convert(prepare(stock, mapping, TOKENS)), TOKENS, tmp_path / "m.pt")
    assert 0 < relative_error(loaded(TOKENS + 9)["pooler_output"], stock(TOKENS + 9)[1]) < 0.03


def test_bf16_is_traced_under_autocast(tmp_path):
    stock = cnn()
    with torch.autocast("cpu"):
        loaded = deployed(ipex.optimize(stock, dtype=torch.bfloat16), IMAGES, tmp_path / "m.pt")
        results = [loaded(-IMAGES) for _ in range(3)]
    assert 0 < relative_error(results[-1], stock(-IMAGES)) < 0.02


def test_the_ipex_backend_is_ours():
    stock = cnn()
    model = ipex.optimize(stock, dtype=torch.bfloat16, weights_prepack=False)
    model = torch.compile(model, backend="ipex", options={"max_autotune": True})
    with torch.no_grad(), torch.autocast("cpu"), timed_parts() as parts:
        result = model(IMAGES)
    assert parts  # Only our backend reports them.
    assert 0 < relative_error(result, stock(IMAGES)) < 0.02


def test_a_backend_that_has_the_name_already_is_kept():
    torch._dynamo.register_backend(lambda graph, inputs: lambda x: [x + 7], name="taken")
    with pytest.warns(UserWarning, match="already has a backend 'taken'"):
        register_backend("taken", ipex._backend.backend)
    assert torch.compile(lambda x: x + 1, backend="taken")(torch.zeros(())) == 7


def test_fast_bert_needs_no_autocast():
    stock = build("BertModel")
    result = ipex.fast_bert(stock, dtype=torch.bfloat16)(TOKENS)[1]
    assert result.dtype == torch.bfloat16
    assert relative_error(result, stock(TOKENS)[1]) < 0.03


@pytest.fixture
def llama():
    return build("LlamaForCausalLM", num_hidden_layers=1)


def error_of(model, stock):
    with torch.no_grad():
        return relative_error(model(TOKENS).logits, stock(TOKENS).logits)


def test_a_deployed_language_model_is_fused_and_generates(llama):
    model = ipex.llm.optimize(llama)
    options = {"max_new_tokens": 1, "do_sample": False, "num_beams": 2}
    with torch.inference_mode(), timed_parts() as parts:
        assert torch.equal(model.generate(TOKENS, **options), llama.generate(TOKENS, **options))
    assert any(part.reason is None for part in parts)


WEIGHT_ONLY = ipex.quantization.get_weight_only_quant_qconfig_mapping()


@pytest.mark.parametrize(
    "options", [{"dtype": torch.bfloat16}, {"quantization_config": WEIGHT_ONLY}]
)
@pytest.mark.parametrize("inplace", [False, True])
def test_a_language_model_in_low_precision(llama, options, inplace):
    given = copy.deepcopy(llama)
    model = ipex.optimize_transformers(given, inplace=inplace, deployment_mode=False, **options)
    assert 1e-3 < error_of(model, llama) < 0.02
    assert model is given if inplace else error_of(given, llama) == 0


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantized_language_model_takes_its_dtype(llama, tied):
    if tied:
        llama.lm_head.weight = llama.model.embed_tokens.weight
    options = {"quantization_config": WEIGHT_ONLY, "deployment_mode": False}
    model = ipex.llm.optimize(llama, dtype=torch.bfloat16, **options)
    assert model.model.embed_tokens(TOKENS).dtype == model(TOKENS).logits.dtype == torch.bfloat16
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert "quantized=int8" in repr(model.lm_head)
    assert 1e-3 < error_of(model, llama) < 0.03


def test_the_layers_that_are_not_quantized_take_the_dtype():
    stock, options = cnn(), {"quantization_config": WEIGHT_ONLY, "deployment_mode": False}
    model = ipex.llm.optimize(stock, dtype=torch.bfloat16, **options)
    assert model[0].weight.dtype == torch.bfloat16
    assert relative_error(model(IMAGES), stock(IMAGES)) < 0.02


@pytest.mark.filterwarnings("ignore:in place of SmoothQuant")
@pytest.mark.parametrize("smooth", [True, False])
def test_a_language_model_is_calibrated_in_one_run_and_deployed_in_another(llama, smooth, tmp_path):
    mapping, path = ipex.quantization.default_static_qconfig_mapping, tmp_path / "qconfig.json"
    if smooth:
        mapping = ipex.quantization.get_smooth_quant_qconfig_mapping(alpha=0.5)
    options = {"quantization_config": mapping, "deployment_mode": False}
    with pytest.warns(UserWarning, match="stays in float"):
        prepared = prepare(ipex.llm.optimize(llama, **options), mapping, example_inputs=TOKENS)
    assert error_of(prepared, llama) == 0
    prepared.save_qconf_summary(qconf_summary=path)
    model = ipex.llm.optimize(llama, qconfig_summary_file=path, **options)
    assert 1e-3 < error_of(model, llama) < 0.05
    assert error_of(model, convert(prepared)) == 0


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"low_precision_checkpoint": {}}, NotImplementedError),
        ({"qconfig_summary_file": "qconfig.json"}, ValueError),
        ({"device": "xpu"}, ValueError),
        ({"dtype": torch.int8}, ValueError),
    ],
)
def test_what_llm_optimize_refuses(options, error):
    with pytest.raises(error, match=next(iter(options))):
        ipex.llm.optimize(cnn(), **options)


def test_llm_optimize_refuses_a_model_that_still_has_its_observers():
    mapping = ipex.quantization.default_static_qconfig_mapping
    with pytest.raises(ValueError, match="is prepared"):
        ipex.llm.optimize(prepare(nn.Linear(4, 4).eval(), mapping))


def test_llm_optimize_leaves_a_training_model_alone():
    model = cnn().train()
    with pytest.warns(UserWarning, match="only an eval model"):
        assert ipex.llm.optimize(model, dtype=torch.bfloat16) == (model, None)


def test_the_math_mode(fresh_toggles):
    a, b = torch.randn(2, 32, 32)
    exact, rounded = a.double() @ b.double(), a.bfloat16().double() @ b.bfloat16().double()
    for mode, expected in ((ipex.FP32MathMode.BF32, rounded), (ipex.FP32MathMode.FP32, exact)):
        ipex.set_fp32_math_mode(mode=mode, device="cpu")
        with pytest.raises(NotImplementedError, match="TF32"):
            ipex.set_fp32_math_mode(ipex.FP32MathMode.TF32)
        assert ipex.get_fp32_math_mode() is mode
        assert relative_error(a @ b, expected) < 2e-4


def test_onednn_fusion_is_the_jit_flag(fresh_toggles):
    ipex.enable_onednn_fusion(False)
    assert not ipex.get_jit_opt()
