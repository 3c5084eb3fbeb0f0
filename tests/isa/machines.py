"""Runs the test programs: on this machine, under qemu, or on Bochs."""

import os
import re
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

BUILD = Path(os.environ["ISA_BUILD"]).resolve()
X86 = BUILD / "x86_64/tests/isa"
ARM = BUILD / "aarch64/tests/isa"
BOCHS = BUILD / "bochs"
TIMEOUT = 600

# Shared with firmware.s.
IMAGE = 0x3FF000
FIELDS_OFFSET = 0xFE0
TILE_DATA = 1 << 18

CYLINDER_BYTES = 16 * 63 * 512


@dataclass
class Run:
    status: int | str  # An exit code, or the name of a fault on Bochs.
    output: str


def run(*command):
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=TIMEOUT
    )
    return Run(result.returncode, result.stdout)


def on_qemu_x86(cpu, *arguments):
    return run("qemu-x86_64", "-cpu", cpu, X86 / "check_backends", *arguments)


def on_qemu_arm(cpu, *arguments, root="/"):
    """Files under `root` stand in for this machine's."""
    return run("qemu-aarch64", "-cpu", cpu, "-L", root, ARM / "check_backends", *arguments)


def on_bochs(cpu, program, *arguments, amx_errno=0, amx_granted=TILE_DATA):
    """The keywords say how the firmware answers the request for AMX."""
    libraries = BOCHS / "usr/lib/x86_64-linux-gnu"
    with tempfile.TemporaryDirectory() as folder:
        disk = _disk((X86 / program).read_bytes(), [program, *arguments], amx_errno, amx_granted)
        Path(folder, "disk").write_bytes(disk)
        Path(folder, "config").write_text(_config(cpu))
        result = subprocess.run(
            [
                libraries / "ld-linux-x86-64.so.2",
                *("--library-path", f"{libraries}:{libraries}/pulseaudio"),
                *(BOCHS / "usr/bin/bochs-bin", "-q", "-f", "config"),
            ],
            cwd=folder,
            env={"LTDL_LIBRARY_PATH": str(libraries / "bochs/plugins"), "TERM": "dumb"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT,
        )
    # Bochs exits with 1 whatever happened.
    end = re.search(r"^#(exit|trap) (\w\w)$", result.stdout, re.MULTILINE)
    assert end, result.stdout + result.stderr
    code = int(end[2], 16)
    status = code if end[1] == "exit" else {6: "#UD", 13: "#GP"}.get(code, f"trap {code}")
    return Run(status, result.stdout[: end.start()])


def _config(cpu):
    return f"""\
display_library: term
cpu: model={cpu}, reset_on_triple_fault=0
memory: guest=256, host=256
romimage: file="{X86}/firmware.rom"
vgaromimage: file="{BOCHS}/usr/share/vgabios/vgabios.bin"
ata0-master: type=disk, mode=flat, path=disk
pci: enabled=0
sound: driver=dummy
speaker: enabled=0
port_e9_hack: enabled=1
info: action=ignore
panic: action=fatal
"""


def _disk(elf, arguments, amx_errno, amx_granted):
    """Memory as Linux would hand it to the program, from IMAGE on."""
    entry, headers_offset = struct.unpack_from("<2Q", elf, 24)
    header_bytes, headers = struct.unpack_from("<2H", elf, 54)
    memory = bytearray()
    for index in range(headers):
        kind, _, offset, address, _, size, size_in_memory = struct.unpack_from(
            "<2I5Q", elf, headers_offset + index * header_bytes
        )
        if kind == 1:  # PT_LOAD, which come in order of address
            memory = memory.ljust(address - IMAGE, b"\0")
            memory += elf[offset : offset + size].ljust(size_in_memory, b"\0")

    slots = [IMAGE + 0x400 + 64 * index for index in range(len(arguments))]
    for slot, argument in zip(slots, arguments, strict=True):
        struct.pack_into("63s", memory, slot - IMAGE, argument.encode())
    # AT_PHDR, AT_PHNUM, AT_PAGESZ and AT_RANDOM. The file starts one page into the image.
    auxiliary = [3, IMAGE + 0x1000 + headers_offset, 5, headers, 6, 0x1000, 25, slots[0], 0, 0]
    stack = [len(arguments), *slots, 0, 0, *auxiliary]
    struct.pack_into(f"<{len(stack)}Q", memory, 0, *stack)
    sectors = -(-len(memory) // 512)
    struct.pack_into("<4q", memory, FIELDS_OFFSET, sectors, entry, -amx_errno, amx_granted)
    return memory + bytes(-len(memory) % CYLINDER_BYTES)
