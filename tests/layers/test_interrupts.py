"""After an interrupt at any line the model computes correctly, and a second call ends the job."""

import copy

import pytest
import torch
import transformers
from torch import nn

import mixprec
from support.interrupts import interrupted
from support.quantized import snapshot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = torch.arange(4).view(1, 4)
DELAYED = mixprec.DelayedScaling(amax_history_len=2)


def tied(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    return model


def encoder():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(4, 1, 4, 0.0, batch_first=True).eval()


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4, bias=False))


def observed(model):
    """All that a user can tell of it."""
    first = next(model.parameters())
    x = (
        IDS
        if isinstance(next(model.children()), nn.Embedding)
        else torch.eye(4)[None].to(first.dtype)
    )
    with torch.no_grad():
        output = model(x).tolist()
    hooks = [len(m._forward_pre_hooks) + len(m._load_state_dict_pre_hooks) for m in model.modules()]
    names = [sorted(vars(module)) for module in model.modules()]
    return output, snapshot(model), hooks, names, len(list(model.parameters()))


def static(model):
    with mixprec.calibrate(model) as calibration:
        model(torch.eye(4))
    return mixprec.quantize(model, "int8", "static", calibration)


def calibrate(model):
    with mixprec.calibrate(model, "percentile"):
        model(torch.eye(4))


def loading(source, **options):
    state = source().state_dict()
    return lambda model: model.load_state_dict(copy.deepcopy(state), **options)


def write(model):
    model[0].weight[1] = torch.arange(4.0)


def replace(model):
    model[0].weight.data = torch.arange(24.0).view(6, 4)


def quantized(make):
    return lambda: mixprec.quantize(make())


def converted():
    return mixprec.convert(linear(), "fp8", DELAYED)


# What makes the model, and what makes the call.
CALLS = {
    "convert": (linear, lambda: lambda model: mixprec.convert(model, "fp8", DELAYED)),
    "convert attention": (encoder, lambda: lambda x: mixprec.convert(x, include="self_attn")),
    "quantize": (lambda: mixprec.convert(tied()), lambda: mixprec.quantize),
    "revert": (quantized(tied), lambda: mixprec.revert),
    "revert converted": (converted, lambda: mixprec.revert),
    "calibrate": (linear, lambda: calibrate),
    "to": (quantized(tied), lambda: nn.Module.bfloat16),
    "load": (quantized(linear), lambda: loading(lambda: static(linear(1)))),
    "assign": (quantized(linear), lambda: loading(lambda: static(linear(1)), assign=True)),
    "write": (quantized(tied), lambda: write),
    "replace": (quantized(tied), lambda: replace),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_is_as_before_or_finished(name):
    original, call = CALLS[name][0](), CALLS[name][1]()
    before, finished = observed(original), copy.deepcopy(original)
    call(finished)
    after, unchanged = observed(finished), []
    # A model that is as before meets the next interrupt too, until a call gets through.
    for model in interrupted(
        lambda: unchanged.pop() if unchanged else copy.deepcopy(original), call
    ):
        if (state := observed(model)) == before:
            unchanged.append(model)
        else:
            assert state == after
            call(model)
            assert observed(model) == after


def test_a_transformers_config_says_what_the_model_is():
    class Lone(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PreTrainedConfig())
            self.layer = nn.Linear(2, 2, bias=False)

    model = Lone()
    for prepare, call in (mixprec.revert, mixprec.quantize), (mixprec.quantize, mixprec.revert):
        for _ in interrupted(lambda prepare=prepare: prepare(model), call):
            assert hasattr(model.config, "quantization_config") == (
                type(model.layer) is not nn.Linear
            )


def test_loading_leaves_no_history_beside_another_weight():
    def trained(gain):
        model = mixprec.convert(linear(), "fp8", DELAYED)
        model[0].weight.data *= gain
        model(torch.eye(4))
        mixprec.update_scales(model)
        return model

    source = trained(1000)
    call, after = loading(lambda: source), observed(source)
    for model in interrupted(lambda: trained(1), call, MemoryError):
        with torch.no_grad():
            torch.testing.assert_close(model(torch.eye(4)), model[0].weight.t(), rtol=0.07, atol=0)
        call(model)
        assert observed(model) == after
