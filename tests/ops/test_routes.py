"""Which backend and kernel compute a product, and how users steer that."""

import threading

import pytest
import torch

import mixprec
from mixprec._core.recording import recording
from mixprec._ops.frozen import PER_ROW, Scheme, frozen_linear
from support import hostile
from support.contract import is_block_integer, relative_error
from support.linear import (
    BF16,
    FP16,
    HYBRID,
    OPERATORS,
    PRODUCTS,
    check_product,
    check_training_step,
    gaussian_problem,
    multiply,
    rounded_operands,
)
from support.process import python_output

BLOCK_INTEGER_BACKENDS = {"avx2", "avx_vnni", "avx512", "avx512_vnni"}


@pytest.fixture
def block_integer_backend(backend):
    if backend.removesuffix("_emulated") not in BLOCK_INTEGER_BACKENDS:
        pytest.skip(f"{backend} does not promise the block-integer route")


def route():
    """Large enough to repay integers on avx512, where they gain least."""
    return multiply(BF16, "forward", torch.randn(170, 600), torch.randn(167, 600))[1]


@pytest.mark.parametrize("operator", [BF16, HYBRID], ids=str)
@pytest.mark.parametrize("which", PRODUCTS)
@pytest.mark.parametrize("sizes", [(170, 600, 167), (192, 4096, 128)], ids=str)
def test_gaussian_data_stays_on_the_integer_route(block_integer_backend, operator, which, sizes):
    rows, depth, columns = sizes
    product = check_product(operator, which, torch.randn(rows, depth), torch.randn(columns, depth))
    assert is_block_integer(product)
    assert product.redone == 0


@pytest.mark.parametrize("which", PRODUCTS)
def test_the_guard_redoes_what_is_bad_and_little_else(block_integer_backend, which):
    def redone(kind):
        return check_product(BF16, which, *hostile.operands(kind, 1e6, 384, 256, 256)).redone

    assert redone(hostile.undone_feature_scales) > 0.9
    assert 0 < redone(hostile.small_row_with_a_spike) < 0.25


@pytest.mark.parametrize("which", PRODUCTS)
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("depth", [520, 4096], ids=["tiles", "split"])
def test_scattered_lines_are_redone_alone(block_integer_backend, set_threads, which, side, depth):
    set_threads(2)
    operands = [torch.randn(300, depth), torch.randn(290, depth)]
    lines = [*range(3, 290, 11), 4, 5, 289]
    # A spike that meets zeros leaves the rest of its line too few bits.
    operands[side][lines] *= 1e-6
    operands[side][lines, 7] = 1e-2
    operands[1 - side][:, 7] = 0
    assert 0.09 < check_product(BF16, which, *operands).redone < 0.12


@pytest.mark.parametrize("which", PRODUCTS)
def test_one_subnormal_value_redoes_nothing(backend, which):
    a, b = torch.randn(70, 600), torch.randn(67, 600)
    a[3, 5] = 1e-39
    assert check_product(BF16, which, a, b).redone == 0


@pytest.mark.parametrize("power_of_two", [True, False])
def test_block_scales_reach_the_fast_unit(backend, power_of_two):
    def kernels(*setting):
        layer = mixprec.convert(torch.nn.Linear(384, 192), *setting)
        with recording() as products:
            layer(torch.randn(256, 384, requires_grad=True)).backward(torch.randn(256, 192))
        return [(product.kernel, product.redone) for product in products]

    recipe = mixprec.BlockScaling(power_of_two_scales=power_of_two)
    assert kernels("fp8", recipe) == kernels("bf16")


def test_block_scaled_weights_reach_the_fast_unit(backend):
    codes, input = torch.randn(256, 384).to(torch.float8_e4m3fn), torch.randn(256, 384)
    scheme = Scheme(PER_ROW, block_rows=128, block_cols=128)
    with recording() as products:
        frozen_linear(input, codes, torch.rand(2, 3) + 0.5, None, scheme, input.dtype)
    assert (products[0].kernel, products[0].redone) == (route().kernel, 0)


def test_fp16_never_takes_the_integer_route(backend):
    products = check_training_step(FP16, *gaussian_problem(128, 256, 128))
    assert len(products) == 3
    assert not any(map(is_block_integer, products))


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
@pytest.mark.parametrize("which", PRODUCTS)
def test_exact_leaves_only_fp32_summation(backend, operator, which):
    a, b = torch.randn(170, 600), torch.randn(167, 600)
    with mixprec.exact():
        result, product = multiply(operator, which, a, b)
    assert not is_block_integer(product)
    a, b = rounded_operands(operator, which, a, b)
    assert relative_error(result, a @ b.T) < 1e-6


def test_exact_nests_and_ends_with_its_block(block_integer_backend):
    with pytest.raises(KeyError), mixprec.exact():
        with mixprec.exact():
            pass
        assert not is_block_integer(route())
        raise KeyError
    assert is_block_integer(route())


def test_exact_and_recording_are_per_thread(block_integer_backend):
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(route()))
    with mixprec.exact(), mixprec._ops.recording() as here:
        thread.start()
        thread.join()
    assert here == []
    assert is_block_integer(elsewhere[0])


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_one_row_takes_the_few_row_path(backend, operator):
    product = check_product(operator, "forward", torch.randn(1, 600), torch.randn(300, 600))
    if "plug-in's own kernel" in product.reason:
        pytest.skip(f"{backend} has no few-row path of its own")
    assert product.kernel.startswith("few_rows")


def test_set_backend_is_obeyed(backend):
    assert route().backend == backend


def test_the_best_backend_is_the_default():
    names = mixprec.backends()
    assert "portable" in names
    assert len(set(names)) == len(names)
    mixprec.set_backend("portable")
    mixprec.set_backend(None)
    assert route().backend == names[0]


def test_an_unknown_backend_is_refused_and_changes_nothing(backend):
    with pytest.raises(ValueError, match="abacus") as error:
        mixprec.set_backend("abacus")
    assert "portable" in str(error.value)
    assert route().backend == backend


def test_the_environment_sets_the_backend_and_exactness():
    name = "avx2" if "avx2" in mixprec.backends() else "portable"
    script = """
import torch, mixprec
with mixprec._ops.recording() as products:
    torch.ops.mp.bf16_linear(torch.randn(128, 256), torch.randn(128, 256))
print(products[0].backend, products[0].kernel)
"""
    used, kernel = python_output("-c", script, MIXPREC_BACKEND=name, MIXPREC_EXACT="1").split()
    assert used == name
    assert "_f32_" in kernel


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("spiked", ["filters", "positions"])
def test_scattered_lines_of_a_convolution_are_redone(block_integer_backend, layout, spiked):
    images, filters = torch.randn(3, 300, 14, 14), torch.randn(256, 300, 2, 2)
    if spiked == "filters":
        filters[3::17] *= 1e-6
        filters[3::17, 7], images[:, 7] = 1e-2, 0
    else:
        for row, col in (0, 0), (4, 8), (12, 12):
            images[:, :, row : row + 2, col : col + 2] *= 1e-6
            images[:, 7, row, col], filters[:, 7] = 1e-2, 0
    operands = [x.bfloat16().float().contiguous(memory_format=layout) for x in (images, filters)]
    with mixprec._ops.recording() as products:
        output = torch.ops.mp.bf16_conv2d(*operands, stride=2)
    assert 0 < products[0].redone < 0.2
    expected = torch.conv2d(*(x.double() for x in operands), stride=2)
    for dims in 1, (0, 2, 3):
        assert ((output - expected).norm(2, dims) / expected.norm(2, dims)).max() < 2**-7
