"""Which kernels run under a plug-in, and what `report` says that it borrowed."""

import re

import pytest

import mixprec
from support.plugins import evaluate

PROGRAM = """
    import contextlib, itertools
    result = {}
    for name in filter(lambda name: "." in name, mixprec.backends()):
        mixprec.set_backend(name)
        for mode, rows in itertools.product(["bf16", "fp16", "exact"], [1, 100]):
            layer = mixprec.convert(torch.nn.Linear(200, 60), mode.replace("exact", "bf16"))
            with mixprec.exact() if mode == "exact" else contextlib.nullcontext():
                (row,) = mixprec.report(layer, torch.randn(rows, 200))
            result[f"{name} {mode} {rows}"] = [row.kernel, row.backend, row.reason, row.error]
"""
BEST = mixprec.backends()[0]


@pytest.fixture(scope="module")
def routes(variants):
    entries = ["gemm_f32", "gemm_i16", "gemm_bf16", "few_rows", "table"]
    # These lack the entry that they go with, so they must not be used.
    alone = "quantize_transposed.alone", "direct_bf16.alone", "direct_f32.alone"
    return evaluate(PROGRAM, variants(*(f"{entry}.none" for entry in entries), *alone))


def borrowed(reason):
    match = re.search(rf"borrows (.*) from {BEST}\)", reason)
    return set(match[1].split(", ")) if match else set()


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize(
    ("entry", "mode"),
    [
        ("gemm_f32", "bf16"),
        ("gemm_f32", "fp16"),
        ("gemm_i16", "bf16"),
        ("gemm_bf16", "bf16"),
        ("gemm_bf16", "exact"),
    ],
)
def test_a_plugins_own_kernel_does_the_work(routes, entry, mode, rows):
    kernel, backend, reason, _ = routes[f"{entry}.none {mode} {rows}"]
    assert (kernel, backend) == (f"{entry}_scalar", f"{entry}.none")
    assert {"convert", "sink"} <= borrowed(reason)
    assert ({"quantize", "measure"} <= borrowed(reason)) == (entry == "gemm_i16")
    assert not {entry, "few_rows"} & borrowed(reason)


@pytest.mark.parametrize(
    "case", ["gemm_i16.none exact", "gemm_i16.none fp16", "gemm_bf16.none fp16"]
)
def test_an_own_kernel_that_would_break_the_contract_is_passed_over(routes, case):
    kernel, _, reason, _ = routes[f"{case} 100"]
    assert not kernel.endswith("_scalar")
    assert "_".join(kernel.split("_")[:2]) in borrowed(reason)
    assert routes[f"{case} 1"][0] == f"few_rows_{BEST}"


def test_a_plugins_own_few_row_path_is_kept(routes):
    assert routes["few_rows.none bf16 1"][0] == "few_rows_few_rows.none"
    assert routes["table.none bf16 1"][0] == "few_rows_table.none"


def test_attention_names_the_lender_of_its_few_row_kernel(variants):
    program = """
        from mixprec._core.recording import recording
        mixprec.set_backend("gemm_f32.none")
        with mixprec.autocast("bf16"), recording() as products:
            torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 4, 16))
        result = [product.kernel for product in products]
    """
    assert evaluate(program, variants("gemm_f32.none")) == [f"few_rows_{BEST}"]


def test_a_full_table_borrows_nothing(routes):
    reasons = [route[2] for case, route in routes.items() if case.startswith("table.none")]
    assert len(reasons) == 6
    assert not any("borrows" in reason for reason in reasons)


def test_every_mixture_of_own_and_borrowed_entries_is_accurate(routes):
    assert max(error for *_, error in routes.values()) < 5e-3


def test_shared_operands_are_packed_inside_the_units_state(variants):
    program = """
        torch.set_num_threads(8)
        mixprec.set_backend("gemm_f32.none")
        a, b = torch.randn(2, 256, 256).half().float()
        result = (torch.ops.mp.fp16_linear(a, b) - a @ b.T).abs().max().item()
    """
    assert evaluate(program, variants("gemm_f32.none")) < 1e-3


def test_a_table_without_the_later_entries_runs_frozen_layers_itself(variants):
    program = """
        result = []
        for activations in "dynamic", "per_row", "static":
            layers = torch.nn.Conv2d(16, 32, 2), torch.nn.Flatten(), torch.nn.Linear(128, 70)
            images = torch.randn(37, 16, 3, 3)
            images[:, 3] *= 20
            model = torch.nn.Sequential(*layers)
            with mixprec.calibrate(model) as seen:
                model(images)
            mixprec.quantize(model, "int8", activations, seen if activations == "static" else None)
            for batch in images, images[:1]:
                mixprec.set_backend(None)
                expected = model(batch)
                mixprec.set_backend("table.released")
                kernels = [row.kernel for row in mixprec.report(model, batch)]
                result.append([torch.equal(model(batch), expected), kernels])
    """
    assert evaluate(program, variants("table.released")) == [[True, ["gemm_i8_scalar"] * 2]] * 6
