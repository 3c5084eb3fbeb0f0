"""What mixprec relies on in transformers, beyond its documentation."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import core_model_loading, initialization
from transformers.pytorch_utils import Conv1D

import mixprec
from mixprec._hf import models, quantization_config
from mixprec._hf.experts import is_experts
from mixprec._hf.pretrained import loader
from support.mixtures import experts


class Tiny(transformers.PreTrainedModel):
    config_class = transformers.PreTrainedConfig

    def __init__(self, config=None):
        super().__init__(config or transformers.PreTrainedConfig())
        self.first, self.second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
        self.post_init()


def tiny(**attributes):
    return type("Tiny", (Tiny,), {"__module__": __name__, **attributes})


def saved_keys(model, folder):
    model.save_pretrained(folder)
    return set(load_file(folder / "model.safetensors"))


def test_classes_are_recognised():
    model = Tiny()
    assert models.pretrained_models(nn.Sequential(model, nn.ReLU())) == [model]
    assert models.is_conv1d(Conv1D) and not models.is_conv1d(nn.Conv1d)
    assert Conv1D(3, 2).weight.shape == (2, 3)


def test_saving_renames_by_the_models_own_rules(tmp_path):
    model = Tiny()
    model._weight_conversions = [core_model_loading.WeightRenaming("other", "first")]
    assert saved_keys(model, tmp_path) == {"other.weight", "second.weight"}
    model._weight_conversions = []
    assert saved_keys(model, tmp_path) == {"first.weight", "second.weight"}
    assert quantization_config._saving_follows_the_models_rules()


def test_quantize_warns_if_saving_ignores_those_rules(monkeypatch):
    check = quantization_config._saving_follows_the_models_rules
    monkeypatch.setattr(quantization_config, check.__name__, check.__wrapped__)
    monkeypatch.setattr(core_model_loading, "revert_weight_conversion", lambda _, state: state)
    with pytest.warns(UserWarning, match="cannot support save_pretrained"):
        mixprec.quantize(Tiny())


def test_a_marked_tensor_is_not_initialised():
    model = Tiny()
    model.first, model.second = nn.Linear(2, 2), nn.Linear(2, 2)
    loader.keep_values([model.first.bias])
    model.initialize_weights()
    assert model.first.bias.all() and not model.second.bias.any()


def test_loading_stops_if_the_mark_is_ignored(monkeypatch):
    monkeypatch.setattr(initialization, "zeros_", torch.Tensor.zero_)
    with pytest.raises(RuntimeError, match="cannot support from_pretrained"):
        loader.keep_values([])


def test_a_model_names_the_layers_that_stay_in_fp32():
    model = tiny(_keep_in_fp32_modules=["first"])().half()
    model.config.dtype = torch.float16
    loader.keep_in_fp32(model)
    assert [x.dtype for x in model.parameters()] == [torch.float32, torch.float16]


def test_a_model_names_the_keys_that_it_does_not_save(tmp_path):
    model = tiny(_keys_to_ignore_on_save=["first.weight"])()
    assert saved_keys(model, tmp_path) == {"second.weight"}


def test_a_model_names_the_keys_that_may_be_missing_or_unexpected(tmp_path):
    save_file(
        {x: torch.ones(2, 2) for x in ("first.weight", "extra")}, tmp_path / "model.safetensors"
    )

    def reported(cls):
        config = transformers.PreTrainedConfig()
        info = cls.from_pretrained(tmp_path, config=config, output_loading_info=True)[1]
        return {*info["missing_keys"], *info["unexpected_keys"]}

    assert reported(Tiny) == {"second.weight", "extra"}
    assert reported(tiny(_keys_to_ignore_on_load_missing=["^sec"])) == {"extra"}
    assert reported(tiny(_keys_to_ignore_on_load_unexpected=["^ex"])) == {"second.weight"}


def test_the_experts_interface():
    layer, rows = experts("normed"), torch.randn(3, 96)
    assert is_experts(type(layer)) and not is_experts(type(layer.post_expert_norm))
    assert (layer.has_gate, layer.has_post_expert_norm) == (True, True)
    assert (layer.has_bias, layer.is_transposed) == (False, False)
    assert layer._apply_gate(rows).equal(layer.act_fn(rows[:, :48]) * rows[:, 48:])
    assert layer._apply_post_expert_norm(rows[:, :64], torch.arange(3)).shape == (3, 64)
