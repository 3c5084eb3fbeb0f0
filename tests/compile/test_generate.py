"""``generate`` on a compiled model, with transformers' own cache."""

import copy
import weakref

import peft
import pytest
import torch
import transformers

import mixprec
from mixprec._hf import caches
from support.architectures import VOCABULARY, build
from support.compiled import run_fused

pytestmark = pytest.mark.filterwarnings("error:the compiled")
NAME = "cache" if "cache" in transformers.generation.utils.ALL_CACHE_NAMES else "past_key_values"


def pair(architecture, **changes):
    eager = build(architecture, **changes)
    eager.generation_config.eos_token_id = None
    return mixprec.compile(copy.deepcopy(eager)), eager


@pytest.fixture(scope="module")
def llama():
    return pair("LlamaForCausalLM", num_attention_heads=4, max_position_embeddings=1024)


def prompts(batch, length):
    return torch.randint(3, VOCABULARY, (batch, length))


def assert_generates_alike(model, eager, ids, tokens=6, **options):
    results = []
    for each in model, eager:
        torch.manual_seed(3)
        results.append(
            each.generate(
                ids,
                max_new_tokens=tokens,
                return_dict_in_generate=True,
                output_logits=True,
                **options,
            )
        )
    assert torch.equal(results[0].sequences, results[1].sequences)
    torch.testing.assert_close(results[0].logits, results[1].logits, rtol=1e-3, atol=1e-4)


def test_the_cache_grows_without_a_capture(llama, captures):
    assert_generates_alike(*llama, prompts(1, 250), 20)
    assert_generates_alike(*llama, prompts(1, 2))
    assert len(captures) <= 2


@pytest.mark.parametrize(
    "options", [{"do_sample": True}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_ways_to_decode(llama, options):
    assert_generates_alike(*llama, prompts(1, 4).repeat(1, 3), **options)


def test_streaming(llama):
    class Streamer(list):
        put, end = list.append, lambda self: self.append(None)

    ids, streamer = prompts(1, 5), Streamer()
    llama[0].generate(ids, max_new_tokens=6, streamer=streamer)
    assert streamer.pop() is None and len(streamer) == 7
    expected = llama[1].generate(ids, max_new_tokens=6)[0]
    assert torch.equal(torch.cat([part.flatten() for part in streamer]), expected)


def test_a_padded_batch(llama):
    mask = (torch.arange(9) >= torch.tensor([[0], [4], [7]])).long()
    assert_generates_alike(*llama, prompts(3, 9), attention_mask=mask)


@torch.no_grad()
def test_a_cache_of_the_users_is_appended_to_in_place(llama):
    model, eager = llama
    ids, cache = prompts(1, 12), transformers.DynamicCache()
    expected = eager(ids).logits

    def step(at, cache):
        output, fused, _ = run_fused(model, ids[:, at : at + 1], **{NAME: cache})
        assert fused.count("attention") == 2 and cache.get_seq_length() == at + 1
        torch.testing.assert_close(output.logits[:, 0], expected[:, at], rtol=1e-3, atol=1e-4)
        return cache.layers[0].keys

    eager(ids[:, :5], **{NAME: cache})
    first, second = step(5, cache), step(6, cache)
    assert (
        first.data_ptr() == second.data_ptr() and type(cache.layers[0]) is transformers.DynamicLayer
    )
    kept, branch = second.clone(), copy.deepcopy(cache)
    cache.crop(-2)
    model(ids[:, :1], **{NAME: cache})
    assert torch.equal(second, kept)
    step(7, branch)
    torch.testing.assert_close(
        eager(ids[:, 8:], **{NAME: branch}).logits, expected[:, 8:], rtol=1e-3, atol=1e-4
    )


@torch.no_grad()
def test_a_reordered_cache_frees_its_old_memory_at_once(llama):
    model, cache, old = llama[0], transformers.DynamicCache(), []
    model(prompts(2, 5), **{NAME: cache})
    for _ in range(4):
        cache.reorder_cache(torch.tensor([1, 0]))
        model(prompts(2, 1), **{NAME: cache})
        old.append(weakref.ref(caches._stores[cache].memory))
    assert [each() is None for each in old[1:]] == [True, True, False]


@torch.no_grad()
def test_a_layer_that_a_call_adds_to_the_cache_stays():
    class Deepening(torch.nn.Module):
        def forward(self, x, cache, depth):
            return sum(cache.update(x, x, at)[0].sum() for at in range(len(depth)))

    found = []
    for model in Deepening(), mixprec.compile(Deepening()):
        cache, x = transformers.DynamicCache(), torch.ones(1, 2, 3, 4)
        sums = [model(x, cache=cache, depth=depth).item() for depth in ("a", "ab", "ab")]
        found.append((sums, [layer.get_seq_length() for layer in cache.layers]))
    assert found[0] == found[1]


@torch.no_grad()
def test_asking_for_hidden_states_leaves_it_one_graph():
    (model, eager), ids = pair("LlamaForCausalLM"), prompts(2, 5)
    model(ids, output_hidden_states=True)
    output, fused, _ = run_fused(model, ids, output_hidden_states=True)
    assert fused.count("attention") == 2
    expected = eager(ids, output_hidden_states=True).hidden_states
    torch.testing.assert_close(output.hidden_states, expected, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_a_failed_step_leaves_the_cache_as_it_was(llama):
    model, cache = llama[0], transformers.DynamicCache()
    model(prompts(1, 5), **{NAME: cache})
    with pytest.raises(IndexError):
        model(torch.tensor([[VOCABULARY]]), **{NAME: cache})
    assert cache.get_seq_length() == 5 and type(cache.layers[0]) is transformers.DynamicLayer


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("T5ForConditionalGeneration", {"decoder_start_token_id": 1}),
        ("GPT2LMHeadModel", {}),
        ("MistralForCausalLM", {"sliding_window": 6}),
    ],
)
def test_other_kinds_of_model(architecture, changes):
    assert_generates_alike(*pair(architecture, **changes), prompts(2, 5))


@torch.no_grad()
def test_adapters():
    model, eager = pair("LlamaForCausalLM")
    ids, config = (
        prompts(2, 5),
        peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False),
    )
    plain = run_fused(model, ids)[0].logits
    model, eager = (peft.get_peft_model(each, config).eval() for each in (model, eager))
    eager.load_state_dict(model.state_dict())
    output, fused, _ = run_fused(model, ids)
    assert "attention" in fused
    torch.testing.assert_close(output.logits, eager(ids).logits, rtol=1e-3, atol=1e-4)
    with model.disable_adapter():
        torch.testing.assert_close(model(ids).logits, plain)


def test_saving(llama, tmp_path):
    llama[0].save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), llama[1].state_dict(), rtol=0, atol=0)
