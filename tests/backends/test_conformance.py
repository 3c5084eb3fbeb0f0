"""Every entry of every table passes the same checks, and wrong entries fail them."""

import pytest
import torch

import mixprec
from mixprec import _C
from support.plugins import evaluate

# The faults in variants*.cpp that even the quick checks must find.
INT4_FAULTS = [
    *("ignores_zero", "drops_the_last_row", "repeats_a_row", "reads_bf16_scales"),
    *("one_group_for_4_rows", "one_panel_for_4_rows"),
]
FAULTS = {
    "convert": [
        "forgets_amax",
        "ignores_multiplier",
        "skips_rounding",
        "overflows_to_nan",
        "writes_between_rows",
    ],
    "transpose": ["drops_odd_row"],
    "epilogue": ["ignores_row_bias", "merges_scales"],
    "few_rows": ["overwrites", "spoils_padding", "confuses_fp8"],
    "few_rows_scaled": ["ignores_first_row", "ignores_first_k", "overwrites"],
    "rescale": ["takes_one_scale", "confuses_int8"],
    "quantize": ["ignores_dither", "ignores_phase", "forgets_residual", "hides_extremes"],
    "measure": ["counts_padding", "overwrites"],
    "gemm_f32": ["never_accumulates", "drops_odd_k", "mirrors_transposed", "keeps_16_bits"],
    "gemm_i16": ["never_accumulates", "drops_odd_k", "sums_in_fp32", "repeats_b_scales"],
    "gemm_bf16": ["drops_odd_k", "mirrors_transposed", "overlooks_subnormals", "hides_nan"],
    "depthwise": ["assumes_stride_1"],
    "depthwise_gradient": ["stops_at_9_taps"],
    "depthwise_bf16": ["takes_even_weights", "ignores_bias", "drops_a_run"],
    "indirect_bf16": [
        *("scans_nothing", "packs_blindly", "overlooks_the_first", "overlooks_the_second"),
        *("assumes_dense_steps", "ignores_targets", "ignores_addend"),
    ],
    "block_cast": ["ignores_power_of_two", "merges_blocks"],
    "update": ["ignores_nesterov", "ignores_peak", "ignores_noise", "drops_low_bits"],
    "round_i8": ["ignores_zero", "clamps_as_signed", "hides_non_finite", "pads_with_0"],
    "sink": ["ignores_addend", "ignores_col_scales", "ignores_row_scales", "ignores_row_bias"],
    "quantize_transposed": [
        "ignores_dither",
        "ignores_phase",
        "forgets_residual",
        "hides_extremes",
    ],
    "direct_bf16": ["scans_nothing", "assumes_dense_rows", "ignores_sink"],
    "direct_f32": ["assumes_dense_rows", "never_accumulates"],
    "round_i16": ["hides_non_finite", "clamps_outliers"],
    "gemm_codes": ["ignores_zero", "keeps_12_bits", "pads_with_0", "ignores_addend"],
    "block_encode": ["ignores_power_of_two", "merges_blocks"],
    "round_image": ["ignores_zero", "overwrites", "hides_non_finite"],
    "pointwise": ["confuses_gelus", "never_steps"],
    "normalize": ["always_centres", "ignores_epsilon"],
    "softmax": ["ignores_cap", "keeps_sums", "ignores_mask", "forgets_total"],
    "correlate": ["assumes_dense_sums", "drops_odd_k"],
    "normalize_gradient": ["always_centres", "skips_a_row"],
    "batch_norm": ["ignores_gate", "ignores_relu", "sums_one_row"],
    "dropout": ["ignores_first", "ignores_gain"],
    "rotate": ["drops_the_last", "hides_non_finite"],
    "moments": ["ignores_noise", "always_signed"],
    "multiply_i4": INT4_FAULTS,
    "few_rows_i4": INT4_FAULTS,
    "widen_i4": ["takes_one_group", "pads_with_0", "reads_bf16_scales"],
    "finish_i8": ["ignores_offset", "ignores_bias", "never_accumulates"],
    "gemm_i8": [
        "saturates_signed",
        "saturates_unsigned",
        "takes_codes_as_signed",
        "ignores_multipliers",
        "never_accumulates",
        "merges_spans",
    ],
}
WRONG = [f"{entry}.{fault}" for entry, faults in FAULTS.items() for fault in faults]
RIGHT = [f"{entry}.none" for entry in FAULTS]
RARE = "epilogue.fails_at_50_columns"
ENTRIES = [(name, entry) for name in mixprec.backends() for entry in _C.own_entries(name)]


@pytest.fixture(scope="module")
def failures(variants):
    """For each plug-in, the failures of the quick checks and of the thorough ones."""
    program = """
        result = {
            name: [_C.verify_entry(name, name.split(".")[0], effort) for effort in (False, True)]
            for name in mixprec.backends() if "." in name
        }
    """
    return evaluate(program, variants(*WRONG, *RIGHT, RARE))


@pytest.mark.parametrize(("name", "entry"), ENTRIES)
def test_every_entry_keeps_the_contract(name, entry):
    assert _C.verify_entry(name, entry, True) == []


def test_every_entry_has_a_wrong_version_here():
    assert {entry for _, entry in ENTRIES} <= set(FAULTS)


@pytest.mark.parametrize("name", RIGHT)
def test_an_entry_without_a_fault_passes(failures, name):
    assert failures[name] == [[], []]


@pytest.mark.parametrize("name", WRONG)
def test_a_fault_is_found_and_its_entry_named(failures, name):
    for found in failures[name]:
        assert found
        assert all(failure.startswith(name.split(".")[0] + ": ") for failure in found)


def test_the_thorough_checks_find_a_fault_at_one_size(failures):
    _, thorough = failures[RARE]
    assert thorough
    assert all(" x 50 " in failure for failure in thorough)


def test_flushing_subnormals_neither_fails_the_checks_nor_is_undone():
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        found = [f for name, entry in ENTRIES for f in _C.verify_entry(name, entry, False)]
        assert (torch.tensor(2.0**-126) / 2).view(torch.int32) == 0
    finally:
        torch.set_flush_denormal(False)
    assert found == []
