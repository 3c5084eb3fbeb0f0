"""`compare` leaves all as it was, and names what it cannot do."""

import copy
import random
import sys
import threading
import time
import warnings
import weakref

import numpy
import pytest
import torch
from torch import nn

import mixprec
from docs.runner import write_tiny_model
from mixprec.__main__ import main

INPUT = torch.linspace(-2, 2, 512).view(8, 64)


def draws():
    return torch.rand(1).item(), random.random(), numpy.random.rand()


def seed():
    for function in (torch.manual_seed, random.seed, numpy.random.seed):
        function(5)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("interrupted_at", [None, 2, 9])
def test_the_model_and_the_random_state_are_left_alone(only, training, interrupted_at):
    only("int8")
    model = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.Dropout())
    before, threads, seen = copy.deepcopy(model), threading.active_count(), []

    def run(each):
        assert each is not model and each[1].training == training == torch.is_grad_enabled()
        seen.append(draws())
        time.sleep(0.006)  # Shorter runs are timed several at once.
        if len(seen) == interrupted_at:
            raise KeyboardInterrupt
        return each(INPUT).square().mean()

    seed()
    try:
        mixprec.compare(model, run, training)
        assert interrupted_at is None
    except KeyboardInterrupt:
        assert interrupted_at is not None
    assert set(seen) == {draws()}
    assert model.training and type(model[0]) is nn.Linear and model[0].weight.grad is None
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert threading.active_count() == threads


@pytest.mark.parametrize("training", [False, True])
def test_one_copy_exists_at_a_time(only, training):
    only("stock bf16", "stock bf16, autocast", "bf16, compiled", "int8")
    copies, counts = weakref.WeakSet(), []

    def run(each):
        copies.add(each[0])
        counts.append(len(copies))
        return each(INPUT).square().mean()

    result = mixprec.compare(nn.Sequential(nn.Linear(64, 32), nn.GELU()), run, training)
    assert result["bf16, compiled"].problem is None
    assert set(counts) == {1}
    assert not copies


def test_a_candidate_that_fails_is_listed_with_its_reason(only, capsys):
    only("stock bf16", "int8")
    result = mixprec.compare(nn.Linear(64, 32), lambda each: each(INPUT))
    assert "RuntimeError" in result["stock bf16"].problem and "dtype" in str(result)
    assert result["stock bf16"].seconds is None and result["int8"].seconds > 0
    output, bar = capsys.readouterr()
    assert not output and "2/3" in bar and "int8" in bar


@pytest.mark.parametrize("action", ["default", "ignore", "error"])
def test_a_candidates_warnings_become_its_notes(only, recwarn, action):
    only("int8")
    warnings.filterwarnings(action, category=UserWarning)
    result = mixprec.compare(nn.LayerNorm(64), lambda each: each(INPUT))
    assert "found no layer to quantize" in result["int8"].notes[0]
    assert not recwarn


def test_a_capture_in_pieces_is_noted_whatever_the_filters(only):
    class Branching(nn.Linear):
        def forward(self, input):
            return super().forward(input if input.sum() > 0 else -input)

    only("bf16, compiled")
    warnings.filterwarnings("ignore", category=UserWarning)
    result = mixprec.compare(nn.Sequential(linear(), Branching(8, 8)), lambda each: each(INPUT))
    assert any("cannot be captured as one graph" in x for x in result["bf16, compiled"].notes)


def linear():
    return nn.Linear(64, 8)


def with_attribute(value, name="attribute"):
    model = linear()
    setattr(model, name, value)
    return model


def with_closure():
    return with_attribute(lambda input: input, "forward")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_part_leaves_the_users_gradients_alone(only):
    only("bf16")
    model = nn.Sequential(linear(), torch.jit.script(nn.Linear(8, 8)))
    result = mixprec.compare(model, lambda each: each(INPUT).square().mean(), training=True)
    assert 0 < result["bf16"].error < 0.01
    assert all(x.grad is None for x in model.parameters())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, torch.jit.script, lambda x: torch.jit.trace(x, INPUT)],
    ids=["plain", "scripted", "traced"],
)
def test_a_model_with_autocast_applied_is_no_longer_stock(only, wrap):
    only("stock bf16, autocast")
    model = wrap(linear())
    candidate = mixprec.compare(model, lambda each: each(INPUT))["stock bf16, autocast"]
    assert 0 < candidate.error < 0.01
    with pytest.raises(ValueError, match="autocast was applied to model"):
        mixprec.compare(candidate.apply(model), lambda each: each(INPUT))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_whose_forward_was_replaced_is_refused():
    model = torch.jit.trace(linear(), INPUT)
    forward = model.forward
    model.forward = lambda input: -forward(input)
    with pytest.raises(ValueError, match="forward was replaced by a function"):
        mixprec.compare(model, lambda each: each(INPUT))


@pytest.mark.parametrize(
    ("make", "run", "options", "message"),
    [
        (dict, abs, {}, "model must be"),
        (linear, INPUT, {}, "run must be a function"),
        (linear, abs, {"training": 1}, "training must be"),
        (linear, abs, {"tolerance": float("nan")}, "tolerance must be"),
        (linear, abs, {"tolerance": "1%"}, "tolerance must be"),
        (lambda: nn.Sequential(mixprec.convert(linear())), abs, {}, "model.0 is converted"),
        (lambda: mixprec.compile(linear()), abs, {}, "needs a stock model"),
        (lambda: nn.LazyLinear(3), abs, {}, "weight is lazy"),
        (lambda: linear().to("meta"), abs, {}, "weight is on meta"),
        (linear, lambda _: linear()(INPUT), {}, "did not call the model"),
        (linear, lambda m: m(INPUT), {"training": True}, r"one loss .* shape \[8, 8\]"),
        (linear, lambda m: m(INPUT).sum().item(), {"training": True}, "got float"),
        (linear, lambda m: m(INPUT * torch.nan), {}, "NaN in stock fp32"),
        (linear, lambda m: m(INPUT.t()), {}, "cannot be multiplied"),
        (linear, lambda m: m(INPUT + time.perf_counter_ns() % 997), {}, "different results"),
        (with_closure, abs, {}, "model.forward was replaced"),
        (lambda: with_attribute(threading.Lock()), abs, {}, "cannot copy"),
        (nn.Identity, lambda m: m(3), {}, "returns floats"),
    ],
)
def test_bad_input_is_named(make, run, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        mixprec.compare(make(), run, **options)


@pytest.mark.parametrize(
    "block",
    [
        lambda: mixprec.accelerate(force=True),
        lambda: mixprec.autocast("fp8"),
        lambda: torch.autocast("cpu"),
    ],
)
def test_it_refuses_where_stock_is_not_stock(block):
    with block(), pytest.raises(RuntimeError, match="cannot time stock"):
        mixprec.compare(linear(), lambda each: each(INPUT))


def command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["mixprec", "compare", *map(str, arguments)])
    return main()


@pytest.mark.parametrize("training", [[], ["--training"]])
@pytest.mark.parametrize(
    ("architecture", "work"),
    [
        ("BertModel", "x 6 tokens"),
        ("LlamaForCausalLM", "x 6 tokens"),
        ("ViTModel", "random images"),
    ],
)
def test_the_command(only, monkeypatch, capsys, tmp_path, architecture, work, training):
    only("int8")
    write_tiny_model(tmp_path, architecture)
    assert command(monkeypatch, tmp_path, "--length=6", *training) == 0
    output = capsys.readouterr().out
    assert work in output and "It failed" not in output
    assert f"mixprec.{'convert' if training else 'quantize'}(model" in output


def test_the_command_names_what_is_wrong(monkeypatch, capsys, tmp_path):
    with pytest.raises(SystemExit, match=r"error: cannot compare .*config\.json"):
        command(monkeypatch, tmp_path)
    write_tiny_model(tmp_path, "BertModel")
    (tmp_path / "short.txt").write_text("only three words")
    with pytest.raises(SystemExit, match="3 words of the 512 needed"):
        command(monkeypatch, tmp_path, "--text", tmp_path / "short.txt")
    for option, message in ("--batch=0", "at least 1"), ("--text=missing.txt", "cannot read"):
        with pytest.raises(SystemExit):
            command(monkeypatch, tmp_path, option)
        assert message in capsys.readouterr().err
