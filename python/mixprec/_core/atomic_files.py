"""Replacing a file so that a kill, a power cut or a full disk leaves the old one or the new one."""

import contextlib
import errno
import os
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path

from mixprec._core import system


def write_atomically(
    path: str | os.PathLike[str], content: str | Iterable[bytes | bytearray]
) -> None:
    """`content` is text, or the chunks of a binary file."""
    target = Path(path).resolve()
    # The name itself might make the temporary's too long.
    prefix = f".mixprec-{zlib.crc32(os.fsencode(target.name)):08x}-"
    temporary = target.with_name(f"{prefix}{uuid.uuid4().hex}.tmp")
    try:
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise OSError(errno.EINVAL, "Not a regular file")
        for abandoned in target.parent.glob(f"{prefix}*.tmp"):  # by writers that were killed
            with contextlib.suppress(OSError):
                system.remove_unless_held(abandoned)
        with open(temporary, "xb") as file:
            system.hold_temporary(file, target)
            file.writelines([content.encode()] if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
            system.put_in_place(file, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
