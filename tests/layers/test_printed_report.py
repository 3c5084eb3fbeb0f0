"""A printed report fits a terminal, groups repeated layers, and ends with the worst ones."""

import itertools
import math
import random
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import mixprec
from mixprec._core.repeats import group_repeats
from mixprec._tools.report.rows import Left, Op, Ops, Report, Row


def blocks(count=6):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.layers = nn.Sequential(*(nn.Sequential() for _ in range(count)))
    for block in model.layers:
        block.fc1, block.fc2 = nn.Linear(16, 16), nn.Linear(16, 16)
    return model


def cells(result, name):
    return next(line.split() for line in str(result).splitlines() if line.startswith(f"{name} "))


def test_a_group_has_a_count_summed_bytes_and_the_worst_error():
    result = mixprec.report(mixprec.convert(blocks(), "bf16"), torch.randn(10, 16))
    worst = max(result[f"layers.{i}.fc1"].error for i in range(6))
    expected = f"6 Linear bf16 6.5 kB 1.9 kB {worst:.1e} [1]"
    assert " ".join(cells(result, "layers.{0-5}.fc1")[1:]) == expected
    assert str(result).count(result["layers.0.fc1"].reason) == 1
    assert len(result) == 12


@pytest.mark.parametrize(
    "difference",
    [
        {"precision": "fp8"},
        {"kernel": "other"},
        {"reason": "other"},
        {"note": "other"},
        {"skipped": "other"},
        {"layer": "Conv1d"},
        {"recipe": mixprec.DelayedScaling()},
    ],
)
def test_a_layer_that_differs_does_not_hide_in_a_group(difference):
    rows = [Row(f"layers.{i}.fc", "Linear", 4, "bf16", kernel="k", reason="r") for i in range(6)]
    vars(rows[2]).update(difference)
    assert cells(Report(rows), "layers.{0-1,3-5}.fc")[1] == "5"
    assert cells(Report(rows), "layers.2.fc")[1] == rows[2].layer


def test_calibrated_layers_are_grouped_although_their_scales_differ():
    model, x = blocks(), torch.randn(10, 16)
    with mixprec.calibrate(model) as calibration:
        model(x)
    result = mixprec.report(mixprec.quantize(model, "int8", "static", calibration), x)
    assert len({row.note for row in result}) > 6
    assert cells(result, "layers.{0-5}.fc2")[1] == "6"


def test_it_ends_with_the_worst_layers_and_nan_is_worst():
    errors = [0.1, None, math.inf, 0.3, math.nan, 0.0, 0.2, 0.05]
    result = Report([Row(f"{i}.fc", "Linear", 4, "bf16", error=x) for i, x in enumerate(errors)])
    last = [line.split()[0] for line in str(result).splitlines()[-5:]]
    assert last == ["4.fc", "2.fc", "3.fc", "6.fc", "0.fc"]
    assert "nan" in cells(result, "{0-7}.fc")
    assert "worst" not in str(mixprec.report(mixprec.convert(blocks())))


def test_any_text_fits_120_columns_and_none_is_lost():
    draw = random.Random(0)

    def text():
        alphabet = draw.choice(["x", "ab_", "abcdefG.", "abcde ,"])
        return "x" + "".join(draw.choices(alphabet, k=draw.choice([3, 40, 300])))

    for _ in range(30):
        measured = {"kernel": text(), "reason": text(), "error": 0.1, "saved_input_bytes": 10**15}
        row = Row(text(), text(), 10**12, text(), None, text(), text(), redone=1.0, **measured)
        ops = Ops([Op(text(), text(), 10**9, text(), text())])
        result = Report([row], ops, left=[Left(text(), "", 1, text())])
        assert max(map(len, f"{result}\n{ops}".splitlines())) <= 120
        assert all(
            x.replace(" ", "") in "".join(str(result).split()) for x in (row.note, row.reason)
        )
    name = ".".join(["deeply_nested"] * 30)
    lines = str(Report([Row(name, "Linear", 4)])).split("\n\n")[0].splitlines()
    assert "".join(line.split()[0] for line in lines[1:]) == name


def expanded(pattern):
    def indices(text):
        if ",...," in text:
            first, second, last = map(int, re.findall(r"\d+", text))
            return range(first, last + 1, second - first)
        spans = [list(map(int, span.split("-"))) for span in text.split(",")]
        return [index for span in spans for index in range(span[0], span[-1] + 1)]

    parts = re.split("[{}]", pattern)
    choices = [map(str, indices(x)) if place % 2 else [x] for place, x in enumerate(parts)]
    return sorted(map("".join, itertools.product(*choices)))


def test_a_groups_name_expands_to_exactly_its_members():
    draw = random.Random(0)
    every = [f"stage{a}.{b}.{c}" for a in range(3) for b in range(12) for c in ("fc1", "fc2", "01")]
    every += [str(index) for index in range(0, 12, 2)] + ["", "stage0"]
    for share in (1, 0.95, 0.7, 0.3):
        items = [SimpleNamespace(name=name, kind=draw.random() < share) for name in every]
        groups = group_repeats(items, lambda x: x.kind)
        assert sorted(x.name for _, group in groups for x in group) == sorted(every)
        for name, group in groups:
            assert expanded(name) == sorted(x.name for x in group)
            assert len({x.kind for x in group}) == 1
        if share == 1:
            assert {"stage{0-2}.{0-11}.fc1", "{0,2,...,10}"} < {name for name, _ in groups}


def test_wide_characters_take_two_columns():
    def columns(line):
        return len(line) + line.count("层")

    rows = [Row(name, "Linear", 4, note="层" * 200) for name in ("层" * 100, "层", "fc")]
    lines = str(Report(rows)).splitlines()
    assert max(map(columns, lines)) <= 120
    assert "".join(lines).count("层") == 301
    assert len({columns(line.partition("Linear")[0]) for line in lines if "Linear" in line}) == 1


@pytest.mark.parametrize("stem", ["", "layers.", "dense_", "fc"])
def test_a_thousand_layers_take_one_line(stem):
    result = Report([Row(f"{stem}{index}", "Linear", 4) for index in range(1000)])
    assert cells(result, f"{stem}{{0-999}}")[1] == "1000"


def test_without_layers_or_without_inputs():
    assert str(mixprec.report(nn.ReLU())) == "0 of 0 layers in low precision"
    model = mixprec.convert(blocks())
    assert str(mixprec.report(model)).endswith("give example inputs to measure each layer's error")
    assert "example inputs" not in str(mixprec.report(model, torch.randn(2, 16)))
