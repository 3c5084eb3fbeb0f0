"""Users' subclasses: those equivalent to the stock product get our kernels, and none is misread."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.lora import LoRACompatibleConv, LoRACompatibleLinear
from torch import nn
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

import mixprec
from support.contract import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:mixprec", "ignore::FutureWarning")
CHANGES = pytest.mark.parametrize("change", [mixprec.convert, mixprec.quantize])
GAIN, CALLS = {"on": False}, []


class Casting(nn.Linear):
    def forward(self, x):
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.linear(x, self.weight.to(x.dtype), bias)


class CastingConv(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(
            x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        )


def subclass(forward, base=nn.Linear):
    return type("Own", (base,), {"forward": forward})


def scriptable(self, input):
    if torch.jit.is_scripting():
        return F.linear(input, self.weight.to(dtype=input.dtype), self.bias.to(dtype=input.dtype))
    return F.linear(input, self.weight, self.bias)


def flattened(self, x):
    rows = torch.addmm(self.bias, x.reshape(-1, x.size(-1)), self.weight.t())
    return rows.view(*x.shape[:-1], self.out_features)


def convolve(self, x):
    return F.conv2d(x, self.weight.type_as(x), self.bias, self.stride, self.padding)


class Typed(nn.Linear):
    def __init__(self, compute):
        super().__init__(16, 8, bias=False)
        self.compute = compute

    def forward(self, x):
        return F.linear(x.to(self.compute), self.weight.to(self.compute))


def linear(forward):
    return lambda: subclass(forward)(16, 16), (2, 3, 16)


PLAIN = {
    "whisper": (lambda: Casting(16, 8), (3, 16)),
    "whisper's convolution": (lambda: CastingConv(4, 6, 3, 2, 1, groups=2), (2, 4, 9)),
    "falcon": (lambda: FalconLinear(16, 8), (2, 3, 16)),
    "falcon without bias": (lambda: FalconLinear(16, 8, bias=False), (16,)),
    "holds a dtype": (lambda: Typed(torch.bfloat16), (3, 16)),
    "diffusers' convolution": (
        lambda: LoRACompatibleConv(4, 6, 3, padding=1, padding_mode="circular"),
        (2, 4, 5, 5),
    ),
    "functional convolution": (lambda: subclass(convolve, nn.Conv2d)(4, 6, 3, 2), (2, 4, 7, 7)),
    "transposed weight": (
        lambda: subclass(lambda s, x: x @ s.weight + s.bias, Conv1D)(8, 16),
        (3, 16),
    ),
    "timm": linear(scriptable),
    "addmm": linear(flattened),
    "einsum": linear(lambda s, x: torch.einsum("bsi,oi->bso", x, s.weight) + s.bias),
    "casts its input": linear(lambda s, x: nn.Linear.forward(s, x.to(s.weight.dtype))),
    "returns float32": linear(lambda s, x: F.linear(x.float(), s.weight.float(), s.bias.float())),
}


def counting(self, x):
    CALLS.append(1)
    return F.linear(x, self.weight, self.bias)


def remembering(self, x):
    self.T = x
    return F.linear(x, self.weight, self.bias)


def unless(condition):
    scope = {"F": F, "torch": torch, "GAIN": GAIN}
    return linear(eval(f"lambda s, x: -x if {condition} else F.linear(x, s.weight, s.bias)", scope))


OTHER = {
    "drops the bias": linear(lambda s, x: F.linear(x, s.weight)),
    "does not transpose": linear(lambda s, x: x @ s.weight + s.bias),
    "scales a little": linear(lambda s, x: F.linear(x, s.weight, s.bias) * 1.0001),
    "adds a little": linear(lambda s, x, eps=1e-6: F.linear(x, s.weight, s.bias) + eps),
    "clamps": linear(lambda s, x: F.linear(x, s.weight, s.bias).clamp(-1000, 1000)),
    "cuts long inputs": linear(lambda s, x: F.linear(x[:1000], s.weight, s.bias)),
    "detaches": linear(lambda s, x: F.linear(x.detach(), s.weight, s.bias)),
    "residual": linear(lambda s, x: F.linear(x, s.weight, s.bias) + x),
    "counts": linear(counting),
    "remembers": linear(remembering),
    "reads a flag": unless("GAIN['on']"),
    "reads the mode": unless("not s.training"),
    "reads torch's state": unless("not torch.is_grad_enabled()"),
    "reads a size": unless("x.shape[0] > 1000"),
    "reads a value": unless("x.isnan().any()"),
    "reads a dtype": unless("x.dtype == torch.float16"),
    "ignores dilation": (lambda: subclass(convolve, nn.Conv2d)(4, 6, 3, dilation=2), (2, 4, 7, 7)),
    "ignores the padding mode": (
        lambda: subclass(convolve, nn.Conv2d)(4, 6, 3, 1, 1, padding_mode="reflect"),
        (2, 4, 7, 7),
    ),
}


def outcome(layer, x):
    try:
        return layer(x)
    except RuntimeError:
        return None


@CHANGES
@pytest.mark.parametrize("name", PLAIN)
def test_an_equivalent_product_gets_our_kernels(name, change):
    stock, x = PLAIN[name][0](), torch.randn(PLAIN[name][1])
    layer = change(copy.deepcopy(stock))
    row = mixprec.report(layer, x)[""]
    assert row.kernel and 0 < row.error < 0.02 and isinstance(layer, type(stock))
    for dtype in torch.float32, torch.bfloat16, torch.float64:
        for autocast in False, True:
            with torch.autocast("cpu", enabled=autocast):
                ours, theirs = outcome(layer, x.to(dtype)), outcome(stock, x.to(dtype))
            assert (ours is None) == (theirs is None)
            assert ours is None or (
                ours.dtype == theirs.dtype and relative_error(ours, theirs) < 0.02
            )
    assert type(mixprec.revert(layer)) is type(stock) and vars(layer).keys() == vars(stock).keys()


@CHANGES
@pytest.mark.parametrize("name", OTHER)
def test_anything_else_is_left_alone(name, change):
    layer = OTHER[name][0]()
    kind = type(layer)
    assert type(change(layer)) is kind and not CALLS
    assert mixprec.report(layer)[""].skipped == "Own overrides forward"


@CHANGES
def test_its_own_code_runs_once_it_does_more(change):
    layer, x = change(LoRACompatibleConv(8, 8, 1)), torch.randn(3, 8, 2, 2)
    plain = layer(hidden_states=x)
    layer.lora_layer = nn.Identity()
    assert relative_error(layer(x), plain + x) < 0.02
    assert relative_error(layer(x, scale=3), plain + 3 * x) < 0.02
    conv, image = change(subclass(convolve, nn.Conv2d)(4, 4, 3)), torch.randn(1, 4, 7, 7)
    expected, conv.dilation = conv(image), (2, 2)
    assert relative_error(conv(image), expected) < 0.02


@CHANGES
def test_it_is_copied_compiled_and_traced(change):
    torch._dynamo.reset()
    model = nn.Sequential(CastingConv(3, 3, 1), Casting(8, 8), FalconLinear(8, 8))
    x = torch.randn(2, 3, 8)
    expected = change(model)(x)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for other in pickle.loads(pickle.dumps(model)), compiled, torch.fx.symbolic_trace(model):
        assert torch.equal(other(x), expected)


def test_it_is_recognised_on_the_meta_device_and_in_a_region():
    with torch.device("meta"), mixprec.autocast("bf16"):
        layer = mixprec.convert(subclass(flattened)(8, 8), "fp8")
    layer.to_empty(device="cpu").reset_parameters()
    assert mixprec.report(layer, torch.randn(2, 8))[""].error > 0.01
    assert layer(torch.randn(2, 8)).dtype == torch.float32


class Amplified(nn.Linear):
    def forward(self, x):
        return super().forward(100 * x) + 1


class Twice(Amplified):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x).tanh()


class Causal(nn.Conv1d):
    def __init__(self, channels):
        super().__init__(channels, channels, 3)

    def forward(self, x):
        return super().forward(F.pad(x, (2, 0)))


class Negated(Conv1D):
    def forward(self, x):
        return -super().forward(x)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


class Shifted(nn.Embedding):
    def forward(self, x):
        return super().forward((x > 0).long() + 2) + 1


WRAPPERS = {
    "linear": lambda: Amplified(8, 8),
    "two levels": lambda: nn.Sequential(nn.Softmax(-1), nn.Threshold(0.1, 0), Twice(8, 8)),
    "convolution": lambda: Causal(4),
    "transposed weight": lambda: Negated(8, 8),
    "attention": lambda: SelfAttention(8, 2),
    "diffusers": lambda: LoRACompatibleLinear(8, 8),
    "embedding": lambda: nn.Sequential(Shifted(4, 8), nn.Linear(8, 8)),
}


def static(model):
    with mixprec.calibrate(model) as calibration:
        model(torch.linspace(-5, 5, 64).view(2, 4, 8))
    return mixprec.quantize(model, "int8", "static", calibration)


@pytest.mark.parametrize("change", [mixprec.convert, mixprec.quantize, static])
@pytest.mark.parametrize("name", WRAPPERS)
def test_its_own_code_runs_around_our_product(name, change):
    torch._dynamo.reset()
    stock, x = nn.Sequential(WRAPPERS[name]()), torch.randn(2, 4, 8)
    model = change(copy.deepcopy(stock))
    report, result = mixprec.report(model, x), model(x)
    assert report.rows[-1].kernel and all(row.calls == 1 and row.error < 0.03 for row in report)
    assert 0 < relative_error(result, stock(x)) < 0.06
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for other in pickle.loads(pickle.dumps(model)), compiled, torch.fx.symbolic_trace(model):
        assert torch.equal(other(x), result)
    assert list(map(type, mixprec.revert(model).modules())) == list(map(type, stock.modules()))


def test_fx_runs_the_forward_of_a_subclass_of_ours_once():
    class Own(mixprec.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = nn.Sequential(Own(4, 4)), torch.randn(4)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


@CHANGES
def test_attention_does_not_start_to_call_a_wrapper(change):
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(3, 8)
    layer.out_proj = mixprec.convert(Amplified(8, 8))
    expected = layer(x, x, x)[0]
    assert torch.equal(change(layer)(x, x, x)[0], expected)


@pytest.mark.parametrize("kind", [Casting, Amplified])
def test_a_state_of_version_1_keeps_such_a_layer_in_float(kind):
    def make():
        return nn.Sequential(nn.Linear(8, 8), kind(8, 8))

    saved, model, x = mixprec.quantize(make(), exclude="1"), mixprec.quantize(make()), torch.eye(8)
    state = saved.state_dict()
    state["0.weight_format_v1"] = state.pop("0.weight_format_v2")
    state["0.weight"] = state["0.weight"].squeeze(-1)
    with pytest.warns(UserWarning, match="stock again"):
        model.load_state_dict(state)
    assert torch.equal(model(x), saved(x))


def delayed(layer):
    return mixprec.convert(layer, "fp8", mixprec.DelayedScaling())


@pytest.mark.parametrize("change", [delayed, mixprec.quantize])
def test_no_name_of_ours_can_collide_with_a_users(change):
    convolutions = [getattr(nn, name)(2, 2, 1) for name in mixprec.nn.__all__ if "Conv" in name]
    others = [nn.Linear(2, 2), Casting(2, 2), Conv1D(2, 2), nn.MultiheadAttention(2, 1)]
    layers = nn.ModuleList([*convolutions, *others, nn.Embedding(2, 2)])
    before = [set(dir(layer)) for layer in layers]
    for layer, names in zip(change(layers), before, strict=True):
        added = {name for name in set(dir(layer)) - names if not name.startswith(("_mp_", "__"))}
        assert added <= layer.state_dict().keys() and all("amax_history_v" in x for x in added)
