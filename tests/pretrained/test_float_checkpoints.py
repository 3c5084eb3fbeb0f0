"""Float checkpoints give what stock loading and then quantize or convert give."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import mixprec
from pretrained.checkpoints import (
    TOKENS,
    assert_same_model,
    edit_json,
    edit_tensors,
    llama,
    randomised,
    tiny,
)


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return randomised(transformers.ResNetForImageClassification(config))


MODELS = {
    "llama": llama,
    "tied": lambda: llama(tie_word_embeddings=True),
    "gpt2": lambda: tiny("GPT2LMHeadModel", bos_token_id=0, eos_token_id=0),
    "bert": lambda: tiny("BertForMaskedLM", intermediate_size=32),
    "t5": lambda: tiny("T5ForConditionalGeneration", d_ff=32, d_kv=8, num_decoder_layers=1),
    "renamed": lambda: tiny("ViTModel", intermediate_size=32, image_size=32),
    "attention": lambda: tiny("SiglipVisionModel", intermediate_size=32, image_size=32),
    "resnet": resnet,
}


def stock(model, folder, dtype=torch.float32):
    return type(model).from_pretrained(folder, dtype=dtype)


def run(model):
    if model.main_input_name == "pixel_values":
        return model(torch.linspace(-1, 1, 3072).view(1, 3, 32, 32).to(model.dtype))[0]
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(TOKENS, **extra)[0]


@pytest.mark.parametrize(
    ("kind", "precision"),
    [(kind, "int8") for kind in MODELS] + [("gpt2", "fp8"), ("resnet", "fp8")],
)
def test_equals_quantize_and_survives_saving(kind, precision, tmp_path):
    model = MODELS[kind]()
    model.save_pretrained(tmp_path / "float", max_shard_size="200KB")
    loaded = mixprec.from_pretrained(tmp_path / "float", precision)
    expected = mixprec.quantize(stock(model, tmp_path / "float"), precision)
    assert_same_model(loaded, expected)
    assert torch.equal(run(loaded), run(expected))

    for index, saved in enumerate([loaded, expected]):
        saved.save_pretrained(tmp_path / str(index), max_shard_size="50KB")
        assert_same_model(mixprec.from_pretrained(tmp_path / str(index), precision), expected)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("tied", torch.bfloat16), ("resnet", torch.bfloat16), ("t5", torch.float16)]
)
def test_16_bits_equal_convert(kind, dtype, tmp_path):
    model = MODELS[kind]()
    model.save_pretrained(tmp_path)
    loaded = mixprec.from_pretrained(tmp_path, dtype)
    expected = mixprec.convert(stock(model, tmp_path, dtype), dtype)
    assert_same_model(loaded, expected)
    assert torch.equal(run(loaded), run(expected))


def test_fp16_overflow_is_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors["model.norm.weight"].fill_(1e5))
    with pytest.raises(ValueError, match=r"model\.norm\.weight.*range of fp16"):
        mixprec.from_pretrained(tmp_path, "fp16")


def test_fused_experts_are_joined_and_quantized(tmp_path):
    model = tiny("MixtralForCausalLM", intermediate_size=32, num_key_value_heads=2)
    model.save_pretrained(tmp_path)
    loaded = mixprec.from_pretrained(tmp_path, "int8")
    assert mixprec.report(loaded).coverage > 0.95
    assert_same_model(loaded, mixprec.quantize(stock(model, tmp_path)))


def test_old_gpt2_keys(tmp_path):
    def age(tensors):
        for key in list(tensors):
            tensors[key.removeprefix("transformer.")] = tensors.pop(key)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)

    model = MODELS["gpt2"]()
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, age)
    assert_same_model(mixprec.from_pretrained(tmp_path, "int8"), mixprec.quantize(model))


def test_old_bert_keys_and_another_head(tmp_path):
    def age(tensors):
        for key in list(tensors):
            old = key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[old] = tensors.pop(key)
        tensors["cls.seq_relationship.weight"] = torch.ones(2, 24)

    model = MODELS["bert"]()
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, age)
    with pytest.warns(UserWarning, match="does not use.*seq_relationship") as caught:
        loaded = mixprec.from_pretrained(tmp_path, "int8")
    assert caught[0].filename == __file__
    assert_same_model(loaded, mixprec.quantize(model))


def test_batch_norm_counters_may_be_absent(tmp_path):
    model = resnet()
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda t: [t.pop(key) for key in list(t) if "num_batches" in key])
    assert_same_model(mixprec.from_pretrained(tmp_path, "int8"), mixprec.quantize(model))


@pytest.mark.parametrize("factor", [1.0, 2.0])
def test_a_stored_head_stays_tied_only_if_equal(factor, tmp_path):
    model = MODELS["tied"]()
    model.save_pretrained(tmp_path)
    head = {"lm_head.weight": model.lm_head.weight.detach() * factor}
    edit_tensors(tmp_path, lambda tensors: tensors.update(head))
    loaded = mixprec.from_pretrained(tmp_path, "int8")
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (factor == 1)
    assert_same_model(loaded, mixprec.quantize(stock(model, tmp_path)))


@pytest.mark.parametrize("in_config", [False, True])
def test_generate_follows_the_checkpoint(in_config, tmp_path):
    model = llama(eos_token_id=None)
    model.generation_config.max_length = 11
    model.save_pretrained(tmp_path)
    if in_config:
        (tmp_path / "generation_config.json").unlink()
        edit_json(tmp_path / "config.json", lambda config: config.update(max_length=11))
    with torch.inference_mode():
        loaded = mixprec.from_pretrained(str(tmp_path), "int8")
    assert not any(tensor.is_inference() for tensor in loaded.state_dict().values())
    generated = loaded.generate(TOKENS)
    assert generated.shape == (1, 11)
    assert torch.equal(generated, mixprec.quantize(model).generate(TOKENS))


@pytest.mark.parametrize(
    "options",
    [
        {"activations": None},
        {"activations": "per_row", "exclude": "lm_head"},
        {"include": "*.mlp", "exclude": lambda name, layer: "down" in name},
        {"activations": "static"},
    ],
    ids=["weights-only", "half-a-tie", "filters", "static"],
)
def test_options_are_those_of_quantize(options, tmp_path):
    model = MODELS["tied"]()
    model.save_pretrained(tmp_path / "float")
    if options.get("activations") == "static":
        with mixprec.calibrate(model) as calibration:
            model(TOKENS)
        calibration.save(tmp_path / "ranges.json")
        options = options | {"calibration": tmp_path / "ranges.json"}
    loaded = mixprec.from_pretrained(tmp_path, "int8", subfolder="float", **options)
    assert_same_model(loaded, mixprec.quantize(model, **options))
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(mixprec.from_pretrained(tmp_path / "saved"), model)


def test_half_of_a_tie_alone_is_reported(tmp_path):
    MODELS["tied"]().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="found no layer") as caught:
        mixprec.from_pretrained(tmp_path, "int8", include="lm_head")
    assert caught[0].filename == __file__


def test_bf16_weights_are_widened_only_in_pieces(tmp_path):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if type(result) is torch.Tensor and result.is_cpu and result.element_size() > 2:
                self.size = max(self.size, result.numel())
            return result

    model = llama(vocab_size=20000, tie_word_embeddings=True).bfloat16()
    model.save_pretrained(tmp_path)
    with Largest() as largest:
        mixprec.from_pretrained(tmp_path, "int8")
    assert 0 < largest.size < model.lm_head.weight.numel() / 4


def test_the_model_does_not_depend_on_its_files(tmp_path):
    llama().save_pretrained(tmp_path)
    loaded = mixprec.from_pretrained(tmp_path, "int8", exclude="lm_head")
    expected, file = run(loaded), tmp_path / "model.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    assert torch.equal(run(loaded), expected)


def test_only_the_checkpoint_is_downloaded(tmp_path, monkeypatch):
    llama().save_pretrained(tmp_path / "c0ffee", max_shard_size="500KB")
    calls = []

    def download(name, **options):
        calls.append(options)
        return str(tmp_path / "c0ffee")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    loaded = mixprec.from_pretrained("someone/tiny", "fp8", revision="v2")
    assert loaded.name_or_path == "someone/tiny"
    assert [call["revision"] for call in calls] == ["v2", "c0ffee"]
    shards = sorted(file.name for file in (tmp_path / "c0ffee").glob("*.safetensors"))
    assert calls[1]["allow_patterns"] == shards
