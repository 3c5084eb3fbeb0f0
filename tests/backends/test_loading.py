"""MIXPREC_PLUGIN_PATH: what loads, and what is said about the rest."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

import mixprec
from support.plugins import compile_library, evaluate, search_path
from support.process import python_output, run_python

BAD_TABLES = {
    "table.version": "ABI version is 2, not 1",
    "table.declines": "returned NULL",
    "table.no_size": "size is 0",
    "table.no_name": "name must be",
    "table.odd_name": "name must be",
    "table.taken_name": "already named 'portable'",
    "table.no_kernel_name": "gemm_f32: name is missing",
    "table.mr": "gemm_f32: mr must be",
    "table.nr": "gemm_f32: nr must be",
    "table.depth_block": "gemm_f32: depth_block must be",
    "table.pack_a": "gemm_f32: pack_a is missing",
    "table.pack_b": "gemm_f32: pack_b is missing",
    "table.multiply": "gemm_f32: multiply is missing",
    "table.no_int8_name": "gemm_i8: name is missing",
    "table.no_lanes": "gemm_i8: lanes must be",
    "table.odd_lanes": "gemm_i8: lanes must be",
    "table.many_lanes": "gemm_i8: lanes must be",
    "table.negative_notes": "gemm_i8: note_bytes must be",
    "table.odd_notes": "gemm_i8: note_bytes must be",
    "table.long_notes": "gemm_i8: note_bytes must be",
    "table.prepare": "gemm_i8: prepare is missing",
    "table.int8_multiply": "gemm_i8: multiply is missing",
    "table.int8_few_rows": "gemm_i8: few_rows is missing",
    "table.codes_mr": "gemm_codes: mr must be",
    "table.codes_nr": "gemm_codes: nr must be",
    "table.codes_pack_b": "gemm_codes: pack_b is missing",
}
CUTS = [100, 1000, 5000, 20000, -1]
BAD_FILES = {
    "empty": "not a 64-bit ELF",
    "text": "not a 64-bit ELF",
    "zeroed": "truncated or damaged",
    "other_machine": "dlopen says",
    "unresolved": "undefined symbol: elsewhere",
    "no_entry_point": "does not export mp_plugin_backend",
    "pipe": "not a regular file",
    "dangling": "No such file",
} | {f"cut_{length}": "truncated or damaged" for length in CUTS}
GOOD = ["table.newer", "table.none", "table.older", "table.released"]


def write_bad_files(folder):
    whole = (folder / "table.none.so").read_bytes()
    contents = {f"cut_{length}": whole[:length] for length in CUTS} | {
        "empty": b"",
        "text": b"not a library\n" * 10,
        "zeroed": whole[:4096].ljust(len(whole), b"\0"),
        "other_machine": whole[:18] + b"\x15\x00" + whole[20:],
    }
    for name, content in contents.items():
        (folder / f"{name}.so").write_bytes(content)
    (folder / os.fsdecode(b"latin\xe9.so")).write_bytes(contents["other_machine"])
    for name, source in [
        ("no_entry_point", "int unrelated(void) { return 1; }"),
        ("unresolved", "int elsewhere(void); int call(void) { return elsewhere(); }"),
    ]:
        (folder / f"{name}.c").write_text(source)
        compile_library(folder / f"{name}.so", f"{name}.c")
    os.mkfifo(folder / "pipe.so")
    (folder / "dangling.so").symlink_to("nowhere")


@pytest.fixture(scope="module")
def loaded(variants):
    folder, twin, empty = variants(*BAD_TABLES, *GOOD), variants("table.none"), variants()
    write_bad_files(folder)
    program = """
        result = {"heard": heard, "backends": mixprec.backends(), "first": _C.current_backend()}
        result["entries"] = {name: _C.own_entries(name) for name in mixprec.backends()}
        mixprec.set_backend("table.older")
        try:
            mixprec.set_backend("table.version")
        except ValueError as error:
            result["refusal"] = str(error)
        result["last"] = _C.current_backend()
    """
    places = [folder, "", folder / "table.none.so", folder / "missing", twin, empty]
    return SimpleNamespace(folder=folder, twin=twin, empty=empty, **evaluate(program, *places))


def warning_about(loaded, path):
    (warning,) = [warning for warning in loaded.heard if repr(str(path)) in warning]
    return warning


@pytest.mark.parametrize(("name", "cause"), (BAD_TABLES | BAD_FILES).items())
def test_a_warning_names_the_file_and_the_cause(loaded, name, cause):
    assert cause in warning_about(loaded, loaded.folder / f"{name}.so")


def test_other_mistakes_in_the_path_are_named(loaded):
    assert "No such file" in warning_about(loaded, loaded.folder / "missing")
    assert "no .so file" in warning_about(loaded, loaded.empty)
    assert "already named 'table.none'" in warning_about(loaded, loaded.twin / "table.none.so")
    assert "dlopen says" in warning_about(loaded, loaded.folder / os.fsdecode(b"latin\xe9.so"))
    # Nothing else: an empty item and a file that is listed twice are harmless.
    assert len(loaded.heard) == len(BAD_TABLES) + len(BAD_FILES) + 4


def test_plugins_follow_the_built_in_backends_and_are_not_chosen(loaded):
    assert loaded.backends[-len(GOOD) - 1 :] == ["portable", *GOOD]
    assert loaded.first == loaded.backends[0] == mixprec.backends()[0]


def test_only_the_entries_within_a_tables_size_count(loaded):
    whole = loaded.entries["table.none"]
    assert loaded.entries["table.older"] == whole[: whole.index("gemm_i16")]
    assert loaded.entries["table.released"] == whole[: whole.index("sink")]
    assert loaded.entries["table.newer"] == whole


def test_set_backend_repeats_why_a_file_did_not_load(loaded):
    assert "table.version.so' was not loaded: its ABI version" in loaded.refusal
    assert loaded.last == "table.older"


def test_info_lists_plugins_and_repeats_problems(variants):
    folder = variants("table.none", "table.version")
    output = python_output(
        "-m", "mixprec", "info", MIXPREC_PLUGIN_PATH=str(folder), MIXPREC_BACKEND="table.none"
    )
    assert "Backend:  table.none (chosen by MIXPREC_BACKEND)" in output
    assert "table.none passed its self-check" in output
    assert f"table.none from '{folder / 'table.none.so'}'" in output
    assert "table.version.so' was not loaded" in output


def test_a_bad_backend_is_one_line_from_the_command_line_and_an_exception_elsewhere():
    settings = {"MIXPREC_BACKEND": "abacus", "MIXPREC_PLUGIN_PATH": search_path(Path("nowhere"))}
    result = run_python("-m", "mixprec", "selftest", "portable", **settings)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("error: MIXPREC_BACKEND: backend 'abacus' is unknown")
    assert "nowhere" in line
    assert "\nValueError: MIXPREC_BACKEND" in run_python("-c", "import mixprec", **settings).stderr


@pytest.mark.parametrize("name", ["portable\0", "\udcff", "é"])
def test_a_strange_name_is_unknown(name):
    with pytest.raises(ValueError, match="is unknown"):
        mixprec.set_backend(name)
