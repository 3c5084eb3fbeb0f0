"""Convolutions against stock in float64, on rounded operands."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

import mixprec
from mixprec import _C
from mixprec._core.numerics import Numerics
from mixprec._ops import convolution
from mixprec._ops.conv_geometry import is_channels_last
from support.bilinear import FORMATS, check_passes, passes
from support.contract import assert_product, is_block_integer, relative_error
from support.linear import small_integers
from support.rounding import E4M3, encode, rounded

mp = torch.ops.mp
LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
every_layout = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])


def lay_out(tensor, last):
    return tensor.contiguous(memory_format=LAST[tensor.dim()]) if last else tensor


def stock_for(axes, transposed=False, **options):
    name = f"conv_transpose{axes}d" if transposed else f"conv{axes}d"
    return functools.partial(getattr(F, name), **options)


def check(precision, input, weight, exact=False, **options):
    def ours(x, w, numerics):
        return convolution(x, w, None, numerics, torch.float32, **options)

    draw = (lambda like: small_integers(*like.shape)) if exact else torch.randn_like
    stock = stock_for(weight.dim() - 2, **options)
    return check_passes(ours, stock, precision, input, weight, draw, exact)


def random_problem(seed):
    """Shapes of input and weight, options and the layout, for a convolution that stock accepts."""
    rng = random.Random(seed)
    axes = rng.choice([1, 2, 2, 2, 3])
    kind = rng.choice(["narrow", "wide", "grouped", "depthwise"])
    groups = {"grouped": rng.randint(2, 3), "depthwise": rng.choice([3, 16, 21, 70])}.get(kind, 1)
    most = {"narrow": 4, "wide": 70, "grouped": 36, "depthwise": 1}[kind]
    inputs, outputs = rng.randint(1, most), rng.randint(1, most)

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(axes))

    kernel, dilation = each(1, 1, 2, 3, 3, 5 - axes // 3 * 3), each(1, 1, 1, 2, 3)
    options = {"stride": each(1, 1, 1, 2, 3), "padding": each(0, 1, 1, 2), "dilation": dilation}
    if rng.random() < 0.3:
        options["stride"] = (1,) * axes
        options["padding"] = tuple(d * (k - 1) // 2 for d, k in zip(dilation, kernel, strict=True))
    slack = [rng.randint(0, (70, 18, 3)[axes - 1]) for _ in range(axes)]
    size = [d * (k - 1) + 1 + more for d, k, more in zip(dilation, kernel, slack, strict=True)]
    weight = (groups * outputs, inputs, *kernel)
    if rng.random() < 0.3:
        size = [more // 2 + 1 + 2 * p for more, p in zip(slack, options["padding"], strict=True)]
        weight = (groups * inputs, outputs, *kernel)
        extra = tuple(rng.randrange(step) for step in options["stride"])
        options |= {"transposed": True, "output_padding": extra}
    input = (rng.randint(1, 3), groups * inputs, *size)
    return input, weight, {"groups": groups, **options}, axes > 1 and rng.random() < 0.5


@pytest.mark.parametrize("seed", range(200))
def test_random_geometry_is_exact_on_small_integers(seed, set_threads):
    input, weight, options, last = random_problem(seed)
    set_threads(1 + seed % 3)
    operands = [lay_out(small_integers(*shape), last) for shape in (input, weight)]
    operands[0] = operands[0].to([torch.float32, torch.bfloat16][seed // 3 % 2])
    check(list(FORMATS)[seed // 6 % 3], *operands, exact=True, **options)


@pytest.mark.parametrize("precision", FORMATS)
def test_random_geometry_keeps_the_contract(backend, precision):
    for seed in range(10):
        input, weight, options, last = random_problem(f"{backend} {precision} {seed}")
        operands = [lay_out(torch.randn(shape), last) for shape in (input, weight)]
        check(precision, *operands, **options)


@every_layout
@pytest.mark.parametrize(
    ("input", "weight", "options"),
    [
        ((2, 3, 70, 66), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((5, 72, 24, 24), (50, 72, 3, 3), {"padding": 1}),
        ((3, 600, 9, 9), (70, 600, 1, 1), {"stride": 2}),
        ((2, 40, 64, 112), (40, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 40}),
        ((2, 36, 61, 40), (27, 4, 3, 3), {"stride": 2, "padding": 1, "groups": 9}),
        ((1, 20, 50, 48), (20, 1, 7, 7), {"padding": 3, "groups": 20}),
        ((1, 4, 5, 5), (4, 1, 2, 2), {"padding": 90, "dilation": 92, "groups": 4}),
    ],
)
def test_layers_of_many_blocks(input, weight, options, last):
    operands = [lay_out(small_integers(*shape), last) for shape in (input, weight)]
    check("bf16", *operands, exact=True, **options)


@pytest.mark.parametrize(
    ("input", "weight", "options"),
    [
        ((3, 70, 37, 41), (130, 70, 1, 1), {}),
        ((2, 600, 16, 32), (96, 600, 1, 1), {}),
        ((2, 99, 1100), (144, 33, 1), {"groups": 3}),
        ((2, 70, 33, 35), (70, 48, 1, 1), {"transposed": True}),
        ((2, 70, 33, 35), (70, 48, 1, 1), {"transposed": True, "stride": 2}),
        ((2, 40, 50, 50), (1, 40, 1, 1), {}),
        ((2, 1, 50, 50), (40, 1, 1, 1), {}),
        ((1, 64, 1, 1), (48, 64, 1, 1), {}),
        ((40, 64, 1, 1), (48, 64, 1, 1), {}),
    ],
)
def test_pointwise_layers_read_bf16_images_in_place(backend, input, weight, options, set_threads):
    for threads in 1, 3:
        set_threads(threads)
        check("bf16", small_integers(*input).bfloat16(), small_integers(*weight), True, **options)


def test_a_pointwise_layer_keeps_a_subnormal_weight(backend):
    input, weight = torch.full((2, 64, 32, 32), 2.0**20), torch.zeros(48, 64, 1, 1)
    weight[5, 7] = 2.0**-130
    output = mp.bf16_conv2d(input.bfloat16(), weight)
    assert torch.equal(output.double(), F.conv2d(input.double(), weight.double()))


@every_layout
@pytest.mark.parametrize("spread", [0, 2, 6])
def test_badly_scaled_channels_keep_the_contract(backend, last, spread):
    scales = torch.logspace(0, spread, 16).view(-1, 1, 1)
    input, weight = torch.randn(1, 16, 9, 9) * scales, torch.randn(48, 16, 3, 3) / scales
    with mixprec._ops.recording() as products:
        output = mp.bf16_conv2d(lay_out(input, last), weight, padding=1)
    patches = F.unfold(rounded(input, torch.bfloat16), 3, padding=1)[0].T
    filters = rounded(weight, torch.bfloat16).flatten(1)
    integer = is_block_integer(products[0])
    assert_product(output[0].flatten(1).T, patches, filters, block_integer=integer)
    assert spread > 0 or products[0].redone == 0


@pytest.mark.parametrize(
    ("size", "dilation", "is_direct"),
    [((40, 300), 1, True), ((40, 300), 16, False), ((1, 9000), 1, False)],
)
def test_narrow_layers_hold_only_small_bands(size, dilation, is_direct):
    with mixprec._ops.recording() as products:
        mp.bf16_conv2d(
            torch.ones(1, 32, *size), torch.ones(2, 32, 3, 3), None, 1, dilation, dilation
        )
    assert products[0].kernel.startswith("correlate") == is_direct


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_padding_words(padding):
    input, weight = small_integers(2, 3, 9, 8), small_integers(4, 3, 2, 4)
    check("fp8", input, weight, exact=True, padding=padding, dilation=(3, 1))
    expected = F.conv2d(input, weight, padding=padding)
    assert torch.equal(mp.bf16_conv2d(input, weight, padding=padding), expected)
    assert torch.equal(mp.fp8_conv2d(input, weight, None, 1, padding), expected)


@every_layout
@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_bias_is_not_rounded(last, groups, transposed):
    input, weight = lay_out(small_integers(2, 6, 5, 5), last), small_integers(6, 6 // groups, 1, 2)
    bias = (torch.randint(1 << 12, (6,)) / 256).requires_grad_()
    options = {"stride": 3, "groups": groups, "transposed": transposed}
    output = convolution(input, weight, bias, Numerics("fp8"), torch.float32, **options)
    expected = stock_for(2, **options)(input, weight, bias)
    assert torch.equal(output, expected)
    gradient = torch.randn_like(output)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, bias, gradient) for y in (output, expected))
    )


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("input_last", [False, True])
@pytest.mark.parametrize("weight_last", [False, True])
def test_the_memory_format_follows_stock(channels, kernel, input_last, weight_last):
    def arrange(tensor, last):
        return tensor.to(memory_format=torch.channels_last) if last else tensor

    input = arrange(torch.randn(2, channels, 6, 6), input_last)
    weight = arrange(torch.randn(4, channels, kernel, kernel), weight_last)
    assert mp.bf16_conv2d(input, weight).stride() == F.conv2d(input, weight).stride()


@pytest.mark.parametrize("axes", [2, 3])
def test_any_strides_are_taken_for_the_format_that_stock_sees(axes):
    rng = random.Random(axes)
    for _ in range(1000):
        shape = [rng.choice([1, 1, 2, 3]) for _ in range(axes + 2)]
        strides, step = [0] * len(shape), 1
        for axis in rng.choice(
            [(1, *range(axes + 1, 1, -1), 0), rng.sample(range(axes + 2), axes + 2)]
        ):
            strides[axis] = step * rng.choice([0, *[1] * 8, 2])
            step = max(step, strides[axis] * shape[axis])
        tensor = torch.empty_strided(shape, strides)
        # Resizing gives its result the suggested format, and so tells it.
        resized = F.interpolate(tensor, size=2, mode="nearest")
        if shape[1] > 1 and shape[2:] != [2] * axes:
            assert is_channels_last(tensor) == (not resized.is_contiguous()), (shape, strides)


def test_strided_and_unbatched_operands():
    input = torch.randn(9, 12, 3).permute(2, 1, 0)[:, ::2]
    weight = torch.randn(3, 3, 3, 4).permute(3, 2, 1, 0)
    gradient = torch.ones(1).expand(4, 4, 7)
    results = passes(mp.fp8_conv2d, input, weight, gradient)
    dense = passes(mp.fp8_conv2d, input.contiguous()[None], weight.contiguous(), gradient[None])
    for result, expected in zip(results, dense, strict=True):
        torch.testing.assert_close(result, expected.view(result.shape))


@pytest.mark.parametrize("groups", [1, 4])
def test_an_empty_batch(groups):
    input, weight = torch.randn(0, 4, 5, 5), torch.randn(4, 4 // groups, 3, 3)
    operator = functools.partial(mp.fp8_conv2d, groups=groups)
    output, for_input, for_weight = passes(operator, input, weight, torch.randn(0, 4, 3, 3))
    assert (output.shape, for_input.shape) == ((0, 4, 3, 3), input.shape)
    assert torch.equal(for_weight, torch.zeros_like(weight))


@every_layout
@pytest.mark.parametrize("groups", [1, 48])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_values_appear_where_stock_has_them(backend, last, groups, value):
    input, weight = torch.randn(2, 48, 6, 6), torch.randn(48, 48 // groups, 3, 3)
    input[1, 3, 0, 5] = value
    expected = F.conv2d(input.double(), weight.double(), None, 1, 1, 1, groups).isfinite()
    for operator in (mp.bf16_conv2d, mp.fp8_conv2d):
        output = operator(lay_out(input, last), weight, padding=1, groups=groups)
        assert torch.equal(output.isfinite(), expected)


def test_given_scales_and_fp8_operands():
    input, weight = torch.randn(2, 3, 6, 6), torch.randn(4, 3, 3, 3)
    scales = {"input_scale": torch.tensor(0.003), "weight_scale": torch.tensor(0.25)}
    expected = F.conv2d(rounded(input, E4M3, 0.003), rounded(weight, E4M3, 0.25))
    assert relative_error(mp.fp8_conv2d(input, weight, **scales), expected) < 1e-6
    stored = encode(input, E4M3, 0.003), encode(weight, E4M3, 0.25)
    assert relative_error(mp.fp8_conv2d(*stored, **scales), expected) < 1e-6


@pytest.mark.parametrize(("operator", "share"), [(mp.bf16_conv2d, 2), (mp.fp8_conv2d, 4)])
def test_the_input_is_saved_in_low_precision(operator, share):
    input, weight = torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        operator(input, weight)
    assert saved == [input.nbytes // share]


@pytest.mark.parametrize("name", ["bf16_conv2d", "fp16_conv2d", "fp8_conv2d"])
@every_layout
def test_opcheck(name, last):
    operands = lay_out(torch.randn(2, 4, 6, 7), last), torch.randn(6, 2, 3, 3), torch.randn(6)
    operands = [tensor.requires_grad_() for tensor in operands]
    torch.library.opcheck(getattr(mp, name).default, (*operands, [2, 1], [1, 1], [1, 1], 2))


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_second_derivatives(precision):
    def penalty_gradients(function):
        torch.manual_seed(1)
        leaves = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 7, 7), (4, 3, 3, 3))]
        slopes = torch.autograd.grad(function(*leaves).tanh().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)

    ours = penalty_gradients(lambda x, w: getattr(mp, f"{precision}_conv2d")(x, w / 8, None, 2))
    stock = penalty_gradients(lambda x, w: F.conv2d(x, w / 8, None, 2))
    for result, expected in zip(ours, stock, strict=True):
        assert relative_error(result, expected) < {"bf16": 0.02, "fp8": 0.25}[precision]


@pytest.mark.parametrize(
    ("input", "weight", "options", "message"),
    [
        ((1, 3, 8, 8), (4, 2, 3, 3), {}, "must have 2 channels"),
        ((1, 4, 8, 8), (3, 2, 3, 3), {"groups": 2}, "multiple of groups=2"),
        ((1, 4, 8, 8), (4, 4, 3, 3), {"groups": 0}, "groups must be positive"),
        ((1, 3, 2, 8), (4, 3, 3, 3), {}, "can't be greater than the padded input"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"dilation": 4}, "can't be greater than the padded input"),
        ((1, 3, 8, 8), (4, 3, 0, 3), {}, "empty kernel"),
        ((1, 3, 0, 8), (4, 3, 1, 1), {"padding": 1}, "empty image"),
        ((8, 8), (4, 3, 3, 3), {}, "input must be 3D"),
        ((1, 3, 8), (4, 3, 3), {}, "weight must have 4 dimensions"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"stride": 0}, "stride must be from 1"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"stride": (1, 1, 1)}, "stride must be one integer or 2"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"padding": -1}, "padding must be from 0"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"dilation": 0}, "dilation must be from 1"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"padding": "full"}, "padding must be 'same', 'valid'"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"padding": "same", "stride": 2}, "strided"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"bias": torch.ones(3)}, r"bias must have shape \(4,\)"),
    ],
)
def test_impossible_geometry(input, weight, options, message):
    with pytest.raises(RuntimeError, match=message):
        mp.bf16_conv2d(torch.randn(input), torch.randn(weight), **options)


@every_layout
@pytest.mark.parametrize("groups", [1, 16])
def test_scratch_memory_levels_off(last, groups, set_threads):
    set_threads(1)

    def scratch_after(batch, height, width):
        input = lay_out(torch.ones(batch, 16, height, width), last)
        weight = torch.ones(16, 16 // groups, 3, 3)
        passes(lambda x, w: mp.bf16_conv2d(x, w, None, 1, 1, 1, groups), input, weight, input)
        return _C.scratch_bytes()

    before = _C.scratch_bytes()
    scratch_after(2048, 24, 24)
    settled = scratch_after(2048, 24, 24)
    assert settled - before <= 64 << 20
    assert scratch_after(4096, 24, 24) == settled
    assert max(scratch_after(1, 1 + i // 25, 1 + i % 25) for i in range(500)) <= settled + (2 << 20)


def test_a_depthwise_output_that_the_stride_does_not_give():
    stride = 2**29 - 1
    geometry = [0, 0, 16, 4, 4, 2, 2, stride, stride, 0, 0, 1, 1]
    operands = torch.ones(1, 16, 4, 4), torch.ones(16, 1, 1, 1), None, None, None, None
    formats = [1, 1, 0, 0, 0, 0, 0, 0]
    output, *_ = torch.ops.mp._convolution_forward(
        *operands, formats, geometry, torch.float32, False
    )
    assert output[0, 0].tolist() == [[1, 0], [0, 0]]
