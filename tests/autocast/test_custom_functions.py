import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.amp import custom_bwd, custom_fwd

import mixprec
from layers.common import PRECISIONS, batch, mlp
from mixprec._ops import recording
from support.contract import relative_error
from support.same import assert_same

# The forward pass, and the gradients of its two operands.
FORMULAS = {
    "matmul": (lambda x, w: x @ w, lambda g, x, w: (g @ w.T, x.T @ g)),
    "softmax": (
        lambda x, w: x.detach().softmax(1) @ w + x,
        lambda g, x, w: (g, torch.einsum("ij,ik->jk", x.softmax(1), g)),
    ),
    "mv": (
        lambda x, w: x.mv(w[0]),
        lambda g, x, w: (g.outer(w[0]), F.pad(x.T.mv(g)[None], (0, 0, 0, 7))),
    ),
    "in place": (
        lambda x, w: x @ w,
        lambda g, x, w: (
            torch.mm(g, w.T, out=torch.empty_like(x)),
            torch.zeros_like(w).addmm_(x.T, g),
        ),
    ),
    "convolution": (
        lambda x, w: F.conv1d(x[..., None], w[..., None])[..., 0].clone(),
        lambda g, x, w: (
            torch.nn.grad.conv1d_input((*x.shape, 1), w[..., None], g[..., None])[..., 0],
            torch.nn.grad.conv1d_weight(x[..., None], (*w.shape, 1), g[..., None])[..., 0],
        ),
    ),
}
DECORATORS = {
    "none": None,
    "plain": {},
    "fp32": {"cast_inputs": torch.float32},
    "bf16": {"cast_inputs": torch.bfloat16},
}


def custom_function(formula, options):
    def forward(context, x, w):
        w = w.to(x.dtype)
        context.save_for_backward(x, w)
        return FORMULAS[formula][0](x, w)

    def backward(context, gradient):
        return FORMULAS[formula][1](gradient, *context.saved_tensors)

    if options is not None:
        forward = custom_fwd(forward, device_type="cpu", **options)
        backward = custom_bwd(backward, device_type="cpu")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), methods)


def gradients(function, region, **options):
    torch.manual_seed(0)
    x, w = torch.randn(16, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    with region:
        # In float32 in a region, but not under torch.autocast.
        hidden = F.layer_norm(x @ torch.eye(8), (8,))
        y = function.apply(hidden, w)
    shape = (3, *y.shape) if options else y.shape
    return torch.autograd.grad(y, (x, w), torch.randn(shape).to(y.dtype), **options)


@pytest.mark.parametrize("decorator", DECORATORS)
@pytest.mark.parametrize("formula", FORMULAS)
def test_what_trains_under_torch_autocast_trains_in_a_region(formula, decorator):
    function = custom_function(formula, DECORATORS[decorator])
    expected = gradients(function, contextlib.nullcontext())
    for region in (torch.autocast("cpu"), *map(mixprec.autocast, PRECISIONS)):
        for ours, theirs in zip(gradients(function, region), expected, strict=True):
            assert relative_error(ours, theirs) < 0.08


@pytest.mark.parametrize("decorator, products", [("none", 3), ("plain", 5), ("fp32", 2)])
def test_custom_bwd_brings_the_backward_pass_to_our_kernels(decorator, products):
    with recording() as recorded:
        gradients(custom_function("matmul", DECORATORS[decorator]), mixprec.autocast("bf16"))
    assert len(recorded) == products


def test_a_function_from_outside_a_region_keeps_stocks_backward():
    function, x = custom_function("matmul", None), torch.randn(8, 8, requires_grad=True)
    with mixprec.autocast("fp8"):
        pass
    y = function.apply(x, x).sum()
    expected = torch.autograd.grad(y, x, retain_graph=True)
    with mixprec.autocast("fp8"):
        assert_same(torch.autograd.grad(y, x), expected)


@pytest.mark.parametrize("decorator", ["none", "plain"])
def test_batched_gradients(decorator):
    function = custom_function("matmul", DECORATORS[decorator])
    expected = gradients(function, contextlib.nullcontext(), is_grads_batched=True)
    for precision in ("bf16", "fp8"):
        batched = gradients(function, mixprec.autocast(precision), is_grads_batched=True)
        for ours, theirs in zip(batched, expected, strict=True):
            assert relative_error(ours, theirs) < 0.08


class Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, w):
        return x @ w

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient @ w.to(gradient.dtype).T, x.T @ gradient


product = torch.library.custom_op(
    "mixprec_tests::product",
    Product.forward,
    mutates_args=(),
    schema="(Tensor x, Tensor w) -> Tensor",
)
product.register_autograd(Product.backward, setup_context=Product.setup_context)


def weight_gradient(way, region):
    torch.manual_seed(0)
    x, w = torch.randn(16, 8), torch.randn(8, 8, requires_grad=True)

    def loss(w):
        hidden = F.layer_norm(x @ torch.eye(8), (8,))
        return (product if way == "operator" else Product.apply)(hidden, w).float().square().sum()

    if way == "compile":
        torch.compiler.reset()
        loss = torch.compile(loss, fullgraph=True, backend="aot_eager")
    loss = region(loss)
    if way == "grad":
        return torch.func.grad(loss)(w)
    return torch.autograd.grad(torch.vmap(loss)(w[None]) if way == "vmap" else loss(w), w)[0]


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("way", ["operator", "grad", "vmap", "compile"])
def test_a_backward_that_torch_wraps(way, precision):
    expected = weight_gradient("apply", lambda function: function)
    assert relative_error(weight_gradient(way, mixprec.autocast(precision)), expected) < 0.08


def test_a_region_leaves_the_backward_of_a_quantized_layer_alone():
    layer, x = mixprec.quantize(mlp()), batch()
    gradient = torch.func.grad(lambda x: layer(x).square().sum())
    assert_same(mixprec.autocast("fp8")(gradient)(x), gradient(x))
