"""Bad arguments raise an error that names them."""

import math

import pytest
import torch

from support.linear import BF16, FP16, HYBRID, OPERATORS
from support.rounding import E4M3

mp = torch.ops.mp
every_operator = pytest.mark.parametrize("operator", OPERATORS, ids=str)
every_operand = pytest.mark.parametrize("name", ["input", "weight", "bias"])

BAD_SCALES = {
    "zero": torch.tensor(0.0),
    "negative": torch.tensor(-1.0),
    "nan": torch.tensor(math.nan),
    "infinite": torch.tensor(math.inf),
    "zero in fp32": torch.tensor(1e-60, dtype=torch.float64),
    "infinite in fp32": torch.tensor(1e60, dtype=torch.float64),
    "two elements": torch.ones(2),
    "no element": torch.ones(0),
    "integer": torch.tensor(1),
    "meta": torch.ones((), device="meta"),
    "text": "1.0",
}


def refused(name):
    return pytest.raises((ValueError, TypeError, RuntimeError), match=rf"\b{name}\b")


def operands(**changes):
    return {"input": torch.ones(4, 9), "weight": torch.ones(5, 9), "bias": torch.ones(5)} | changes


@every_operator
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("input", ()),
        ("input", (4, 8)),
        ("input", (0, 8)),
        ("weight", ()),
        ("weight", (9, 5)),
        ("weight", (1, 5, 9)),
        ("bias", (4,)),
        ("bias", (0,)),
        ("bias", (3, 5)),
    ],
    ids=str,
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_wrong_shape(operator, name, shape, device):
    arguments = {k: v.to(device) for k, v in operands(**{name: torch.ones(shape)}).items()}
    with refused(name):
        operator(**arguments)


@every_operator
@every_operand
@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.int32, torch.uint8, torch.bool, torch.complex64, torch.float8_e4m3fnuz],
    ids=str,
)
def test_wrong_dtype(operator, name, dtype):
    with refused(name):
        operator(**operands(**{name: operands()[name].to(dtype)}))


@pytest.mark.parametrize("operator", [BF16, FP16], ids=str)
@every_operand
def test_16_bit_operators_refuse_float8(operator, name):
    with refused(name):
        operator(**operands(**{name: operands()[name].to(E4M3)}))


@every_operator
@every_operand
def test_mixed_devices(operator, name):
    with refused(name):
        operator(**operands(**{name: operands()[name].to("meta")}))


@every_operator
@every_operand
def test_a_sparse_operand(operator, name):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=r"(?i)sparse"):
        operator(**operands(**{name: operands()[name].to_sparse()}))


@every_operator
@every_operand
def test_an_operand_whose_memory_was_freed(operator, name):
    arguments = operands()
    arguments[name].untyped_storage().resize_(0)  # Sharded training does this to its weights.
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)storage|memory|allocated"):
        operator(**arguments)


@pytest.mark.parametrize("name", ["input_scale", "weight_scale"])
@pytest.mark.parametrize("scale", BAD_SCALES)
def test_wrong_scale(name, scale):
    with refused(name):
        HYBRID(**operands(**{name: BAD_SCALES[scale]}))


@pytest.mark.parametrize("fp8_format", ["e3m4", "", 8])
def test_wrong_fp8_format(fp8_format):
    with refused("fp8_format"):
        mp.fp8_linear(**operands(), fp8_format=fp8_format)


@pytest.mark.parametrize("scale", BAD_SCALES)
def test_casts_refuse_a_wrong_scale(scale):
    with refused("scale"):
        mp.encode(torch.ones(3), E4M3, BAD_SCALES[scale])
    with refused("scale"):
        mp.decode(torch.ones(3).to(E4M3), torch.float32, BAD_SCALES[scale])


@pytest.mark.parametrize("dtype", [torch.float64, torch.int8, torch.float8_e5m2fnuz], ids=str)
def test_casts_refuse_a_wrong_dtype(dtype):
    good, bad = torch.ones(3, dtype=torch.bfloat16), torch.ones(3).to(dtype)
    for name, call in [
        ("dtype", lambda: mp.encode(good, dtype)),
        ("dtype", lambda: mp.decode(good, dtype)),
        ("input", lambda: mp.encode(bad, E4M3)),
        ("stored", lambda: mp.decode(bad, torch.float32)),
        ("input", lambda: mp.amax(bad)),
    ]:
        with refused(name):
            call()
