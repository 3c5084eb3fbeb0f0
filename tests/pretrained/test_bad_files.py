"""Damaged checkpoints and bad arguments."""

import shutil

import pytest
import torch

import mixprec
from pretrained.checkpoints import edit_json, edit_tensors, llama, shard

KEY = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    llama(hidden_size=16, intermediate_size=24, mlp_bias=True).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def refused(folder, message, error=ValueError):
    with pytest.raises(error, match=message):
        mixprec.from_pretrained(folder, "int8")


@pytest.mark.parametrize(
    ("end", "message"),
    [(-1, "at 'model.norm.weight'"), (100, "within its header"), (0, "within its header")],
)
def test_truncated(folder, end, message):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:end])
    refused(folder, f"model.safetensors is truncated {message}")


def test_not_safetensors(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    refused(folder, "model.safetensors is not a valid safetensors file")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused(folder, "Only safetensors", FileNotFoundError)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop(KEY), f" lacks '{KEY}'"),
        (lambda t: t.update({KEY: t[KEY][1:].clone()}), rf": '{KEY}' has shape \[23, 16\]"),
        (lambda t: t.update({KEY: t[KEY].int()}), f": '{KEY}' is torch.int32"),
        (lambda t: t.update({KEY + "_scale": torch.ones(1)}), f": '{KEY}_scale' is unused"),
        (lambda t: t.update({KEY.removeprefix("model."): t[KEY] + 1}), f": '{KEY}' and .* both"),
        (
            lambda t: t.update({"model.norm.weight": torch.ones(16).to(torch.float8_e4m3fn)}),
            ": 'model.norm.weight' is 8-bit",
        ),
    ],
)
def test_mismatched_tensors(folder, damage, message):
    edit_tensors(folder, damage)
    refused(folder, "model.safetensors" + message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 1}, "'model.layers.1.*describes fewer layers"),
        ({"num_hidden_layers": 3}, "lacks 'model.layers.2"),
        ({"mlp_bias": False}, "bias' is unused"),
        ({"hidden_size": "wide"}, "config.json is not a valid config"),
        ({"architectures": None}, "config.json lists no architectures"),
        ({"architectures": ["pipeline"]}, "no architecture 'pipeline'"),
        ({"architectures": ["BertModel"]}, "no architecture 'BertModel'"),
        ({"attn_implementation": "someone/kernel"}, "asks for code"),
    ],
)
def test_mismatched_config(folder, change, message):
    edit_json(folder / "config.json", lambda config: config.update(change))
    refused(folder, message)


def test_code_in_the_folder_is_not_run(folder):
    (folder / "custom.py").write_text("raise SystemExit('ran')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(folder / "config.json", lambda config: config.update(auto_map=auto_map))
    assert type(mixprec.from_pretrained(folder, "int8")).__name__ == "LlamaForCausalLM"
    edit_json(folder / "config.json", lambda config: config.update(model_type="home-made"))
    refused(folder, "never run")


def test_an_index_stays_inside_its_folder(folder):
    shard(folder, lambda key: "b" if key == KEY else "a")
    outside = shutil.copy(folder / "b.safetensors", folder.parent)
    on_windows = r"..\b.safetensors", r"\b.safetensors", "C:b.safetensors"
    for name in ("../b.safetensors", "x/../../b.safetensors", outside, *on_windows, "b.bin", 3):
        edit_json(folder / INDEX, lambda index, name=name: index["weight_map"].update({KEY: name}))
        refused(folder, f"{INDEX} places '{KEY}' in .* inside its folder")


def test_an_index_that_disagrees_with_its_shards(folder):
    shard(folder, lambda key: "b" if "mlp" in key else "a")
    edit_json(folder / INDEX, lambda index: index["weight_map"].pop(KEY))
    refused(folder, f"b.safetensors: '{KEY}' is not listed")
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({KEY: "a.safetensors"}))
    refused(folder, f"a.safetensors lacks '{KEY}'")
    (folder / "b.safetensors").unlink()
    refused(folder, "b.safetensors is missing; it should hold 'model.layers", FileNotFoundError)
    (folder / INDEX).write_text('{"weight_map": {"a')
    refused(folder, f"{INDEX} is not valid JSON")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "has float weights to round"),
        ({"precision": "int2"}, "precision must be"),
        ({"precision": torch.float32}, "precision must be"),
        ({"precision": "int8", "activations": "fast"}, "activations must be"),
        ({"precision": "int8", "activations": "static"}, "needs a calibration"),
        ({"precision": "int8", "calibration": "ranges.json"}, "needs activations='static'"),
        ({"precision": "int8", "exclude": "head"}, "matches no layer"),
        ({"precision": "int8", "dtype": torch.int8}, "dtype must be"),
        ({"precision": "bf16", "activations": None}, "only to 8 bits"),
    ],
)
def test_bad_arguments(folder, arguments, message):
    with pytest.raises(ValueError, match=message):
        mixprec.from_pretrained(folder, **arguments)


def test_bad_paths(folder):
    refused(folder / "absent", "there is no folder", FileNotFoundError)
    refused(r"models\absent", "there is no folder", FileNotFoundError)
    refused(folder / "model.safetensors", "pass the folder", NotADirectoryError)
    refused(folder.parent, "config.json", FileNotFoundError)


def test_an_old_transformers_is_named(folder, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda package: "4.57.1")
    refused(folder, r"found 4.57.1; run: pip install 'mixprec\[pretrained\]'", ImportError)
