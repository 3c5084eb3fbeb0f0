"""The model of the tile unit against Bochs, which was written independently."""

import re
import signal

import pytest

from isa.machines import X86, on_bochs, run


def on_both(trial):
    return run(X86 / "check_tiles_emulated", trial), on_bochs(
        "sapphire_rapids", "check_tiles", trial
    )


def test_sums_agree_bit_for_bit():
    model, bochs = (re.findall(r"hash (\w+)", result.output) for result in on_both("product"))
    assert len(set(model)) == 5
    assert model == bochs


@pytest.mark.parametrize(
    ("trial", "fault"),
    [
        ("unknown_palette", "#GP"),
        ("reserved_byte", "#GP"),
        ("too_many_rows", "#GP"),
        ("no_width", "#GP"),
        ("no_shape", "#UD"),
        ("odd_width", "#UD"),
        ("mismatch", "#UD"),
        ("released", "#UD"),
    ],
)
def test_faults_agree(trial, fault):
    model, bochs = on_both(trial)
    assert model.status == -signal.SIGABRT
    assert f"tile model: {fault}" in model.output
    assert bochs.status == fault


def test_the_kernel_restores_the_tile_state_of_other_libraries():
    assert [result.status for result in on_both("restores")] == [0, 0]
