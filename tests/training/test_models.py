"""What a compiled training step fuses, keeps and returns."""

import copy
import functools

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mixprec
from support.architectures import VOCABULARY, build
from support.compiled import Wrapped
from support.contract import relative_error
from support.training import call_whole, gradients, saved_tensors, steps_of


def llama(**changes):
    return build("LlamaForCausalLM", **changes).train()


def tokens(batch=3, length=11):
    ids = torch.randint(3, VOCABULARY, (batch, length))
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100), "use_cache": False}


def with_lora(model):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def assert_same_step(model, eager, inputs, limit):
    output, expected = call_whole(model, **inputs), eager(**inputs)
    steps = steps_of(output.loss)
    assert abs(output.loss / expected.loss - 1) < limit / 10
    found, wanted = gradients(model, 3 * output.loss), gradients(eager, 3 * expected.loss)
    assert relative_error(found, wanted) < limit
    return output, steps


@pytest.mark.parametrize("logits", [True, False])
def test_a_llama_is_fused(logits):
    eager = llama(num_hidden_layers=1)
    model = mixprec.compile(copy.deepcopy(eager), logits=logits)
    output, steps = assert_same_step(model, eager, tokens() | {"num_items_in_batch": 7}, 1e-5)
    fused = {"Normalize": 3, "Rotate": 2, "Attention": 1, "Activate": 1}
    assert steps.items() >= (fused | {"CrossEntropy" if logits else "HeadLoss": 1}).items()
    assert (output.logits is not None) == logits


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: mixprec.convert(llama(), "int8"), 0.1),
        (lambda: mixprec.convert(llama().bfloat16()), 0.03),
        (lambda: mixprec.convert(llama(), "fp8", mixprec.BlockScaling()), 0.2),
        (lambda: mixprec.convert(llama(), "fp8", mixprec.DelayedScaling()), 0.3),
        (lambda: with_lora(mixprec.quantize(llama(tie_word_embeddings=True))), 0.1),
        (lambda: build("Gemma2ForCausalLM", final_logit_softcapping=0.5).train(), 1e-5),
    ],
    ids=["int8", "bf16 tensors", "blocks", "delayed", "LoRA", "soft cap"],
)
def test_logits_are_never_held(make, limit):
    eager, inputs = make(), tokens()
    model = mixprec.compile(copy.deepcopy(eager), logits=False)
    output, steps = assert_same_step(model, eager, inputs, limit)
    assert output.logits is None and steps["HeadLoss"] == 1
    _, saved = saved_tensors(lambda: model(**inputs))
    assert all(x.shape not in ((33, VOCABULARY), (3, 11, VOCABULARY)) for x in saved)


@torch.no_grad()
def test_only_a_language_model_with_labels_loses_its_logits():
    eager, inputs = llama(num_hidden_layers=1).eval(), tokens()
    model = copy.deepcopy(mixprec.compile(copy.deepcopy(eager), logits=False))
    output = model(**inputs)
    assert output.logits is None and torch.allclose(output.loss, eager(**inputs).loss)
    assert model(inputs["input_ids"]).logits is not None
    assert model.forward.run_eagerly(**inputs, return_dict=False)[1] is None
    assert mixprec.compile(model).forward.run_eagerly(**inputs).logits is not None
    classifier = mixprec.compile(build("BertForSequenceClassification"), logits=False)
    labels = torch.zeros(3, dtype=torch.int64)
    assert classifier.forward.run_eagerly(inputs["input_ids"], labels=labels).logits is not None


def test_fp8_keeps_8_bits():
    block = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    model, input = mixprec.compile(mixprec.convert(block, "fp8")), torch.randn(100, 64)
    model(input)
    _, saved = saved_tensors(lambda: model(input))
    assert [x.itemsize for x in saved if x.dim() == 2 and len(x) == 100] == [1] * 4


def encoder(p):
    return nn.Sequential(nn.TransformerEncoderLayer(32, 2, 64, p, F.gelu, batch_first=True))


def test_a_converted_encoder_layer_is_fused_with_its_dropout():
    model, input = mixprec.compile(mixprec.convert(encoder(0.2))), torch.randn(2, 9, 32)
    outputs = [(torch.manual_seed(seed), call_whole(model, input))[1] for seed in (1, 1, 2)]
    assert torch.equal(*outputs[:2]) and not torch.equal(*outputs[1:])
    steps = steps_of(outputs[0])
    assert (steps["Attention"], steps["Normalize"], steps["Activate"]) == (1, 2, 1)


def seeded_gradients(model, call):
    torch.manual_seed(5)
    return gradients(model, call().square().sum())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_checkpoint_around_it_draws_the_same_masks(reentrant, attention):
    bert = build("BertModel", num_hidden_layers=1, attention_probs_dropout_prob=0.5).train()
    bert.set_attn_implementation(attention)
    model = mixprec.compile(Wrapped(lambda x: bert.encoder(x)[0][..., :5], bert))
    input = torch.randn(2, 9, bert.config.hidden_size, requires_grad=True)
    steps = steps_of(call_whole(model, input))
    assert (steps["Attention"], steps["Dropout"]) == (1, 2)
    expected = seeded_gradients(model, lambda: model(input))
    found = seeded_gradients(model, lambda: checkpoint(model, input, use_reentrant=reentrant))
    assert relative_error(found, expected) < 1e-4


def test_a_checkpoint_inside_it_recomputes_with_the_same_masks():
    plain, inputs = mixprec.convert(llama(attention_dropout=0.5)), tokens()
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable()
    found, counts = [], []
    for each in map(mixprec.compile, (plain, model)):
        found.append(seeded_gradients(each, lambda each=each: call_whole(each, **inputs).loss))
        counts.append(len(saved_tensors(functools.partial(each, **inputs))[1]))
    assert relative_error(*found) < 0.01 and counts[1] < 0.6 * counts[0]


@pytest.mark.parametrize(
    "region", [lambda: torch.autocast("cpu"), lambda: mixprec.autocast("bf16")]
)
def test_it_follows_a_region(region):
    eager = llama(num_hidden_layers=1)
    model, inputs = mixprec.compile(copy.deepcopy(eager), logits=False), tokens()
    with region():
        output, expected = call_whole(model, **inputs), eager(**inputs)
    assert 0 < relative_error(gradients(model, output.loss), gradients(eager, expected.loss)) < 0.03


def test_a_parameters_hook_runs_once():
    model, seen = mixprec.compile(llama(num_hidden_layers=1), logits=False), []
    model.lm_head.weight.register_hook(seen.append)
    model(**tokens()).loss.backward()
    assert len(seen) == 1 and torch.equal(seen[0], model.lm_head.weight.grad)


@pytest.mark.parametrize("option", ["create_graph", "is_grads_batched"])
def test_what_the_backward_pass_cannot_give_is_refused(option):
    model, input = mixprec.compile(nn.Sequential(nn.GELU())), torch.randn(5, requires_grad=True)
    slopes = torch.ones(5) if option == "create_graph" else torch.eye(5)
    with pytest.raises(RuntimeError, match=f"does not support {option}=True"):
        torch.autograd.grad(model(input), input, slopes, **{option: True})


@torch.no_grad()
def test_a_tuple_keeps_all_its_losses():
    model = mixprec.compile(build("MixtralForCausalLM", output_router_logits=True), logits=False)
    _, auxiliary, logits, *_ = model.forward.run_eagerly(**tokens(), return_dict=False)
    assert auxiliary.dim() == 0 and logits is None
