import pytest
import torch
from torch import nn

from mixprec.compat import ipex

pytestmark = [
    pytest.mark.usefixtures("fresh_toggles"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


class Net(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, bias=bias), nn.BatchNorm2d(8, eps=0.1)
        self.fc = nn.Linear(8, 5)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return self.fc(self.norm(self.conv(x)).relu().mean((2, 3)))


class SharedConvolution(Net):
    def forward(self, x):
        return self.norm(self.conv(x)) + self.conv(2 * x)


class SharedOutput(Net):
    def forward(self, x):
        y = self.conv(x)
        return self.norm(y) + y


@pytest.fixture(params=["trace", "script"])
def compile_(request):
    return ipex.jit.trace if request.param == "trace" else lambda model, _: ipex.jit.script(model)


def is_folded(module):
    return "batch_norm" not in str(module.inlined_graph)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_the_result_is_folded_and_follows_the_toggles(compile_, dtype, bias):
    model, x = Net(bias).eval(), torch.randn(4, 3, 6, 6)
    stock, conf = model(x), ipex.AmpConf(dtype)
    with ipex.AutoMixPrecision(conf, "calibration"):
        model(x)
    with ipex.AutoMixPrecision(conf):
        compiled = compile_(model, x)
        assert ipex.get_auto_mix_precision() == dtype
        outputs = [compiled(x) for _ in range(4)]  # The executor optimises after a few runs.
        outputs += [compiled.forward(x), compiled.forward(x), torch.jit.freeze(compiled)(x)]
    assert is_folded(compiled)
    assert all(torch.equal(output, outputs[0]) for output in outputs)
    assert 1e-4 < (outputs[0] - stock).norm() / stock.norm() < 0.03
    torch.testing.assert_close(compiled(x), stock)
    assert torch.equal(model(x), stock)


def test_tracing_runs_in_fp32_and_restores_after_an_error():
    seen = []

    def function(x):
        seen.append((ipex.get_mix_bf16_fp32(), ipex.get_mix_int8_fp32(), (x @ x)[0, 0].item()))
        raise KeyError

    ipex.enable_mix_bf16_fp32()
    ipex.enable_mix_int8_fp32()
    with pytest.raises(KeyError), pytest.warns(torch.jit.TracerWarning):
        ipex.jit.trace(function, torch.full((1, 1), 257.0))
    assert seen == [(False, False, 257**2)]
    assert ipex.get_mix_bf16_fp32() and ipex.get_mix_int8_fp32()


def test_training_mode_and_the_jit_toggle_rule_out_folding(compile_):
    model, x = Net(), torch.randn(4, 3, 6, 6)
    compiled = compile_(model, x)
    assert not is_folded(compiled)
    assert compiled.conv.weight is model.conv.weight
    ipex.core.disable_jit_opt()
    assert not is_folded(compile_(model.eval(), x))


@pytest.mark.filterwarnings("ignore:BatchNorm was not folded")
@pytest.mark.parametrize("kind", [SharedConvolution, SharedOutput])
def test_a_convolution_with_other_uses_keeps_its_results(compile_, kind):
    model, x = kind().eval(), torch.randn(4, 3, 6, 6)
    torch.testing.assert_close(compile_(model, x)(x), model(x))


def test_a_hook_rules_out_folding():
    model, x = Net().eval(), torch.randn(4, 3, 6, 6)
    model.conv.register_forward_hook(lambda module, input, output: output.abs())
    with pytest.warns(UserWarning, match="hooks"):
        torch.testing.assert_close(ipex.jit.trace(model, x)(x), model(x))


def test_they_can_stand_in_for_torch_jit(monkeypatch):
    monkeypatch.setattr(torch.jit, "script", ipex.jit.script)
    monkeypatch.setattr(torch.jit, "trace", ipex.jit.trace)

    @torch.jit.script
    def double(x):
        return 2 * x

    model, x = Net().eval(), torch.randn(4, 3, 6, 6)
    assert torch.equal(double(x), 2 * x)
    assert is_folded(torch.jit.script(model)) and is_folded(torch.jit.trace(model.forward, x))


def test_int8_warns_of_a_scripted_fused_layer():
    layer = ipex.jit.script(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval())
    with ipex.AutoMixPrecision(torch.int8), torch.no_grad(), pytest.warns(match="fused path"):
        layer(torch.randn(1, 3, 8))
