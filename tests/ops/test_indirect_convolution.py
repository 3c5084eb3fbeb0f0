"""Convolutions that read images with channels last in place, against stock in float64."""

import functools
import random
import textwrap

import pytest
import torch
import torch.nn.functional as F

import mixprec
from mixprec import _C
from mixprec._core.numerics import Numerics
from mixprec._ops import convolution
from support.bilinear import check_passes, passes
from support.linear import small_integers
from support.process import python_output


def last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def ours(input, weight, numerics=Numerics("bf16"), dtype=torch.float32, **options):  # noqa: B008
    return convolution(input, weight, None, numerics, dtype, **options)


def check(input, weight, precision="bf16", dtype=torch.bfloat16, **options):
    """Returns the kernels that ran."""
    _, products = check_passes(
        functools.partial(ours, **options),
        functools.partial(F.conv2d, **options),
        precision,
        last(small_integers(*input)).to(dtype),
        last(small_integers(*weight)),
        lambda like: small_integers(*like.shape),
        exact=True,
    )
    return [product.kernel for product in products]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("input", "weight", "options"),
    [
        ((8, 3, 70, 66), (40, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((6, 64, 30, 29), (70, 64, 3, 3), {"padding": 1}),
        ((7, 33, 25, 31), (18, 33, 3, 2), {"padding": (2, 1), "dilation": 2}),
        ((6, 18, 41, 40), (200, 18, 3, 3), {"stride": 2, "padding": 1}),
        ((6, 32, 90, 50), (16, 32, 1, 1), {}),
        ((6, 20, 12, 12), (20, 20, 1, 1), {"padding": 3}),
    ],
)
def test_no_pass_gathers_patches(input, weight, options, threads, set_threads):
    set_threads(threads)
    kernels = check(input, weight, **options)
    has_unit = "indirect_bf16" in _C.own_entries(mixprec.backends()[0])
    assert [name.startswith("indirect") for name in (kernels[0], kernels[-1])] == [has_unit] * 2


@pytest.mark.parametrize(
    ("filters", "options"),
    [((32, 32, 1, 2), {"dilation": (1, 999)}), ((32, 1, 1, 1), {"stride": (1, 999), "groups": 32})],
)
def test_a_band_is_small_where_few_results_read_long_rows(filters, options):
    program = f"""
        import torch, mixprec
        image = torch.ones(1, 400, 1000, 32).permute(0, 3, 1, 2)
        torch.ops.mp.bf16_conv2d(image, torch.ones({filters}), **{options})
        print(mixprec._C.scratch_bytes())
    """
    assert int(python_output("-c", textwrap.dedent(program))) < 8 << 20


@pytest.mark.parametrize("seed", range(60))
def test_random_layers_of_several_bands(seed, set_threads):
    rng = random.Random(seed)
    set_threads(1 + seed % 3)
    groups = rng.choice([1, 1, rng.randint(3, 100)])
    inputs, outputs = (rng.randint(1, 70), rng.randint(17, 140)) if groups == 1 else (1, groups)

    def each(*choices):
        return rng.choice(choices), rng.choice(choices)

    options = {"stride": each(1, 1, 2, 3), "padding": each(0, 1, 1, 4), "dilation": each(1, 1, 2)}
    check(
        (rng.choice([1, 2, 4, 7]), groups * inputs, rng.randint(9, 45), rng.randint(9, 45)),
        (outputs, inputs, *each(1, 2, 3, 3, 5)),
        rng.choice(["bf16", "fp8"]),
        rng.choice([torch.bfloat16, torch.float32]),
        groups=groups,
        **options,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("groups", [1, 40])
def test_every_result_type_gets_its_bias(backend, dtype, groups):
    input, weight = last(small_integers(3, 40, 9, 11)), small_integers(40, 40 // groups, 3, 3)
    bias = small_integers(40) / 4
    output = convolution(input, weight, bias, Numerics("bf16"), dtype, padding=1, groups=groups)
    assert torch.equal(output, F.conv2d(input, weight, bias, padding=1, groups=groups).to(dtype))


@pytest.mark.parametrize("tiny", range(3), ids=["input", "weight", "gradient"])
@pytest.mark.parametrize("value", [2.0**-130, 2.0**-100])
def test_a_value_that_the_unit_could_flush_is_kept(tiny, value):
    shapes = (4, 32, 40, 40), (48, 32, 3, 3), (4, 48, 40, 40)
    others = 2.0**10 if value < 2.0**-126 else 2.0**-30
    operands = [last(torch.full(shape, others)) for shape in shapes]
    operands[tiny].zero_()[3, 5, 1, 2] = value
    results = passes(functools.partial(ours, padding=1), *operands)
    expected = passes(functools.partial(F.conv2d, padding=1), *(x.double() for x in operands))
    for result, reference in zip(results, expected, strict=True):
        assert reference.any()
        assert torch.equal(result.double(), reference)


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (32, 1), (24, 24)])
def test_an_infinite_pixel_reaches_only_its_own_results(channels, groups):
    operands = [
        last(torch.ones(shape))
        for shape in ((2, channels, 14, 14), (24, channels // groups, 3, 3), (2, 24, 14, 14))
    ]
    operands[0][1, 0, 5, 0] = torch.inf
    options = {"padding": 1, "groups": groups}
    results = passes(functools.partial(ours, **options), *operands)
    expected = passes(functools.partial(F.conv2d, **options), *(x.double() for x in operands))
    for result, reference in zip(results, expected, strict=True):
        assert torch.equal(result.double(), reference)
