"""What `compare` tries, and that its figures are those of the code that it prints."""

import copy
import dataclasses
import functools
import inspect
import pickle
import re
import time
import types

import numpy
import pytest
import torch
import transformers
from torch import nn

import mixprec
from support.contract import relative_error
from support.forwards import ODD_FORWARDS, Dispatching, Plain


def mlp(*middle):
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), *middle, nn.Linear(96, 32))


@dataclasses.dataclass
class Result:
    value: object


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 200}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@torch.no_grad()
def test_each_error_is_that_of_the_printed_code_and_of_apply():
    model, input = mlp().eval(), torch.randn(40, 64)

    def run(each):
        return each(input.to(each[0].bias.dtype))

    result = mixprec.compare(model, run)
    assert [x.name for x in result] == [
        *("stock fp32", "stock bf16", "stock bf16, autocast"),
        *("bf16", "bf16, compiled", "int8", "int8, compiled"),
    ]
    for candidate in result:
        assert candidate.code in str(result)
        assert min(candidate.seconds, candidate.memory_bytes, candidate.speedup) > 0
        assert candidate.speedup == pytest.approx(result["stock fp32"].seconds / candidate.seconds)
        outputs = [run(candidate.apply(copy.deepcopy(model)))]
        names = {"torch": torch, "mixprec": mixprec, "model": copy.deepcopy(model)}
        code = candidate.code if "run(" in candidate.code else f"run({candidate.code})"
        exec(code, names | {"run": lambda each, found=outputs: found.append(run(each))})
        assert torch.equal(*outputs)
        assert candidate.error == pytest.approx(relative_error(outputs[0], run(model)), rel=1e-6)
    assert result["int8, compiled"].startup_seconds > 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("kind", [Plain, Dispatching])
def test_autocast_that_was_applied_follows_a_copy(only, duplicate, times, kind):
    only("stock bf16, autocast")
    model, input = kind(), torch.randn(4, 64)
    candidate = mixprec.compare(model, lambda each: each(input))["stock bf16, autocast"]
    for _ in range(times):
        candidate.apply(model)
    other = duplicate(model)
    nn.init.zeros_(other[-1].weight)
    assert other(input).dtype is torch.bfloat16
    assert torch.equal(other(input)[0], other[-1].bias.bfloat16())


@pytest.mark.parametrize("kind", ODD_FORWARDS)
def test_autocast_binds_a_forward_as_python_does(only, kind):
    only("stock bf16, autocast")
    model, input = kind(), torch.randn(4, 64)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(input)
    mixprec.compare(model, lambda each: each(input))["stock bf16, autocast"].apply(model)
    torch.testing.assert_close(model(input), expected, rtol=0, atol=0)


def test_autocast_that_was_applied_is_captured_whole(only):
    only("stock bf16, autocast")
    model, input = mlp(), torch.randn(4, 64)
    mixprec.compare(model, lambda each: each(input))["stock bf16, autocast"].apply(model)
    exported = torch.export.export(model, (input,)).module()
    for captured in exported, torch.compile(model, backend="eager", fullgraph=True):
        torch.testing.assert_close(captured(input), model(input), rtol=0, atol=0)
    with pytest.raises(AttributeError, match="cannot compile a model with autocast applied"):
        torch.jit.script(model)


@pytest.mark.parametrize("how", ["script", "trace", "fx"])
def test_autocast_applies_to_a_captured_model(only, how):
    only("stock bf16, autocast")
    model, input = mlp(), torch.randn(4, 64)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(input)
    trace = functools.partial(torch.jit.trace, example_inputs=input)
    model = {"script": torch.jit.script, "trace": trace, "fx": torch.fx.symbolic_trace}[how](model)
    mixprec.compare(model, lambda each: each(input))["stock bf16, autocast"].apply(model)
    torch.testing.assert_close(model(input), expected)


class Decorated(nn.Linear):
    def renamed(self, input):
        return super().forward(input)

    forward = renamed
    del renamed


def test_a_method_in_autocast_can_be_pickled_alone(only):
    only("stock bf16, autocast")
    model, input = Decorated(4, 4), torch.randn(2, 4)
    mixprec.compare(model, lambda each: each(input))["stock bf16, autocast"].apply(model)
    output = pickle.loads(pickle.dumps(model.forward))(input)
    assert output.dtype is torch.bfloat16 and torch.equal(output, model(input))


def test_a_pickled_language_model_still_generates_in_autocast(only):
    def run(each):
        return each.generate(
            ids, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
        ).logits

    only("stock bf16, autocast")
    model, ids = llama().eval(), torch.randint(200, (1, 5))
    with torch.autocast("cpu", torch.bfloat16):
        expected, signature = run(model), inspect.signature(model.forward)
    mixprec.compare(model, run)["stock bf16, autocast"].apply(model)
    other = pickle.loads(pickle.dumps(model))
    assert inspect.signature(other.forward) == signature
    assert torch.equal(torch.cat(run(other)), torch.cat(expected))


def test_autocast_covers_a_generate_that_calls_only_parts(only):
    class Generating(nn.Sequential):
        def generate(self, input):
            return self[0](input) @ self[0].weight

    only("stock bf16, autocast")
    model, input = Generating(nn.Linear(4, 4)), torch.randn(2, 4)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model.generate(input)
    mixprec.compare(model, lambda each: each.generate(input))["stock bf16, autocast"].apply(model)
    assert torch.equal(model.generate(input), expected)


def test_autocast_stays_open_between_the_steps_of_generate(only):
    class Generating(torch.nn.Linear):
        def generate(self, input):
            return self(input) + torch.is_autocast_enabled("cpu")

    only("stock bf16, autocast")
    model, input = Generating(4, 4), torch.randn(2, 4)
    mixprec.compare(model, lambda each: each.generate(input))["stock bf16, autocast"].apply(model)
    assert torch.equal(model.generate(input), model(input) + 1)


@pytest.mark.parametrize("generate", [False, staticmethod(abs), property(id)])
def test_autocast_leaves_a_generate_that_is_no_method(only, generate):
    only("stock bf16, autocast")
    model, input = type("Odd", (torch.nn.Linear,), {"generate": generate})(4, 4), torch.ones(2, 4)
    mixprec.compare(model, lambda each: each(input))["stock bf16, autocast"].apply(model)
    assert "generate" not in vars(model) and model(input).dtype is torch.bfloat16


def test_autocast_covers_the_parts_that_run_calls_itself(only):
    only("stock bf16, autocast")
    model, input = mlp(), torch.randn(4, 64)
    candidate = mixprec.compare(model, lambda each: each[0](input))["stock bf16, autocast"]
    assert 0.001 < candidate.error < 0.01
    assert candidate.apply(model)[0](input).dtype is torch.bfloat16


def test_labels_are_judged_by_the_logits_and_not_by_the_loss(only):
    only("int8")
    model, ids = llama(), torch.randint(200, (2, 9))
    plain = mixprec.compare(model, lambda each: each(ids).logits.argmax(-1))
    with_loss = mixprec.compare(model, lambda each: each(ids, labels=ids).loss)
    assert plain["int8"].error == with_loss["int8"].error > 0.003


def gradients(model, run):
    return torch.cat([x.flatten() for x in torch.autograd.grad(run(model), model.parameters())])


def test_training_compares_the_gradients(only):
    only("stock bf16", "stock bf16, autocast", "bf16", "int8", "frozen int8")
    model, input = mlp(), torch.randn(40, 64)

    def run(each):
        return each(input).float().square().mean()

    result = mixprec.compare(model, run, training=True)
    assert [x.name for x in result] == ["stock fp32", "stock bf16, autocast", "bf16", "int8"]
    for candidate in result:
        actual = gradients(candidate.apply(copy.deepcopy(model)), run)
        assert candidate.error == pytest.approx(
            relative_error(actual, gradients(model, run)), rel=1e-6
        )


def test_other_dropout_masks_are_no_error(only):
    only("bf16, compiled")
    model, input = mlp(nn.BatchNorm1d(96), nn.Dropout(0.5)), torch.randn(40, 64)
    result = mixprec.compare(model, lambda each: each.train()(input).square().mean(), True)
    assert 0 < result["bf16, compiled"].error < 0.01
    assert not result["bf16, compiled"].notes
    assert "dropout off" in str(result)


class LossOnlyInTraining(nn.Sequential):
    def forward(self, input):
        return {"loss": super().forward(input).square().mean()} if self.training else {}


def test_a_model_that_needs_training_mode_keeps_its_dropout(only):
    only("bf16")
    model, input = LossOnlyInTraining(*mlp(nn.Dropout())), torch.randn(40, 64)
    result = mixprec.compare(model, lambda each: each(input)["loss"], True)
    assert 0 < result["bf16"].error < 0.01
    assert "may include dropout's" in str(result)


def test_a_frozen_base_is_tried_in_int8_unless_that_loses_a_gradient(only):
    only("frozen int8")
    model, input = mlp(nn.LayerNorm(96)).requires_grad_(False), torch.randn(40, 64)
    model[2].requires_grad_()
    result = mixprec.compare(model, lambda each: each(input).square().mean(), True)
    assert 0 < result["frozen int8"].error < 0.05
    model[3].requires_grad_()
    result = mixprec.compare(model, lambda each: each(input).square().mean(), True)
    assert result["frozen int8"].error == float("inf")
    assert "no gradient for 3.weight" in str(result)
    assert result.best.name == "stock fp32"


def test_generated_tokens_are_judged_by_their_logits(only):
    only("stock bf16", "int8", "int4, compiled")
    model, prompt = llama(), torch.randint(3, 200, (1, 5))
    result = mixprec.compare(model, lambda m: m.generate(prompt, max_new_tokens=3, do_sample=True))
    errors = [x.error for x in result]
    assert 0 == errors[0] < errors[1] < errors[2] < errors[3] < 0.3
    assert re.search("own outputs", result["int8"].notes[0])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x.float().numpy(),
        lambda x: {"a": [x], "b": None, "c": "text", "d": numpy.arange(3)},
        lambda x: torch.cat([x, torch.full_like(x, -torch.inf)]),
        lambda x: torch.complex(x, x),
        lambda x: Result(types.SimpleNamespace(inner=x)),
        lambda x, kept=torch.empty(4, 32): kept.copy_(x),  # noqa: B008
    ],
)
def test_results_of_any_form_give_the_same_error(only, wrap):
    only("int8")
    model, input = mlp(), torch.randn(4, 64)
    expected = relative_error(mixprec.quantize(copy.deepcopy(model))(input), model(input).detach())
    result = mixprec.compare(model, lambda each: wrap(each(input)))
    assert result["int8"].error == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "wrap",
    [lambda x: None, lambda x: x.argmax(1), lambda x: str(x.shape), lambda x: x.exp().mean()],
)
def test_without_floats_the_models_own_output_is_judged(only, wrap):
    only("int8")
    model, input = mlp(), torch.randn(4, 64)
    outputs = [x(input).detach() for x in (mixprec.quantize(copy.deepcopy(model)), model)]
    expected = relative_error(*(x - x.mean(1, keepdim=True) for x in outputs))
    result = mixprec.compare(model, lambda each: wrap(each.forward(input)))
    assert result["int8"].error == pytest.approx(expected, rel=1e-4)


def test_a_16_bit_model_is_compared_with_fp32(only):
    only("int8")
    input = torch.randn(4, 64)
    result = mixprec.compare(mlp().bfloat16(), lambda each: each(input))
    assert [x.code for x in result] == ["model.float()", 'mixprec.quantize(model.float(), "int8")']


def test_autocast_is_measured_after_the_steps_that_its_code_shows(only):
    only("stock bf16, autocast")
    input, dtypes = torch.randn(4, 64), set()
    mixprec.compare(mlp().bfloat16(), lambda each: dtypes.add(each[0].weight.dtype) or each(input))
    assert dtypes == {torch.float32}


def test_memory_counts_the_weights_and_what_a_run_adds(only):
    only("int8")
    model, input = nn.Linear(2000, 2000), torch.randn(1, 2000)
    result = mixprec.compare(model, lambda each: each(input))
    assert 16e6 < result["stock fp32"].memory_bytes < 20e6
    assert 4e6 < result["int8"].memory_bytes < 8e6

    def wasteful(each):
        held = torch.ones(25_000_000)
        time.sleep(0.05)
        return each(input) * held[0]

    assert 100e6 < mixprec.compare(model, wasteful)["int8"].memory_bytes < 115e6
