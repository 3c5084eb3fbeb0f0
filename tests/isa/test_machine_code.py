"""What the compiler made of the kernels."""

import re
from collections import Counter
from pathlib import Path

import pytest

from isa.objects import Binary, functions, innermost_loops, instructions, listed
from mixprec import _C

KERNELS = listed("kernel")
EXTENSION = Binary(Path(_C.__file__))

# Matched against "code<tab>text". On x86, the first byte tells VEX and EVEX encodings.
X86_SETS = {
    "avx": r"c[45] .*\t(\{vex\} )?v",
    "avx512": r"62 |.*%k[0-7]",
    "vnni": r".*\bvpdp",
    "bf16": r".*\b(vdpbf16ps|vcvtne)",
    "amx": r".*(%tmm|tilecfg|tilerelease)",
}
ARM_SETS = {
    "bf16": r".*\tbf(mmla|dot|cvt|mlal)",
    "dotprod": r".*\t[su]dot",
    "i8mm": r".*\t((s|u|us)mmla|(us|su)dot)",
    "sve": r".*\t.*\bz\d+\.",
}
ALLOWED = {
    "portable": set(),
    "avx2": {"avx"},
    "avx_vnni": {"avx", "vnni"},
    "avx512": {"avx", "avx512"},
    "avx512_vnni": {"avx", "avx512", "vnni"},
    "avx512_bf16": {"avx", "avx512", "vnni", "bf16"},
    "amx": {"avx", "avx512", "vnni", "bf16", "amx"},
    "neon": set(),
    "neon_dotprod": {"dotprod"},
    "neon_i8mm": {"i8mm"},
    "neon_bf16": {"bf16"},
}
# GCC 12 moves one vector of the portable tile to the stack and back.
KNOWN_SPILLS = {"x86-portable": 2}
# It may also reload the prefetcher's two strides, which takes no vector unit. AMX's loops hold a
# whole output stage, whose scalars do not all fit in registers.
MOST_SCALARS = {"x86-amx": 32}
VECTOR = re.compile(r"%[xyzt]mm|\b[qv]\d")
MULTIPLY = re.compile(
    r"\b(v?mulps|vfmadd|vpmadd|vpdp|vdpbf16ps|tdp|fmul|fmla|bfmmla|smull2|smlal|sdot|smmla)"
)


def wide_instructions(binary):
    """How many instructions it has of each extension to the baseline."""
    lines = [f"{i.code}\t{i.text}" for i in instructions(binary)]
    sets = ARM_SETS if binary.is_arm else X86_SETS
    return +Counter(
        {name: sum(map(bool, map(re.compile(sets[name]).match, lines))) for name in sets}
    )


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_a_kernel_object_exports_only_its_table(kernel):
    symbols = kernel.read("nm", "--extern-only", "--defined-only").splitlines()
    assert [line.split()[1:] for line in symbols] == [["D", f"mp_backend_{kernel.name}"]]


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_a_kernel_object_runs_nothing_at_load_and_calls_no_library(kernel):
    assert not re.search(r"\.(init_array|ctors)", kernel.read("objdump", "--section-headers"))
    imported = set(kernel.read("nm", "--undefined-only", "--just-symbols").split())
    assert imported <= {
        "memcpy",
        "memset",
        "__stack_chk_fail",
        "__stack_chk_guard",
        "_GLOBAL_OFFSET_TABLE_",
    }


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_a_backend_uses_exactly_its_instruction_sets(kernel):
    assert set(wide_instructions(kernel)) == ALLOWED[kernel.name]


def test_no_wide_instruction_is_outside_the_kernels():
    assert [str(binary) for binary in listed("core") if wide_instructions(binary)] == []
    in_kernels = sum((wide_instructions(k) for k in KERNELS if not k.is_arm), Counter())
    assert wide_instructions(EXTENSION) == in_kernels


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_the_multiply_loops_leave_the_stack_alone(kernel):
    loops = 0
    for name, body in functions(kernel).items():
        if "::multiply" not in name:
            continue
        has_frame = any(re.match(r"mov\s+%rsp,%rbp", i.text) for i in body)
        stack = re.compile(r"\[sp|\(%rsp" + (r"|\(%rbp" if has_frame else ""))
        for loop in innermost_loops(body):
            if any(MULTIPLY.search(i.text) for i in loop):
                loops += 1
                uses = [i.text for i in loop if stack.search(i.text)]
                spills = sum(bool(VECTOR.search(text)) for text in uses)
                assert spills <= KNOWN_SPILLS.get(str(kernel), 0), name
                assert len(uses) - spills <= MOST_SCALARS.get(str(kernel), 2), name
    assert loops > 0


@pytest.mark.parametrize("kernel", [k for k in KERNELS if not k.is_arm], ids=str)
def test_the_tested_code_is_the_installed_code(kernel, tmp_path):
    Binary(tmp_path / "text").read("objcopy", "-O", "binary", "-j", ".text", kernel.path)
    code = (tmp_path / "text").read_bytes()
    # The linker fills in four bytes at each relocation.
    relocations = kernel.read("objdump", "--reloc", "--section=.text")
    holes = sorted(int(at, 16) for at in re.findall(r"^([0-9a-f]{16}) ", relocations, re.MULTILINE))
    starts = [0, *(hole + 4 for hole in holes)]
    pieces = [(start, code[start:end]) for start, end in zip(starts, [*holes, None], strict=True)]
    installed = EXTENSION.path.read_bytes()
    offset, longest = max(pieces, key=lambda piece: len(piece[1]))
    assert any(
        all(installed.startswith(piece, found.start() - offset + at) for at, piece in pieces)
        for found in re.finditer(re.escape(longest), installed)
    )
