import contextlib
import copy

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mixprec
from layers.common import batch
from mixprec._ops import recording
from support.contract import relative_error
from support.same import assert_same, cloned_state

DELAYED = mixprec.DelayedScaling(amax_history_len=2)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, stride=2, padding=1)
        self.up = nn.ConvTranspose1d(8, 8, 2)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, images):
        tokens = self.up(self.conv(images).flatten(2)).transpose(1, 2)
        return self.head(self.block(tokens))


def training(model, function, region=contextlib.nullcontext, batches=(2, 3, 5)):
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for size in batches:
        images = torch.randn(size, 3, 6, 6, generator=torch.Generator().manual_seed(size))
        optimizer.zero_grad()
        with region():
            output = function(images.to(model.head.weight.dtype))
        output.float().square().sum().backward()
        optimizer.step()
        gradients = torch.cat([p.grad.flatten() for p in model.parameters()])
        histories = [x.flatten() for name, x in cloned_state(model).items() if "history" in name]
        seen += [output, gradients, *histories]
    return seen


def assert_compiles(model, backend="aot_eager", tolerance=1e-3, **options):
    eager = copy.deepcopy(model)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    with recording() as products:
        ours = training(model, compiled, **options)
    with recording() as eager_products:
        expected = training(eager, eager, **options)
    assert len(products) == len(eager_products) > 0
    for actual, reference in zip(ours, expected, strict=True):
        assert actual.dtype == reference.dtype
        assert relative_error(actual, reference) < tolerance


@pytest.mark.parametrize(
    "precision, recipe", [("bf16", None), ("fp8", DELAYED), ("fp8", mixprec.BlockScaling())]
)
def test_converted_models(precision, recipe):
    assert_compiles(mixprec.convert(Network(), precision, recipe))


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_stock_model_in_a_region(precision):
    assert_compiles(Network(), region=lambda: mixprec.autocast(precision), batches=(2, 3))


def test_a_bf16_model_under_accelerate():
    with mixprec.accelerate(force=True):
        assert_compiles(Network().bfloat16(), tolerance=0.02, batches=(2,))


# Probing the compiler and precompiling headers would take longer than the one compilation.
@torch._inductor.config.patch({"cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False})
def test_inductor_with_converted_layers_and_accelerate():
    model = Network().bfloat16().to(memory_format=torch.channels_last)
    mixprec.convert(model, "fp8", DELAYED, include=["up", "block.self_attn", "head"])
    with mixprec.accelerate(force=True):
        # Fused steps round less often than eager ones, and fp8 magnifies the difference.
        assert_compiles(model, "inductor", tolerance=0.15, batches=(4, 4))


def test_lists_and_regions_inside_compiled_code():
    def function(x):
        with mixprec.autocast("bf16", allow=["softmax"], deny=[torch.tanh]):
            scores = torch.einsum("ik,jk->ij", x, x)
            inside = scores, F.softmax(x, 1), scores.tanh(), torch.tensordot(x, x, ([0], [0]))
        return *inside, x @ x.T

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same(compiled(batch()), function(batch()))


def test_python_level_functions_compile_in_a_region():
    def function(x):
        parts = [
            1 - x,
            2 / x,
            x**2,
            2**x,
            x // 2,
            x.norm(),
            x.split(2)[0],
            x.unflatten(1, sizes=(3, 4)),
        ]
        image = F.max_pool2d(F.pad(x[None, None], (1, 1)), 2)
        attended = F.scaled_dot_product_attention(image, image, image, is_causal=True)
        normed = F.batch_norm(x, None, None, training=True), F.normalize(x)
        return *parts, *normed, F.interpolate(attended, 4), F.cross_entropy(x, x.argmax(1)), x.T

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with mixprec.autocast("bf16"):
        torch.testing.assert_close(compiled(batch()), function(batch()))


def test_compiled_calls_follow_a_change_of_region():
    def function(x):
        return (x @ x.T).exp()

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for region in (
        mixprec.autocast("fp8"),
        mixprec.autocast("fp8", deny=["matmul"]),
        mixprec.autocast("bf16"),
        mixprec.autocast("bf16", level="O2"),
        contextlib.nullcontext(),
    ):
        with region:
            assert_same(compiled(batch()), function(batch()))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_region_that_breaks_the_graph(reentrant):
    region = mixprec.autocast("fp8")

    def step(x):
        with region:
            torch._dynamo.graph_break()
            y = checkpoint(lambda x: (x @ x.T).sin(), x.sin().cos(), use_reentrant=reentrant)
        y.sum().backward()
        return y, x.grad

    compiled = torch.compile(step, backend="eager")
    assert_same(compiled(batch().requires_grad_()), step(batch().requires_grad_()))


def test_cond_is_left_to_stock():
    def function(x, w):
        return torch.cond(x.sum() > 0, lambda: (x @ w).sin(), lambda: (x @ w).cos())

    x, w = batch(), batch().T.clone()
    with mixprec.autocast("fp8"):
        result = torch.compile(function, fullgraph=True, backend="aot_eager")(x, w)
    assert_same(result, (x @ w).sin() if x.sum() > 0 else (x @ w).cos())
