"""transformers' own arguments, through both ways of loading."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import mixprec
from pretrained.checkpoints import TOKENS, assert_same_model, edit_tensors, llama
from support.architectures import build


def through_transformers(folder, precision, model_class=AutoModelForCausalLM, **options):
    config = mixprec.QuantizationConfig(precision)
    return model_class.from_pretrained(folder, quantization_config=config, **options)


@pytest.fixture(params=[mixprec.from_pretrained, through_transformers])
def load(request):
    return request.param


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.filterwarnings("ignore:.*(does not use|already has a)")
def test_a_new_head_is_left_to_train(load, is_quantized, tmp_path):
    saved = build("BertForMaskedLM", tie_word_embeddings=False)
    (mixprec.quantize(saved) if is_quantized else saved).save_pretrained(tmp_path)
    model = load(tmp_path, "int8", model_class=AutoModelForSequenceClassification, num_labels=5)
    model(TOKENS, labels=torch.tensor([4])).loss.backward()
    assert model.classifier.weight.grad.shape == (5, 32)
    assert 0.01 < model.classifier.weight.std() < 0.03
    expected = saved if is_quantized else mixprec.quantize(saved)
    assert torch.equal(model.bert(TOKENS)[0], expected.bert(TOKENS)[0])


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.filterwarnings("ignore:.*already has a")
def test_a_head_of_another_size(load, is_quantized, tmp_path):
    saved = build("BertForSequenceClassification")
    (mixprec.quantize(saved) if is_quantized else saved).save_pretrained(tmp_path)
    options = {"model_class": type(saved), "num_labels": 5}
    with pytest.raises((ValueError, RuntimeError), match=r"has shape|ignore_mismatched_sizes"):
        load(tmp_path, "int8", **options)
    model = load(tmp_path, "int8", ignore_mismatched_sizes=True, **options)
    assert model(TOKENS).logits.shape == (1, 5)
    assert model.classifier.weight.requires_grad


def test_a_new_head_excuses_no_other_missing_tensor(tmp_path):
    build("BertForMaskedLM").save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("bert.encoder.layer.1.output.dense.bias"))
    with pytest.raises(ValueError, match=r"lacks 'bert\.encoder\.layer\.1\.output\.dense\.bias'"):
        mixprec.from_pretrained(tmp_path, "int8", model_class=AutoModelForSequenceClassification)


def test_attention_dtype_variant_and_device(load, tmp_path):
    llama().bfloat16().save_pretrained(tmp_path, variant="small", max_shard_size="200KB")
    options = {"attn_implementation": "eager", "dtype": "auto", "variant": "small"}
    model = load(tmp_path, "int8", device_map="auto", **options)
    assert model.config._attn_implementation == "eager"
    assert model(TOKENS).logits.dtype == torch.bfloat16
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert_same_model(model, mixprec.quantize(stock))
    assert model.float()(TOKENS).logits.dtype == torch.float32
    with pytest.raises(ValueError, match=r"CPU's memory, not onto \['disk'\]"):
        load(tmp_path, "int8", device_map={"": "disk"}, **options)


def test_fewer_layers_and_loading_info(load, tmp_path):
    llama().save_pretrained(tmp_path)
    options = {"num_hidden_layers": 1, "output_loading_info": True}
    model, info = load(tmp_path, "int8", **options)
    stock, expected = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert info == expected
    assert len(info["unexpected_keys"]) == 9
    assert_same_model(model, mixprec.quantize(stock))


def test_key_mapping(load, tmp_path):
    model = llama()
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda t: t.update({"head.weight": t.pop("lm_head.weight")}))
    loaded = load(tmp_path, "int8", key_mapping={"^head": "lm_head"})
    assert_same_model(loaded, mixprec.quantize(model))


def test_16_bits(load, tmp_path):
    llama().save_pretrained(tmp_path)
    model = load(tmp_path, "bf16")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_same_model(model, mixprec.convert(stock, "bf16"))
    assert not hasattr(model.config, "quantization_config")


def test_a_model_type_that_borrows_a_class(load, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(
        "internlm3", **sizes, num_key_value_heads=2, num_attention_heads=2
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path, "int8"), mixprec.quantize(model))


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.filterwarnings("ignore:.*(does not use|already has a)")
def test_one_tower_of_a_model(load, is_quantized, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    text, vision = sizes | {"vocab_size": 50}, sizes | {"image_size": 32}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    (mixprec.quantize(model) if is_quantized else model).save_pretrained(tmp_path)
    tower = load(tmp_path, "int8", model_class=transformers.CLIPTextModel)
    expected = (model if is_quantized else mixprec.quantize(model)).eval().text_model
    assert torch.equal(tower(TOKENS)[0], expected(TOKENS)[0])


def test_the_users_own_class(load, tmp_path):
    class Config(transformers.PreTrainedConfig):
        model_type = "own"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.layer = torch.nn.Linear(8, 8)
            self.post_init()

    model = Model(Config()).eval()
    model.save_pretrained(tmp_path)
    assert_same_model(load(tmp_path, "int8", model_class=Model), mixprec.quantize(model))


def test_a_config_keeps_its_arguments_through_a_dict_and_an_edit(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path)
    config = mixprec.QuantizationConfig("int8", None, exclude=["lm_head"])
    config.precision = "fp8"
    mixprec.quantize(model, "fp8", None, exclude="lm_head")
    for given in (config, config.to_dict()):
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=given)
        assert_same_model(loaded, model)


def test_threads_leave_transformers_as_it_was(tmp_path):
    model = llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    mixprec.quantize(model)
    tie_weights = transformers.PreTrainedModel.tie_weights
    with ThreadPoolExecutor(4) as pool:
        for loaded in pool.map(mixprec.from_pretrained, [tmp_path] * 12, ["int8"] * 12):
            assert_same_model(loaded, model)
    assert transformers.PreTrainedModel.tie_weights is tie_weights


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"trust_remote_code": True}, ValueError, "takes no trust_remote_code"),
        ({"model_class": "AutoModel"}, TypeError, "model_class must be"),
        ({"num_label": 3}, TypeError, "num_label"),
        ({"dtype": "int8"}, ValueError, "dtype must be"),
        ({"attn_implementation": "fast"}, ValueError, "fast"),
        ({"config": "config.json"}, TypeError, "config must be"),
        ({"exclude": 3}, TypeError, "exclude takes"),
    ],
)
def test_bad_options(options, error, message, tmp_path):
    llama().save_pretrained(tmp_path)
    with pytest.raises(error, match=message):
        mixprec.from_pretrained(tmp_path, "int8", **options)
