"""The file: a fixed preamble, a JSON index, and blobs of bytes that are named by their SHA-256.

Equal bytes are stored once, so what all ranks share costs no more than one rank's copy.
"""

import hashlib
import json
import os
import stat
import struct
from typing import Any, BinaryIO

MAGIC = b"mixprec checkpoint\n\0"
VERSION = 1
MAX_INDEX_BYTES = 256 << 20
# Magic, version, the index's length and its SHA-256.
PREAMBLE = struct.Struct("<20sIQ32s")


def digest_of(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def head_of(index: dict[str, Any]) -> bytes:
    """All that comes before the blobs, which follow in the order of ``index["blobs"]``."""
    text = json.dumps(index, separators=(",", ":")).encode()
    _check_index_size(len(text))
    return PREAMBLE.pack(MAGIC, VERSION, len(text), hashlib.sha256(text).digest()) + text


def open_regular(path: str) -> BinaryIO:
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for ever.
        raise ValueError("it is not a regular file")
    return open(path, "rb")


def read_index(file: BinaryIO) -> dict[str, Any]:
    """Leaves the file at its first blob."""
    size = os.fstat(file.fileno()).st_size
    preamble = file.read(PREAMBLE.size)
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        raise ValueError("it was not written by mixprec.save_checkpoint")
    _check_not_truncated(size, PREAMBLE.size)
    _, version, length, checksum = PREAMBLE.unpack(preamble)
    if version != VERSION:
        advice = ": upgrade mixprec" if version > VERSION else ""
        raise ValueError(f"it has format version {version}, and we read only {VERSION}{advice}")
    _check_index_size(length)
    _check_not_truncated(size, PREAMBLE.size + length)
    text = file.read(length)
    if hashlib.sha256(text).digest() != checksum:
        raise ValueError("it is corrupt: the index does not match its checksum")
    index = json.loads(text)
    lengths = index["blobs"].values()
    if not all(map(is_count, lengths)):
        raise ValueError("it is corrupt: a blob's length is not a count")
    expected = PREAMBLE.size + length + sum(lengths)
    _check_not_truncated(size, expected)
    if size > expected:
        raise ValueError(f"it is corrupt: {size - expected} bytes follow its end")
    return index


def read_blob(file: BinaryIO, digest: str, blob: bytearray) -> None:
    start = file.tell()
    file.readinto(blob)  # type: ignore[attr-defined]
    if digest_of(blob) != digest:
        end = start + len(blob)
        raise ValueError(f"it is corrupt: bytes {start} to {end} do not match their checksum")


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _check_index_size(length: int) -> None:
    if length > MAX_INDEX_BYTES:
        raise ValueError(f"its index has {length} bytes, over the limit of {MAX_INDEX_BYTES}")


def _check_not_truncated(size: int, needed: int) -> None:
    if size < needed:
        raise ValueError(f"it is truncated: it has {size} bytes, and needs at least {needed}")
