"""int8 times int8: exact sums on every backend, against int64 and float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import mixprec
from mixprec._ops.frozen import (
    DYNAMIC,
    PER_ROW,
    SIGNED,
    STATIC,
    Scheme,
    frozen_convolution,
    frozen_linear,
    quantize_weight,
)
from support.contract import relative_error

SCHEMES = [
    Scheme(PER_ROW),
    Scheme(DYNAMIC),
    *(Scheme(STATIC, 0.03, zero_point) for zero_point in (SIGNED, 0, 17, 128, 255)),
]
STATIC_SCHEMES = SCHEMES[2:]
STRENGTHS = [1, 2, 3, 4, 5, 6, 8, 12, 20, 100, 1e6]


def random_codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def random_layer(*shape):
    return random_codes(*shape), torch.rand(shape[0]) / 100 + 0.001, torch.randn(shape[0])


def rounded(input, scheme):
    least = -128 if scheme.zero_point == SIGNED else -scheme.zero_point
    scale = torch.tensor(scheme.input_scale)
    return (input.float() / scale).round().clamp(least, least + 255).double() * scale


def real_weight(codes, scales):
    return codes.double() * scales.double().view(-1, *[1] * (codes.dim() - 1))


def in_layout(images, channels_last):
    return images.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else images


def convolve(input, weight, *rest, **options):
    return getattr(functional, f"conv{weight.dim() - 2}d")(input, weight, *rest, **options)


def keeps_one_scale(image, groups):
    """The rule that docs/internals/numerics.md states."""
    codes = (image.float() / (image.float().abs().max() / 127)).round()

    def stretches(counts):
        sums = counts.long().reshape(groups, len(image) // groups, -1).sum(1)
        return torch.stack([part.sum(1) for part in sums.split(64, dim=1)])

    values, kept, energy = map(stretches, (image != 0, codes != 0, codes.square()))
    is_signal = sum(side > 1 for side in image.shape[1:]) <= 1
    return not is_signal and (energy >= 25 * values).all() and (4 * kept >= 3 * values).all()


def linear_on_patches(image, codes, scales, bias, scheme, options):
    kernel, groups = codes.shape[2:], options["groups"]
    picks = torch.eye(kernel.numel()).view(-1, 1, *kernel).tile(len(image), 1, *[1] * len(kernel))
    patches = convolve(image.float(), picks, **options | {"groups": len(image)}).flatten(1)
    # Within a group, a patch has its channels last.
    patches = patches.unflatten(0, (groups, -1, kernel.numel())).transpose(1, 2).flatten(0, 2)
    weights = codes.movedim(1, -1).flatten(1)
    parts = (tensor.chunk(groups) for tensor in (patches, weights, scales, bias))
    return torch.cat(
        [
            frozen_linear(columns.t().contiguous(), *layer, scheme, torch.float32).t()
            for columns, *layer in zip(*parts, strict=True)
        ]
    )


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 33, 10), (17, 515, 67), (70, 1100, 130)])
def test_matmul_gives_the_integer_product(backend, shape):
    m, k, n = shape
    a, b = random_codes(m, k), random_codes(k, n)
    result = torch.ops.mp.int8_matmul(a, b)
    assert result.dtype == torch.int32
    assert torch.equal(result.long(), a.long() @ b.long())


@pytest.mark.parametrize("first", [-128, 127])
@pytest.mark.parametrize("second", [-128, 127])
@pytest.mark.parametrize("rows", [1, 19])
def test_extreme_codes_do_not_saturate(backend, first, second, rows):
    k = 2**17 - 1
    a = torch.full((rows, k), first, dtype=torch.int8)
    b = torch.full((3, k), second, dtype=torch.int8)
    assert (torch.ops.mp.int8_matmul(a, b.t()) == first * second * k).all()
    for zero_point, value in (SIGNED, first), (0, 255), (255, -255):
        scheme = Scheme(STATIC, 1.0, zero_point)
        input = torch.full((rows, k), float(value))
        output = frozen_linear(input, b, torch.ones(3), None, scheme, torch.float32)
        assert output.flatten().tolist() == pytest.approx([value * second * k] * 3 * rows, 1e-7)


def test_matmul_handles_empty_operands_and_refuses_bad_ones():
    matmul = torch.ops.mp.int8_matmul
    assert torch.equal(matmul(random_codes(2, 0), random_codes(0, 3)), torch.zeros(2, 3).int())
    with pytest.raises(RuntimeError, match=r"\(2, 3\) and \(4, 5\)"):
        matmul(random_codes(2, 3), random_codes(4, 5))
    with pytest.raises(RuntimeError, match="up to 131071"):
        matmul(random_codes(1, 2**17), random_codes(2**17, 1))
    with pytest.raises((RuntimeError, TypeError), match="int8"):
        matmul(torch.ones(2, 3), random_codes(3, 5))


@given(st.integers(1, 70), st.integers(1, 1100), st.integers(1, 140), st.sampled_from(SCHEMES))
def test_bits_depend_on_neither_backend_threads_nor_batch(set_threads, m, k, n, scheme):
    layer = random_layer(n, k)
    input = torch.randn(m, k) * torch.rand(k).pow(4)
    results = []
    try:
        for index, name in enumerate(mixprec.backends()):
            mixprec.set_backend(name)
            set_threads(1 + index % 3)
            results.append(frozen_linear(input, *layer, scheme, torch.float32))
            few = frozen_linear(input[: 1 + index % 4], *layer, scheme, torch.float32)
            assert torch.equal(few, results[0][: len(few)])
    finally:
        mixprec.set_backend(None)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("scheme", STATIC_SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_static_linear_is_the_product_of_the_rounded_operands(scheme, dtype):
    codes, scales, bias = random_layer(70, 600)
    input = (2 * torch.randn(2, 150, 600)).to(dtype)
    expected = rounded(input, scheme) @ real_weight(codes, scales).t() + bias
    output = frozen_linear(input, codes, scales, bias, scheme, dtype)
    assert output.dtype == dtype
    assert relative_error(output, expected) < torch.finfo(dtype).eps


@pytest.mark.parametrize(("activations", "limit"), [(DYNAMIC, 0.008), (PER_ROW, 0.012)])
@pytest.mark.parametrize("magnitude", [1e-30, 1.0, 1e30])
def test_dynamic_error_does_not_depend_on_the_size_of_a_row(activations, limit, magnitude):
    codes, scales, _ = random_layer(96, 1500)
    input = torch.randn(20, 1500) * torch.logspace(-3, 3, 20)[:, None] * magnitude
    output = frozen_linear(input, codes, scales, None, Scheme(activations), torch.float32)
    expected = input.double() @ real_weight(codes, scales).t()
    assert ((output - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1.35 * limit
    assert relative_error(output, expected) < 1.1 * limit


def test_groups_confine_an_outlier():
    codes, scales, _ = random_layer(64, 768)
    codes[:, 5] = 0
    input = torch.randn(8, 768)
    input[:, 5] = 100
    expected = input.double() @ real_weight(codes, scales).t()
    errors = [
        relative_error(frozen_linear(input, codes, scales, None, scheme, torch.float32), expected)
        for scheme in (Scheme(DYNAMIC), Scheme(PER_ROW))
    ]
    assert errors[0] < 0.06 < 0.2 < errors[1]


@pytest.mark.parametrize("activations", [DYNAMIC, PER_ROW])
@pytest.mark.parametrize("value", [0.0, 1.0, -127.0, 3e38])
def test_equal_values_are_held_exactly(backend, activations, value):
    layer = quantize_weight(torch.full((4, 640), 1e-4), torch.int8)
    input = torch.full((9, 640), value)
    output = frozen_linear(input, *layer, None, Scheme(activations), torch.float32)
    torch.testing.assert_close(output, torch.full((9, 4), value * 0.064), rtol=1e-6, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES[:4])
@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_bad_value_spoils_its_own_row_alone(backend, scheme, rows, bad):
    layer = random_layer(10, 700)
    input = torch.randn(rows, 700)
    clean = frozen_linear(input, *layer, scheme, torch.float32)
    input[1, 650] = bad
    clean[1] = torch.nan
    output = frozen_linear(input, *layer, scheme, torch.float32)
    torch.testing.assert_close(output, clean, rtol=0, atol=0, equal_nan=True)


@given(st.data())
def test_convolution_is_that_of_the_rounded_operands(backend, data):
    def draw(least, most, count=None):
        values = st.integers(least, most)
        return data.draw(values if count is None else st.tuples(*[values] * count))

    axes, groups = draw(1, 3), draw(1, 2)
    kernel, dilation = draw(1, 3, axes), draw(1, 2, axes)
    extra = draw(0, 36 // axes**2, axes)
    size = [(k - 1) * d + 1 + e for k, d, e in zip(kernel, dilation, extra, strict=True)]
    options = {"stride": draw(1, 3, axes), "padding": draw(0, 2, axes), "dilation": dilation}
    codes, scales, bias = random_layer(groups * draw(1, 70), draw(2, 70), *kernel)
    input = torch.randn(draw(1, 3), groups * codes.shape[1], *size)
    input = in_layout(input, data.draw(st.booleans()))
    scheme = data.draw(st.sampled_from(SCHEMES))
    if scheme.activations != STATIC:
        input[draw(0, len(input) - 1), 0] *= data.draw(st.sampled_from([1, 4, 8, 100]))
    input = input.to(data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16])))
    layer, options["groups"] = (codes, scales, bias), groups
    output = frozen_convolution(input, *layer, scheme, torch.float32, **options)
    for image, result in zip(input, output, strict=True):
        if scheme.activations == STATIC:
            values = rounded(image, scheme)
        elif keeps_one_scale(image, groups):
            values = rounded(image, Scheme(STATIC, (image.float().abs().max() / 127).item()))
        else:
            assert torch.equal(result.flatten(1), linear_on_patches(image, *layer, scheme, options))
            continue
        expected = convolve(values, real_weight(codes, scales), bias.double(), **options)
        assert relative_error(result, expected) < 1e-6


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("scheme", [SCHEMES[1], *SCHEMES[3:5]])
@pytest.mark.parametrize(
    ("groups", "filters", "channels", "stride"), [(9, 4, 4, 1), (3, 7, 5, 2), (1, 40, 3, 2)]
)
def test_narrow_groups_have_the_bits_of_the_product(
    backend, channels_last, scheme, groups, filters, channels, stride
):
    codes, *rest = random_layer(groups * filters, channels, 3, 3)
    input = torch.randn(2, groups * channels, 70, 37)
    rest += [scheme, torch.float32]
    with mixprec._ops.recording() as products:
        images = in_layout(input, channels_last)
        output = frozen_convolution(images, codes, *rest, stride=stride, padding=1, groups=groups)
        # A third axis with padding takes the product, and its middle slice has the same sums.
        options = {"stride": (1, stride, stride), "padding": 1, "groups": groups}
        expected = frozen_convolution(input[:, :, None], codes[:, :, None], *rest, **options)
    is_direct = [each.kernel.startswith("correlate") for each in products]
    # These plug-ins extend another backend, and an entry that they borrow is passed over.
    has_entry = backend == "avx512_emulated" or not backend.endswith("_emulated")
    assert is_direct == [has_entry and (filters <= 16 or not channels_last), False]
    assert torch.equal(output, expected[:, :, 1])


def test_the_longest_narrow_sums_are_exact(backend):
    codes = torch.full((2, 128, 2, 2), -128, dtype=torch.int8)
    codes[1, 0, 0, 0] = -127
    input, scheme = torch.full((1, 128, 3, 3), 255.0), Scheme(STATIC, 1.0, 0)
    output = frozen_convolution(input, codes, torch.ones(2), None, scheme, torch.float32)
    assert output[0, :, 0, 0].tolist() == [-255 * 128 * 512, 255 - 255 * 128 * 512]


@pytest.mark.parametrize("activations", [DYNAMIC, PER_ROW])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "kernel", "limit"),
    [
        ((1, 20000), (10,), 0.015),  # a waveform
        ((96, 1500), (3,), 0.015),
        ((3, 40, 64), (3, 3), 0.06),
        ((48, 40, 64), (1, 1), 0.06),
        ((8, 10, 8, 16), (2, 2, 2), 0.06),
    ],
)
def test_loud_places_leave_the_rest_accurate(activations, channels_last, shape, kernel, limit):
    codes, scales, _ = random_layer(24, shape[0], *kernel)
    input = torch.randn(len(STRENGTHS), *shape)
    for image, strength in zip(input, STRENGTHS, strict=True):
        image[:, : shape[1] // 2] *= strength
    input = in_layout(input, channels_last)
    output = frozen_convolution(input, codes, scales, None, Scheme(activations), torch.float32)
    expected = convolve(input.double(), real_weight(codes, scales))
    quiet = slice(shape[1] // 2, None)
    for result, wanted in zip(output[:, :, quiet], expected[:, :, quiet], strict=True):
        assert relative_error(result, wanted) < limit


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("size", [(200,), (12, 12)])
def test_a_loud_group_leaves_the_others_accurate(channels_last, size):
    codes, scales, _ = random_layer(32, 16, *[3] * len(size))
    input = torch.randn(len(STRENGTHS), 64, *size)
    input[:, :48] *= torch.tensor(STRENGTHS).view(-1, 1, *[1] * len(size))
    input = in_layout(input, channels_last)
    output = frozen_convolution(input, codes, scales, None, SCHEMES[1], torch.float32, groups=4)
    expected = convolve(input.double(), real_weight(codes, scales), groups=4)
    for result, wanted in zip(output[:, 24:], expected[:, 24:], strict=True):
        assert relative_error(result, wanted) < 0.06


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("size", [(200,), (12, 12)])
def test_loud_channels_spoil_only_their_neighbours(channels_last, size):
    codes, scales, _ = random_layer(32, 128, *[3] * len(size))
    codes[:, :32] = 0
    input = torch.randn(3, 128, *size)
    input[:, :16] *= torch.tensor([30, 1e3, 100]).view(-1, 1, *[1] * len(size))
    input = in_layout(input, channels_last)
    output = frozen_convolution(input, codes, scales, None, SCHEMES[1], torch.float32)
    expected = convolve(input.double(), real_weight(codes, scales))
    for result, wanted in zip(output, expected, strict=True):
        assert relative_error(result, wanted) < 0.05


@pytest.mark.parametrize("scheme", SCHEMES[:2])
@pytest.mark.parametrize("shape", [(70, 300), (600, 9, 11), (6, 150, 150)])
def test_convolution_bits_depend_on_neither_backend_threads_layout_nor_batch(
    set_threads, scheme, shape
):
    layer = random_layer(10, shape[0] // 2, *[3] * (len(shape) - 1))
    input = torch.randn(4, *shape).relu()
    input[1:3, 0] *= 50
    results = []
    try:
        for index, name in enumerate(mixprec.backends() * 2):
            mixprec.set_backend(name)
            set_threads(1 + index % 3)
            images = in_layout(input[index % 4 :], index >= len(mixprec.backends()))
            results.append(frozen_convolution(images, *layer, scheme, torch.float32, groups=2))
    finally:
        mixprec.set_backend(None)
    assert all(torch.equal(result, results[0][-len(result) :]) for result in results)


@pytest.mark.parametrize("scheme", SCHEMES[:2])
@pytest.mark.parametrize("size", [(90,), (9, 10)])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_reaches_its_outputs_and_no_other_image(scheme, size, bad):
    layer = random_layer(5, 8, *[3] * len(size))
    input = torch.randn(3, 8, *size)
    input[:, 0] *= 100
    clean = frozen_convolution(input, *layer, scheme, torch.float32)
    input[1, 2].view(-1)[45] = bad
    output = frozen_convolution(input, *layer, scheme, torch.float32)
    assert output[~convolve(input, layer[0].float()).isfinite()].isnan().all()
    assert torch.equal(output[::2], clean[::2])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kernel", [1, 3])
def test_large_batches_and_bad_images(layout, kernel):
    codes, scales, bias = random_layer(3, 40, kernel, kernel)
    input = torch.randn(5, 40, 150, 150).relu().contiguous(memory_format=layout)
    scheme = Scheme(STATIC, 0.02, 0)
    weight = real_weight(codes, scales).float()
    expected = functional.conv2d(rounded(input, scheme).float(), weight, bias, padding="same")
    input[3, 7, 20, 30] = torch.inf
    output = frozen_convolution(input, codes, scales, bias, scheme, torch.float32, padding="same")
    assert output.is_contiguous(memory_format=layout)
    assert output[3, :, 20, 30].isnan().all()
    assert relative_error(output[[0, 1, 2, 4]], expected[[0, 1, 2, 4]]) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_round_alike_in_either_layout(backend, dtype):
    weight = (torch.randn(300, 277) * torch.logspace(-40, 4, 300)[:, None]).to(dtype)
    weight[200], weight[201, 5], weight[202, 276] = 0, torch.nan, torch.inf
    codes, scales = quantize_weight(weight, torch.int8)
    strided = quantize_weight(weight.t().contiguous().t(), torch.int8)
    torch.testing.assert_close((codes, scales), strided, rtol=0, atol=0, equal_nan=True)
    assert scales.isnan().nonzero().flatten().tolist() == [201, 202]
    error = (real_weight(codes, scales) - weight).abs().amax(1) / scales
    assert error.nan_to_num().max() <= 0.50001
