"""A quantized model's folder, opened with the tools that users already have."""

import json
import warnings

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import mixprec
from mixprec._compile.timing import timed_parts
from pretrained.checkpoints import TOKENS, assert_same_model, edit_tensors, llama
from support.architectures import build, inputs_for
from support.process import python_output

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog", "runs", "rates", "rose"]
TEXTS = ["a dog runs", "rates rose"]

WITHOUT_MIXPREC = """
import sys, transformers
for cls in (transformers.AutoModel, transformers.AutoModelForCausalLM):
    try:
        cls.from_pretrained(sys.argv[1])
    except RuntimeError as error:
        print("mismatch" in str(error))
import mixprec
print(type(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).lm_head).__name__)
"""

MIXPREC_FIRST = """
import sys, mixprec
from mixprec import *
print("transformers" in sys.modules)
import transformers
print(type(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).lm_head).__name__)
"""


def tokenizer():
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


def section(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


@pytest.mark.parametrize(
    ("program", "printed"),
    [(WITHOUT_MIXPREC, "True True QuantizedLinear"), (MIXPREC_FIRST, "False QuantizedLinear")],
    ids=["imported-last", "imported-first"],
)
def test_loading_raises_until_mixprec_is_imported(program, printed, tmp_path):
    mixprec.quantize(llama()).save_pretrained(tmp_path)
    assert python_output("-c", program, str(tmp_path)).split() == printed.split()


def test_diffusers_raises(tmp_path):
    model = diffusers.PriorTransformer(2, 4, 1, embedding_dim=8)
    mixprec.quantize(model).save_pretrained(tmp_path)
    for low_memory in (False, True):
        with pytest.raises((ValueError, RuntimeError), match="shape"):
            diffusers.PriorTransformer.from_pretrained(tmp_path, low_cpu_mem_usage=low_memory)


def test_pipeline(tmp_path):
    model = mixprec.quantize(build("BertForSequenceClassification"), "fp8")
    model.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    assert section(tmp_path).items() >= {"quant_method": "mixprec", "precision": "fp8"}.items()
    loaded = transformers.pipeline("text-classification", str(tmp_path))
    assert_same_model(loaded.model, model)
    assert loaded(TEXTS) == transformers.pipeline(loaded.task, model, tokenizer=tokenizer())(TEXTS)


def test_sentence_transformer(tmp_path):
    build("BertModel").save_pretrained(tmp_path / "float")
    tokenizer().save_pretrained(tmp_path / "float")
    model = mixprec.quantize(SentenceTransformer(str(tmp_path / "float"), device="cpu"))
    model.save(str(tmp_path / "int8"), create_model_card=False)
    options = {"quantization_config": mixprec.QuantizationConfig("int8")}
    for loaded in (
        SentenceTransformer(str(tmp_path / "int8"), device="cpu"),
        SentenceTransformer(str(tmp_path / "float"), device="cpu", model_kwargs=options),
    ):
        assert (loaded.encode(TEXTS) == model.encode(TEXTS)).all()


def assert_is_fused(call, expected):
    with timed_parts() as parts, warnings.catch_warnings():
        warnings.filterwarnings("error", "the compiled")
        torch.testing.assert_close(call(), expected, rtol=0.02, atol=0.02)
    assert "attention" in [part.name for part in parts if part.reason is None]


def test_a_pipeline_takes_a_compiled_model():
    model = mixprec.quantize(build("BertForSequenceClassification"))

    def scores():
        classify = transformers.pipeline("text-classification", model, tokenizer=tokenizer())
        return [each["score"] for each in classify(TEXTS, batch_size=2)]

    expected = scores()
    mixprec.compile(model)
    assert_is_fused(scores, expected)


def test_a_sentence_transformer_can_be_compiled(tmp_path):
    build("BertModel").save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    model = mixprec.quantize(SentenceTransformer(str(tmp_path), device="cpu"))
    expected = model.encode(TEXTS)
    mixprec.compile(model)
    assert_is_fused(lambda: model.encode(TEXTS), expected)


def test_adapters_on_a_saved_base(tmp_path):
    mixprec.quantize(llama()).save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    plain = base(TOKENS).logits
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    expected = model(TOKENS).logits
    assert not torch.equal(expected, plain)
    fresh = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    for loaded in (
        peft.PeftModel.from_pretrained(fresh, tmp_path / "adapter"),
        peft.AutoPeftModelForCausalLM.from_pretrained(str(tmp_path / "adapter")),
        AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        mixprec.from_pretrained(tmp_path / "adapter"),
    ):
        assert torch.equal(loaded(TOKENS).logits, expected)


def test_an_adapter_brings_its_head(tmp_path):
    build("BertForMaskedLM").save_pretrained(tmp_path / "base")
    options = {"model_class": AutoModelForSequenceClassification, "num_labels": 3}
    base = mixprec.from_pretrained(tmp_path / "base", "int8", **options)
    config = peft.LoraConfig(
        task_type="SEQ_CLS", init_lora_weights=False, modules_to_save=["pooler"]
    )
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    loaded = mixprec.from_pretrained(tmp_path / "adapter", "int8", num_labels=3)
    # The adapter is mapped from its file, and on AMD the order of MKL's sums follows the alignment.
    for parameter in loaded.parameters():
        if type(parameter) is torch.nn.Parameter:
            parameter.data = parameter.data.clone()
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    assert loaded.peft_config["default"].base_model_name_or_path == str(tmp_path / "base")
    (tmp_path / "adapter" / "adapter_model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="Only safetensors"):
        mixprec.from_pretrained(tmp_path / "adapter", "int8")


@pytest.mark.parametrize("saved", ["LlamaForCausalLM", "LlamaModel"])
@pytest.mark.parametrize("cls", [AutoModel, AutoModelForCausalLM])
def test_another_class(saved, cls, tmp_path):
    model = mixprec.quantize(build(saved, tie_word_embeddings=True))
    model.save_pretrained(tmp_path)
    loaded = cls.from_pretrained(tmp_path)
    assert torch.equal(loaded.base_model(TOKENS)[0], model.base_model(TOKENS)[0])
    assert loaded(TOKENS)[0].isfinite().all()


@pytest.mark.parametrize(
    ("architecture", "part"), [("NomicBertForMaskedLM", "nomic_bert"), ("MarianMTModel", "model")]
)
def test_only_a_part_was_quantized(architecture, part, tmp_path):
    model = build(architecture, tie_word_embeddings=False)
    mixprec.quantize(getattr(model, part))
    model.save_pretrained(tmp_path)
    inputs = inputs_for(model)
    for loaded in (type(model).from_pretrained(tmp_path), mixprec.from_pretrained(tmp_path)):
        assert torch.equal(loaded(**inputs)[0], model(**inputs)[0])


def test_a_float_model_that_shares_the_config_stays_float(tmp_path):
    model = llama()
    mixprec.quantize(type(model)(model.config))
    model.save_pretrained(tmp_path)
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path), model)


def test_revert_takes_the_section_away(tmp_path):
    mixprec.revert(mixprec.quantize(llama())).save_pretrained(tmp_path)
    assert section(tmp_path) is None


def test_reverting_a_part_leaves_the_section(tmp_path):
    model = mixprec.quantize(llama())
    mixprec.revert(model.model)
    model.save_pretrained(tmp_path)
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path), model)


def test_a_lost_scale_is_an_error_in_transformers_too(tmp_path):
    mixprec.quantize(llama()).save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("lm_head.weight_scale"))
    with pytest.raises(ValueError, match=r"model\.safetensors: 'lm_head\.weight'.*is missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_pickled_files_and_state_dicts(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path)
    state = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    torch.save(state, tmp_path / "pytorch_model.bin")
    options = {"quantization_config": {"quant_method": "mixprec", "precision": "fp8"}}
    from_file = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    given = type(model).from_pretrained(None, config=model.config, state_dict=state, **options)
    mixprec.quantize(model, "fp8")
    assert_same_model(from_file, model)
    assert_same_model(given, model)
