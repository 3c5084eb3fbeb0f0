"""Nothing is skipped in silence: coverage is counted in the bytes of all matrix weights."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune

import mixprec

pytestmark = pytest.mark.filterwarnings("error:mixprec left")
CHANGES = pytest.mark.parametrize("change", [mixprec.convert, mixprec.quantize])


class OwnExperts(nn.Module):
    """Unlike transformers' own, they do not follow its experts interface."""

    def __init__(self, stock):
        super().__init__()
        self.gate_up_proj, self.down_proj = stock.gate_up_proj, stock.down_proj

    def forward(self, input, *_):
        return input * self.gate_up_proj.mean() * self.down_proj.mean()


def mixture():
    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))
    for block in model.model.layers:
        block.mlp.experts = OwnExperts(block.mlp.experts)
    return model


@CHANGES
def test_experts_are_named_in_a_warning_and_in_the_report(change):
    model = mixture()
    sizes = {name: x.nbytes for name, x in model.named_parameters() if x.dim() > 1}
    with pytest.warns(UserWarning, match=r"9\d%.*layers\.0\.mlp\.experts\.\w+ and 1 like") as seen:
        change(model)
    assert [warning.filename for warning in seen] == [__file__]
    left = {
        n: s
        for n, s in sizes.items()
        if ".mlp." in n or ("embed" in n and change is mixprec.convert)
    }
    for report in mixprec.report(model), mixprec.report(model, torch.arange(4)[None]):
        assert {x.name: x.bytes for x in report.left} == left
        assert report.coverage == pytest.approx(1 - sum(left.values()) / sum(sizes.values()))
        assert all(name in str(report) for name in left)
        assert "OwnExperts uses it in its own code" in str(report)
        assert f"with {int(100 * report.coverage)}% of the bytes" in str(report)


@CHANGES
@pytest.mark.parametrize("filters", [{"exclude": "*.experts"}, {"include": nn.Linear}])
def test_what_the_user_left_out_is_reported_without_a_warning(change, filters):
    assert mixprec.report(change(mixture(), **filters)).coverage < 0.1


@CHANGES
def test_excluding_something_else_does_not_hide_the_rest(change):
    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8), nn.LSTM(8, 8)])
    with pytest.warns(UserWarning, match=r"89%.*2\.weight_ih_l0"):
        change(model, exclude=iter(["0"]))
    reasons = {x.name: x.reason for x in mixprec.report(model).left}
    assert "excluded" in reasons["0.weight"] and "not supported" in reasons["2.weight_hh_l0"]


def test_an_embedding_counts_only_when_quantizing():
    model = nn.Sequential(nn.Embedding(100, 8, max_norm=1.0), nn.Linear(8, 8))
    assert "looks rows up" in mixprec.report(mixprec.convert(model)).left[0].reason
    with pytest.warns(UserWarning, match=r"93%.*0\.weight"):
        mixprec.quantize(model)


def test_tied_and_computed_weights_are_covered():
    normed = parametrizations.weight_norm(nn.Conv1d(8, 8, 3))
    pruned = prune.identity(nn.Linear(8, 8), "weight")
    model = nn.ModuleList([nn.Embedding(9, 8), nn.Linear(8, 9), normed, pruned])
    model.append(nn.MultiheadAttention(8, 2, kdim=4))
    model[1].weight = model[0].weight
    report = mixprec.report(mixprec.convert(model))
    assert (report.coverage, report.left) == (1, [])


@CHANGES
def test_a_further_matrix_of_one_of_our_layers_is_left(change):
    layer = nn.Linear(8, 8)
    layer.weight_table = nn.Parameter(torch.ones(3, 8, 8))
    with pytest.warns(UserWarning, match="75%.*: weight_table"):
        change(layer)
    assert "weight_table" in str(mixprec.report(layer))
