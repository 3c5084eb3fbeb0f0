"""What `make test-windows` adds to the tests that all systems share."""

import pytest
import torch

import mixprec
from mixprec import _C
from support.process import ROOT, python_output
from systems import int8_bits

BUILT = ROOT / "build/windows"


def test_threads_are_reached_through_torchs_c_interface():
    assert _C.POOL_ENTRY == "torch_parallel_for"


def test_no_backend_was_left_out():
    listed = (BUILT / "cmake/generated/backend_list.inc").read_text()
    assert "MP_BUILT(amx)" in listed and "MP_LEFT_OUT" not in listed


@pytest.fixture(scope="module")
def linux():
    return torch.load(BUILT / "linux_bits.pt")


def test_the_backends_are_those_of_linux(linux):
    assert mixprec.backends() == list(linux["results"])


@pytest.mark.parametrize("work", int8_bits.WORKS)
def test_int8_has_the_bits_that_it_has_on_linux(linux, work):
    try:
        for backend, expected in linux["results"].items():
            mixprec.set_backend(backend)
            actual = int8_bits.results(work, *linux["given"][work])
            torch.testing.assert_close(actual, expected[work], rtol=0, atol=0)
    finally:
        mixprec.set_backend(None)


def test_a_plug_in_loads_and_a_damaged_one_is_named(tmp_path):
    folder = tmp_path / "plug-ins \N{SNOWMAN}"
    folder.mkdir()
    whole = (BUILT / "plain_c.dll").read_bytes()
    (folder / "whole.dll").write_bytes(whole)
    (folder / "cut.dll").write_bytes(whole[:2000])
    output = python_output(
        "-m", "mixprec", "info", MIXPREC_PLUGIN_PATH=str(folder), MIXPREC_BACKEND="plain_c"
    )
    assert "plain_c passed its self-check" in output
    assert "cut.dll' was not loaded: it is not a whole 64-bit DLL" in output
