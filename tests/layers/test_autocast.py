import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mixprec
from layers.common import PRECISIONS, batch, dense, precision_used
from support.same import assert_same

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float32}


def observed(layer):
    output = layer(batch())
    return precision_used(layer, batch(), output), output.dtype


@pytest.mark.parametrize("own", PRECISIONS)
@pytest.mark.parametrize("region", PRECISIONS)
def test_region_overrides_convert(own, region):
    layer = mixprec.convert(dense(), own)
    with mixprec.autocast(region):
        assert observed(layer) == (region, DTYPES[region])
    assert observed(layer) == (own, torch.float32)


def test_convert_overrides_torch_autocast_but_keeps_its_dtype():
    layer = mixprec.convert(dense(), "fp8")
    with torch.autocast("cpu", dtype=torch.float16):
        assert observed(layer) == ("fp8", torch.float16)


def test_innermost_region_wins():
    layer = mixprec.convert(dense(), "fp16")
    with mixprec.autocast("bf16"):
        with mixprec.autocast("fp8"):
            assert observed(layer) == ("fp8", torch.bfloat16)
        with mixprec.autocast(enabled=False):
            assert observed(layer) == ("stock", torch.float32)
            with mixprec.autocast("fp8"):
                assert observed(layer) == ("fp8", torch.float32)
        assert observed(layer) == ("bf16", torch.bfloat16)


def test_torch_autocast_off_suspends_only_16_bit_regions():
    layer = mixprec.convert(dense(), "fp16")
    with mixprec.autocast("bf16"), torch.autocast("cpu", enabled=False):
        assert observed(layer) == ("fp16", torch.float32)
    with mixprec.autocast("fp8"), mixprec.autocast("bf16"), torch.autocast("cpu", enabled=False):
        assert observed(layer) == ("fp8", torch.float32)
    with mixprec.autocast("bf16"), torch.autocast("cuda", enabled=False):
        assert observed(layer) == ("bf16", torch.bfloat16)


def test_one_object_is_reentrant_and_survives_an_exception():
    layer, region = mixprec.convert(dense(), "fp8"), mixprec.autocast("bf16")
    with pytest.raises(KeyError), region:
        with region:
            pass
        assert observed(layer) == ("bf16", torch.bfloat16)
        raise KeyError
    assert observed(layer) == ("fp8", torch.float32)


def test_decorated_generator_is_in_the_region_only_while_it_runs():
    layer = mixprec.convert(dense(), "bf16")

    @mixprec.autocast("fp8")
    def outputs():
        while True:
            yield layer(batch())

    for _, output in zip(range(2), outputs(), strict=False):
        assert precision_used(layer, batch(), output) == "fp8"
        assert precision_used(layer, batch()) == "bf16"


def test_async_function_is_refused():
    async def function():
        pass

    with pytest.raises(TypeError, match="async"):
        mixprec.autocast()(function)


def test_threads_share_a_cold_model_and_decorators_but_no_state():
    layer = mixprec.convert(dense(), "fp16")
    barrier = threading.Barrier(8, timeout=60)

    def run(rows, wait):
        wait()
        outputs = [layer(batch(rows, rows)) for _ in range(10)]
        wait()
        return outputs

    runs = [run, *(mixprec.autocast(precision)(run) for precision in PRECISIONS)]
    with ThreadPoolExecutor(8) as pool, mixprec.autocast(enabled=False):
        results = list(pool.map(lambda i: runs[i % 4](1 + 9 * i, barrier.wait), range(8)))
    assert_same(results, [runs[i % 4](1 + 9 * i, lambda: None) for i in range(8)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "int8"}, "int8"),
        ({"level": "O3"}, "level"),
        ({"allow": ["sofmax"]}, "allow"),
        ({"deny": [3]}, "deny"),
        ({"enabled": "no"}, "enabled"),
        ({"recipe": mixprec.DelayedScaling()}, "recipe"),
        ({"precision": "fp8", "calibrating": True}, "DelayedScaling"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mixprec.autocast(**arguments)
