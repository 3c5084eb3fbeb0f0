"""Replacing a file so that a kill, a power cut or a full disk leaves the old one or the new one."""

import contextlib
import errno
import fcntl
import os
import shutil
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path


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
        _remove_abandoned(target.parent.glob(f"{prefix}*.tmp"))
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            if target.exists():
                shutil.copymode(target, temporary)
            file.writelines([content.encode()] if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
            os.replace(temporary, target)
        _sync_directory(target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _remove_abandoned(temporaries: Iterable[Path]) -> None:
    """What killed writers left. A live one holds a lock from before its first byte."""
    for temporary in temporaries:
        with contextlib.suppress(OSError), open(temporary, "r+b") as file:
            if os.fstat(file.fileno()).st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                temporary.unlink()


def _sync_directory(directory: Path) -> None:
    """Makes a rename durable, where the directory can be read and its file system can do so."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise
