"""The documented precedence among regions, convert, torch.autocast and process-wide switches.

A precision is told by how it rounds: each of them turns the weight into another number.
"""

import concurrent.futures
import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mixprec
from mixprec._core.state import ThreadState, process, thread
from mixprec._ops import recording
from mixprec.compat import ipex

BLOCKS = {
    "bf16": lambda: mixprec.autocast("bf16"),
    "fp16": lambda: mixprec.autocast("fp16"),
    "fp8": lambda: mixprec.autocast("fp8"),
    "off": lambda: mixprec.autocast(enabled=False),
    "fp8-off": lambda: mixprec.autocast("fp8", enabled=False),
    "O0": lambda: mixprec.autocast(level="O0"),
    "bf16-deny": lambda: mixprec.autocast("bf16", deny=["linear"]),
    "bf16-deny-other": lambda: mixprec.autocast("bf16", deny=["matmul"]),
    "fp8-deny": lambda: mixprec.autocast("fp8", deny=["linear"]),
    "calibrating": lambda: mixprec.autocast(
        "fp8", recipe=mixprec.DelayedScaling(), calibrating=True
    ),
    "torch": lambda: torch.autocast("cpu", torch.bfloat16),
    "torch-off": lambda: torch.autocast("cpu", enabled=False),
    "cuda-off": lambda: torch.autocast("cuda", enabled=False),
    "accelerate": lambda: mixprec.accelerate(force=True),
    "toggle": lambda: ipex.AutoMixPrecision(torch.bfloat16),
}

# Blocks from the outside in -> for a stock layer and for one converted to fp16, who multiplies
# and in what, and then the dtype that both return.
TABLE = [
    ("", "stock fp32", "ours fp16", "fp32"),
    # The innermost region comes first.
    ("bf16", "ours bf16", "ours bf16", "bf16"),
    ("fp8", "ours fp8", "ours fp8", "fp32"),
    ("fp8 bf16", "ours bf16", "ours bf16", "bf16"),
    ("bf16 fp16", "ours fp16", "ours fp16", "fp16"),
    ("fp16 fp8", "ours fp8", "ours fp8", "fp16"),
    ("off bf16", "ours bf16", "ours bf16", "bf16"),
    # A region that is off means stock maths. Only a 16-bit one turns torch.autocast off.
    ("off", "stock fp32", "stock fp32", "fp32"),
    ("fp8 O0", "stock fp32", "stock fp32", "fp32"),
    ("torch off", "stock fp32", "stock fp32", "fp32"),
    ("torch fp8-off", "stock bf16", "stock bf16", "bf16"),
    ("calibrating", "stock fp32", "stock fp32", "fp32"),
    # Lists apply to converted layers too, and an inner region replaces them.
    ("bf16-deny", "stock fp32", "stock fp32", "fp32"),
    ("fp8-deny", "stock fp32", "stock fp32", "fp32"),
    ("bf16-deny-other", "ours bf16", "ours bf16", "bf16"),
    ("bf16-deny fp8", "ours fp8", "ours fp8", "bf16"),
    # Then comes convert, and then torch.autocast.
    ("torch", "stock bf16", "ours fp16", "bf16"),
    ("torch-off", "stock fp32", "ours fp16", "fp32"),
    ("fp8 torch", "ours fp8", "ours fp8", "bf16"),
    # Turning torch.autocast off suspends the 16-bit regions, and only those.
    ("bf16 torch-off", "stock fp32", "ours fp16", "fp32"),
    ("fp8 torch-off", "ours fp8", "ours fp8", "fp32"),
    ("fp8 bf16 torch-off", "ours fp8", "ours fp8", "fp32"),
    ("bf16 cuda-off", "ours bf16", "ours bf16", "bf16"),
    # accelerate takes the 16-bit products that are left to stock.
    ("accelerate", "stock fp32", "ours fp16", "fp32"),
    ("accelerate torch", "ours bf16", "ours fp16", "bf16"),
    ("accelerate fp8", "ours fp8", "ours fp8", "fp32"),
    ("accelerate torch fp8-off", "ours bf16", "ours bf16", "bf16"),
    # A toggle takes float32 products, but yields to any autocast block, on or off.
    ("toggle", "ours bf16", "ours fp16", "fp32"),
    ("toggle fp8", "ours fp8", "ours fp8", "fp32"),
    ("toggle off", "stock fp32", "stock fp32", "fp32"),
    ("toggle torch-off", "stock fp32", "ours fp16", "fp32"),
    ("toggle torch", "stock bf16", "ours fp16", "bf16"),
]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
WEIGHT = 4 / 3


def layer():
    """For inputs of 1, its first output is the rounded WEIGHT less 1.25."""
    result = torch.nn.Linear(2, 2, bias=False)
    with torch.no_grad():  # 448, the largest E4M3 value, makes the scale 1.
        result.weight.copy_(torch.tensor([[WEIGHT, -1.25], [448.0, 0.0]]))
    return result


def observe(function):
    with recording() as products:
        output = function(torch.ones(2, 2))
    formats = DTYPES | {"fp8": torch.float8_e4m3fn}
    rounded = {name: torch.tensor(WEIGHT).to(dtype).float() for name, dtype in formats.items()}
    expected = {name: (x - 1.25).to(output.dtype).item() for name, x in rounded.items()}
    who = "ours" if products else "stock"
    return [f"{who} {name}" for name, x in expected.items() if x == output[0, 0].item()], output


@contextlib.contextmanager
def inside(blocks):
    with contextlib.ExitStack() as stack:
        for name in blocks.split():
            stack.enter_context(BLOCKS[name]())
        yield


@pytest.mark.parametrize("blocks, for_stock, for_converted, dtype", TABLE)
def test_who_multiplies(blocks, for_stock, for_converted, dtype):
    for model, expected in (layer(), for_stock), (mixprec.convert(layer(), "fp16"), for_converted):
        with inside(blocks):
            candidates, output = observe(model)
        assert expected in candidates
        assert output.dtype == DTYPES[dtype]
        # Only fp16 and fp32 can look alike, once a 16-bit output has rounded them.
        assert len(candidates) == 1 or (dtype != "fp32" and expected.endswith("fp16"))


@pytest.mark.parametrize("blocks", [row[0] for row in TABLE])
def test_nothing_changes_how_a_quantized_layer_multiplies(blocks):
    model, x = mixprec.quantize(layer()), torch.randn(2, 2)
    with inside(blocks):
        output = model(x)
    assert torch.equal(output, model(x).to(output.dtype))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("blocks", [row[0] for row in TABLE if "toggle" not in row[0]])
def test_a_recomputation_resolves_as_its_forward_pass(blocks, reentrant):
    models, seen = (layer(), mixprec.convert(layer(), "fp16")), []

    def block(x):
        seen.append([observe(model)[0] for model in models])
        return x.sin()

    with inside("accelerate" if "accelerate" in blocks else ""):
        with inside(blocks):
            y = checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
        y.backward()
    assert seen[1] == seen[0]


@pytest.mark.parametrize(
    "blocks, expected",
    [("fp8", "stock fp32"), ("toggle", "ours bf16"), ("toggle off", "ours bf16")],
)
def test_another_thread_has_the_switches_but_not_the_regions(blocks, expected):
    with inside(blocks), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(observe, layer()).result()[0] == [expected]


def test_blocks_of_different_kinds_may_end_in_any_order():
    with contextlib.ExitStack() as region:
        with mixprec.exact():
            region.enter_context(mixprec.autocast("fp8"))
        assert observe(layer())[0] == ["ours fp8"]
        assert not thread.state.exact
    assert thread.state == ThreadState()


def test_mixprec_exact_holds_in_every_thread_and_after_a_block(monkeypatch):
    monkeypatch.setattr(process, "state", process.state._replace(exact=True))

    def exact_after_a_block():
        with mixprec.exact():
            before = thread.state.exact_outside[-1]
        return before, thread.state.exact

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(exact_after_a_block).result() == (True, True)
