import pytest
import torch
from torch import nn

import mixprec
from layers.common import batch, dense, mlp
from support.contract import relative_error
from support.same import assert_same, cloned_state


def test_measures_kernel_bytes_and_error():
    model = mixprec.convert(mlp(), "fp8", exclude="2")
    model[0].register_forward_hook(lambda _, args, output: output * 2)
    result = mixprec.report(model, batch())
    row = result["0"]
    assert (row.precision, row.calls, row.skipped) == ("fp8", 1, None)
    assert (row.parameter_bytes, row.saved_input_bytes) == (4 * (12 * 20 + 20), 6 * 12)
    assert row.error == pytest.approx(
        relative_error(model[0](batch()) / 2, mlp()[0](batch())), rel=1e-3
    )
    assert (result["2"].precision, result["2"].kernel) == ("stock", None)
    for text in (row.kernel, row.reason, "skipped: excluded", "1 of 2 layers"):
        assert text
        assert text in str(result)


def test_without_inputs_nothing_is_measured():
    model = mixprec.convert(nn.Sequential(dense(), nn.GRU(1, 1)), "bf16")
    linear, recurrent = mixprec.report(model)
    assert (linear.precision, linear.kernel, linear.error) == ("bf16", None, None)
    assert "not supported" in recurrent.skipped


def test_shows_regions_and_layers_that_never_ran():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.twice, self.unused = dense(), dense()

        def forward(self, *, model):
            with mixprec.autocast("fp8"):
                return self.twice(input=model) + mixprec.autocast("fp16")(self.twice)(model)

    twice, unused = mixprec.report(mixprec.convert(Model(), "bf16"), model=batch())
    assert (twice.precision, twice.calls, twice.saved_input_bytes) == ("fp8, fp16", 2, 3 * 72)
    assert "never called" in unused.skipped


def test_flags_a_fused_parent_that_convert_never_saw():
    block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    mixprec.convert(block.linear1, "bf16")
    assert "fused path" in mixprec.report(block)["linear1"].note
    assert mixprec.report(mixprec.convert(block, "bf16"))["linear1"].note is None


def test_changes_no_state_even_before_a_backward():
    recipe = mixprec.DelayedScaling(amax_history_len=2)
    normed = nn.utils.parametrizations.spectral_norm(dense())
    model = nn.Sequential(
        nn.Embedding(9, 12, max_norm=1.0), normed, nn.BatchNorm1d(7), nn.Dropout()
    )
    loss = mixprec.convert(model, "fp8", recipe)(torch.arange(4)).sum()
    before, random_state = cloned_state(model), torch.get_rng_state()
    with mixprec.autocast("fp8", recipe=recipe, calibrating=True):
        mixprec.report(model, torch.arange(9))
    with pytest.raises(IndexError):
        mixprec.report(model, torch.arange(10))
    assert_same(cloned_state(model), before)
    assert_same(torch.get_rng_state(), random_state)
    assert all(p.grad is None for p in model.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    loss.backward()


def test_refuses_to_initialise_lazy_layers():
    layer = mixprec.convert(nn.LazyLinear(3), "bf16")
    assert mixprec.report(layer)[""].precision == "bf16"
    with pytest.raises(ValueError, match="lazy"):
        mixprec.report(layer, batch())
