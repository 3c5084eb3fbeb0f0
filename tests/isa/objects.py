"""Reads the object files of the test builds with binutils."""

import functools
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from isa.machines import ARM, X86


@dataclass(frozen=True)
class Instruction:
    address: int
    code: str  # In hexadecimal.
    text: str


@dataclass(frozen=True)
class Binary:
    path: Path
    is_arm: bool = False

    @property
    def name(self):
        return self.path.name.partition(".")[0]

    def __str__(self):
        return f"{'arm' if self.is_arm else 'x86'}-{self.name}"

    def read(self, tool, *options):
        command = [f"aarch64-linux-gnu-{tool}" if self.is_arm else tool, *options, self.path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def listed(kind):
    """The objects of both architectures, of the kind "kernel" or "core"."""
    return [
        Binary(Path(line), folder == ARM)
        for folder in (X86, ARM)
        for line in (folder / f"{kind}_objects.txt").read_text().splitlines()
    ]


@functools.cache
def functions(binary):
    """The instructions of each function, by its name."""
    found = {}
    for line in binary.read("objdump", "--disassemble", "--demangle", "--wide").splitlines():
        if label := re.fullmatch(r"[0-9a-f]+ <(.*)>:", line):
            body = found.setdefault(label[1], [])
        elif parts := re.fullmatch(r" *([0-9a-f]+):\t(.*?) *\t(.*)", line):
            body.append(Instruction(int(parts[1], 16), parts[2], parts[3]))
    return found


def instructions(binary):
    return [instruction for body in functions(binary).values() for instruction in body]


def innermost_loops(body):
    """From a backward branch's target to that branch, where no other such loop is inside."""
    spans = []
    for instruction in body:
        branch = re.match(r"(?:j|b\.|b\s|cb|tb).*?\b([0-9a-f]+) <", instruction.text)
        if branch and body[0].address <= int(branch[1], 16) <= instruction.address:
            spans.append((int(branch[1], 16), instruction.address))
    loops = [[i for i in body if first <= i.address <= last] for first, last in spans]
    # A branch back across a return only rejoins from a rarely taken path.
    loops = [loop for loop in loops if not any(i.text.startswith("ret") for i in loop)]
    return [loop for loop in loops if not any(set(other) < set(loop) for other in loops)]
