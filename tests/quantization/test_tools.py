"""transformers, peft and accelerate treat a quantized model as they treat a stock one."""

import copy
import gc
import weakref

import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from torch import nn

import accelerate
import mixprec
from support.contract import relative_error
from support.quantized import quantized_copy, snapshot, tied_model, tiny_gpt2, tokens

pytestmark = pytest.mark.filterwarnings("ignore:values that are written", "ignore:.*fan_in_fan_out")
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama(kind=transformers.LlamaForCausalLM, **options):
    return kind(transformers.LlamaConfig(**SIZES, intermediate_size=48, **options)).eval()


def codes_in(model):
    return {key for key, x in model.state_dict().items() if x.element_size() == 1}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("size", "mean"), [(56, False), (56, True), (40, False)])
def test_resizing_embeddings(tied, size, mean, tmp_path):
    model, ids = mixprec.quantize(llama(tie_word_embeddings=tied), "int8", None), tokens() % 40
    stock, codes = mixprec.revert(copy.deepcopy(model)), codes_in(model)
    before = model(ids).logits
    for each in stock, model:
        torch.manual_seed(0)
        each.resize_token_embeddings(size, mean_resizing=mean)
    assert relative_error(model(ids).logits[..., :40], before[..., :40]) < 1e-5
    assert relative_error(model(ids + size - 40).logits, stock(ids + size - 40).logits) < 0.02
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    model.save_pretrained(tmp_path)
    for load in transformers.AutoModelForCausalLM.from_pretrained, mixprec.from_pretrained:
        assert torch.equal(load(tmp_path)(ids + size - 40).logits, model(ids + size - 40).logits)
    if not tied:  # transformers makes a new head.
        mixprec.quantize(model)
    assert codes_in(model) == codes


@pytest.mark.parametrize("make", [llama, tiny_gpt2, lambda: llama().bfloat16()])
@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_adapters_that_take_a_part_of_the_weight(make, init):
    model = mixprec.quantize(make(), "int8", None)
    expected, codes = model(tokens()).logits, len(codes_in(model))
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=init)
    model = peft.get_peft_model(model, config).eval()
    assert relative_error(model(tokens()).logits, expected) < 0.03
    assert len(codes_in(model)) == codes


@pytest.mark.parametrize("make", [llama, tiny_gpt2])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
@pytest.mark.parametrize("safe", [False, True])
def test_merging(make, options, safe):
    model = mixprec.quantize(make(), "int8", None)
    base, codes = model(tokens()).logits, codes_in(model)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config).eval()
    adapted = model(tokens()).logits
    assert relative_error(adapted, base) > 0.3
    model.merge_adapter(safe_merge=safe)
    assert relative_error(model(tokens()).logits, adapted) < 0.03
    model.unmerge_adapter()
    assert relative_error(model(tokens()).logits, adapted) < 0.05
    merged = model.merge_and_unload(safe_merge=safe)
    assert relative_error(merged(tokens()).logits, adapted) < 0.05
    assert codes_in(merged) == codes


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (
            lambda: llama(transformers.LlamaForSequenceClassification, pad_token_id=0),
            {"task_type": "SEQ_CLS"},
        ),
        (
            lambda: llama(tie_word_embeddings=True),
            {"modules_to_save": ["lm_head", "embed_tokens", "mlp"]},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_modules_to_save_train_and_load_again(make, options, tmp_path):
    base = mixprec.quantize(make())
    expected, fresh = base(tokens()).logits, copy.deepcopy(base)
    config = peft.LoraConfig(target_modules=["q_proj"], **options)
    model = peft.get_peft_model(base, config).eval()
    saved = {n: (x, x.clone()) for n, x in model.named_parameters() if "modules_to_save" in n}
    model(tokens()).logits.square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert saved and not any(torch.equal(*pair) for pair in saved.values())
    with model.disable_adapter():
        assert torch.equal(model(tokens()).logits, expected)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    loaded = peft.PeftModel.from_pretrained(fresh, tmp_path)
    assert torch.equal(loaded(tokens()).logits, model(tokens()).logits)
    model.add_adapter("second", config)
    assert not any("modules_to_save" in key for key in codes_in(model))


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_one_file_holds_a_model_and_its_state_dict(precision, tmp_path):
    model = mixprec.quantize(tied_model(), precision)
    torch.save([model, model.state_dict()], tmp_path / "both")
    loaded, state = torch.load(tmp_path / "both", weights_only=False)
    assert snapshot(loaded) == snapshot(model)
    loaded.load_state_dict(state)
    assert snapshot(loaded) == snapshot(model)


def on_disk(*names):
    def offload(model, folder):
        places = {name: "disk" if name in names else "cpu" for name, _ in model.named_children()}
        accelerate.dispatch_model(model, places, offload_dir=folder)

    return offload


OFFLOADS = {
    "cpu": lambda model, _: accelerate.cpu_offload(model),
    "disk": accelerate.disk_offload,
    "half of a tie": on_disk("3", "4"),
    "both of a tie": on_disk("0", "1", "4"),
    "own copy": lambda model, _: add_hook_to_module(model[3], AlignDevicesHook("cpu", True)),
}


@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize(("precision", "dtype"), [("int8", torch.float32), ("fp8", torch.bfloat16)])
def test_offloading(offload, precision, dtype, tmp_path):
    model = quantized_copy(tied_model().to(dtype), precision, "static", tokens())
    expected, before = model(tokens()), snapshot(model)
    OFFLOADS[offload](model, tmp_path)
    for mode in [torch.enable_grad, torch.inference_mode, torch.no_grad] * 2:
        with mode():
            assert torch.equal(model(tokens()), expected)
        assert any(x.is_meta for x in model.state_dict().values())
    assert (model[3].weight.shape, model[3].weight.dtype) == ((32, 32), dtype)
    with pytest.raises(RuntimeError, match="remove_hook_from_module"):
        mixprec.revert(model)
    remove_hook_from_module(model, recurse=True)
    assert snapshot(model) == before
    assert relative_error(mixprec.revert(model)(tokens()), expected) < 0.1


def test_offloading_frees_the_codes_and_follows_writes(tmp_path):
    model = mixprec.quantize(tiny_gpt2())
    for folder in "first", "second":
        weight = model.transformer.h[0].mlp.c_fc.weight
        weight[:4] *= 3
        expected = model(tokens()).logits.detach()
        codes = weakref.ref(weight.codes.untyped_storage())
        del weight
        accelerate.disk_offload(model, tmp_path / folder)
        assert torch.equal(model(tokens()).logits, expected)
        gc.collect()
        assert codes() is None
        remove_hook_from_module(model, recurse=True)
    other = accelerate.disk_offload(mixprec.quantize(tiny_gpt2()), tmp_path / "first")
    with pytest.raises(ValueError, match="not the codes"):
        other(tokens())


@pytest.mark.parametrize("change", [mixprec.convert, mixprec.quantize])
@pytest.mark.parametrize("preloaded", [None, ["TransformerEncoderLayer"]])
def test_offloaded_attention(change, preloaded):
    layer, x = change(nn.TransformerEncoderLayer(8, 2, 16).eval()), torch.randn(3, 2, 8)
    expected = layer(x)
    assert torch.equal(accelerate.cpu_offload(layer, preload_module_classes=preloaded)(x), expected)
