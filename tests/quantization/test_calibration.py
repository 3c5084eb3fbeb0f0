import json
import os
import pickle
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import mixprec
from support.contract import relative_error
from support.quantized import mlp, snapshot

FIXTURE = Path(__file__).parents[1] / "data" / "calibration_v1.json"
OBSERVERS = ["minmax", "moving_average", "percentile"]


def observed(batches, *arguments, **options):
    layer = nn.Linear(batches[-1].shape[-1], 1)
    with mixprec.calibrate(layer, *arguments, **options) as calibration:
        for batch in batches:
            layer(input=batch)
    assert not layer._forward_pre_hooks
    return calibration.layers[""]


def test_minmax_and_moving_average():
    batches = [torch.tensor([-1.0, 2.0]), torch.tensor([-3.0, 4.0]), torch.tensor([-6.0, 1.0])]
    assert observed(batches) == (-6, 4)
    assert observed(batches, "moving_average") == pytest.approx((-10 / 3, 7 / 3))
    assert observed(batches, "moving_average", momentum=0.5) == (-4, 2)


@pytest.mark.parametrize("percentile", [50, 99, 99.9, 100])
def test_percentile_is_numpys(percentile):
    batches = [torch.randn(51, 101) * scale for scale in (1e-3, 1, 30, 2)]
    expected = numpy.percentile(torch.cat(batches).abs(), percentile, method="inverted_cdf")
    low, high = observed(batches, "percentile", percentile=percentile)
    assert expected <= max(-low, high) <= expected * (1 + 1 / 64)
    assert observed(batches[::-1], "percentile", percentile=percentile) == (low, high)


@pytest.mark.parametrize("observer", OBSERVERS)
def test_dull_and_broken_batches_leave_a_usable_range(observer):
    real = [torch.randn(64, 8) for _ in range(8)]
    broken = real[0].clone()
    broken[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    dull = [torch.zeros(4, 8), torch.zeros(0, 8), torch.full((4, 8), 1e-42), torch.ones(4, 8) / 1e3]
    low, high = observed([*dull, broken, *real], observer)
    assert -5 < low < -2 and 2 < high < 5


@pytest.mark.parametrize("observer", OBSERVERS)
def test_memory_does_not_grow(observer):
    layer, sizes = nn.Linear(64, 1), []
    with mixprec.calibrate(layer, observer):
        for rows in range(1, 30):
            layer(torch.randn(10 * rows, 64) * 3**rows)
            sizes.append(len(pickle.dumps(layer._forward_pre_hooks)))
    assert max(sizes) < min(sizes) + 100


@pytest.mark.parametrize(
    "options",
    [
        {"observer": "kl"},
        {"percentile": 99},
        {"observer": "percentile", "percentile": 0},
        {"observer": "moving_average", "momentum": float("nan")},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=list(options)[-1]), mixprec.calibrate(mlp(), **options):
        pass


def test_an_unvisited_layer_is_reported_and_stays_dynamic():
    model, x = mlp(), torch.randn(8, 33)
    expected = model(x)
    with mixprec.calibrate(model) as calibration:
        model[0](x)
    assert calibration.unvisited == ["2"]
    with pytest.warns(UserWarning, match=r"\['2'\]"):
        mixprec.quantize(model, "int8", "static", calibration)
    assert "calibration saw no input" in mixprec.report(model)["2"].note
    assert relative_error(model(x), expected) < 0.03


@pytest.mark.parametrize(
    ("entry", "scale", "low", "high"),
    [
        ({"min": 0, "max": 2.55}, 0.01, 0, 255),
        ({"min": -0.5, "max": 1.27}, 0.01, -128, 127),
        ({"scale": 0.02}, 0.02, -128, 127),
        ({"scale": 0.02, "zero_point": 55}, 0.02, -55, 200),
    ],
)
def test_an_entry_sets_the_int8_grid(entry, scale, low, high, tmp_path):
    path = tmp_path / "ranges.json"
    path.write_text(json.dumps(json.loads(FIXTURE.read_text()) | {"layers": {"": entry}}))
    layer, x = mixprec.quantize(nn.Linear(40, 7), "int8", "static", path), torch.randn(9, 40) * 2
    rounded = (x.double() / scale).round().clamp(low, high) * scale
    assert relative_error(layer(x), rounded @ layer.weight.double().t() + layer.bias) < 1e-5


def test_a_saved_file_gives_the_same_model(tmp_path):
    model, x = mlp(), torch.randn(8, 33)
    other = pickle.loads(pickle.dumps(model))
    with mixprec.calibrate(model, "moving_average") as calibration:
        model(x), model(x / 3)
    calibration.save(tmp_path / "ranges.json")
    loaded = mixprec.Calibration.load(tmp_path / "ranges.json")
    mixprec.quantize(model, "int8", "static", calibration, exclude="0")
    mixprec.quantize(other, "int8", "static", loaded, exclude="0")
    assert snapshot(model) == snapshot(other)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_reads_the_same_after_an_editor(encoding, tmp_path):
    document = json.loads(FIXTURE.read_text(), object_pairs_hook=lambda pairs: dict(pairs[::-1]))
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(document, indent="\t"), encoding, newline="\r\n")
    for source in (path, FIXTURE):
        assert mixprec.Calibration.load(source).layers == {"0": (-3.5, 4.25), "2": (0.0125, 3)}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"2": {', '"7": {', "'7'.*unused"),
        ('"2": {', '"1": {', "'1'.*unused"),
        ('"2": {', '"0": {', "'0' appears twice"),
        (',\n    "2": {"scale": 0.0125, "zero_point": 3}', "", "'2'.*missing"),
        ("[48, 33]", "[48, 34]", "'0'.*shape"),
        ("4.25", "-4", "'0'.*above"),
        ("4.25", "NaN", "'0'.*finite"),
        ("4.25", "1e999", "'0'.*finite"),
        ("4.25", '"4,25"', "'0'.*number"),
        ('"max"', '"mx"', "'0'.*expected"),
        ("0.0125", "0", "'2'.*positive"),
        (": 3}", ": 256}", "'2'.*zero_point"),
        ('"version": 1', '"version": 2', "version 2"),
        ("mixprec-calibration", "other", "not a calibration"),
        (": 3}\n  }\n}\n", ": ", "truncated.*'2'"),
        pytest.param("4.25", "[" * 100_000, "JSON", id="deep"),
        pytest.param("4.25", " " * (17 << 20), "larger than", id="huge"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(old, new, message, tmp_path):
    path, model = tmp_path / "bad.json", mlp()
    path.write_text(FIXTURE.read_text().replace(old, new))
    before = snapshot(model)
    with pytest.raises(ValueError, match=rf"bad\.json.*{message}"):
        mixprec.quantize(model, "int8", "static", path)
    assert snapshot(model) == before


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "ranges.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"ranges\.json"):
        mixprec.Calibration.load(FIXTURE).save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
