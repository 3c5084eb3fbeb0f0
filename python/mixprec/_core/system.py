"""All that depends on the operating system."""

import contextlib
import ctypes
import errno
import os
import platform
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    LIBRARY_SUFFIXES = (".dll",)

    # No one can remove or rename an open file here, and a new one takes its folder's permissions.
    def hold_temporary(file: BinaryIO, target: Path) -> None:
        pass

    def remove_unless_held(path: Path) -> None:
        if time.time() - path.stat().st_mtime > 60:  # Its writer closes it just before the end.
            path.unlink()

    def put_in_place(file: BinaryIO, target: Path) -> None:
        file.close()
        for _ in range(20):  # A virus scanner may have either file open for a moment.
            with contextlib.suppress(PermissionError):
                return os.replace(file.name, target)
            time.sleep(0.1)
        os.replace(file.name, target)

    def physical_bytes() -> int:
        import psutil

        return int(psutil.virtual_memory().total)

    def release_freed_memory() -> None:
        pass

    def crash_of(status: int) -> str | None:
        return f"exception 0x{status:X}" if status >= 0xC000_0000 else None

else:
    import fcntl

    LIBRARY_SUFFIXES = (".so", ".dylib") if sys.platform == "darwin" else (".so",)
    _CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
    _trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: 0)

    def hold_temporary(file: BinaryIO, target: Path) -> None:
        """Marks an empty file as in use until it is closed, and readies it to replace `target`."""
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        if target.exists():
            shutil.copymode(target, file.name)

    def remove_unless_held(path: Path) -> None:
        """It may raise OSError for one that is."""
        with open(path, "r+b") as file:
            if os.fstat(file.fileno()).st_size:  # A writer holds it from before its first byte.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()

    def put_in_place(file: BinaryIO, target: Path) -> None:
        """Renames it, durably where the directory can be read and its file system can do so."""
        if sys.platform == "darwin":  # Its fsync stops at the drive's cache.
            with contextlib.suppress(OSError):
                fcntl.fcntl(file, fcntl.F_FULLFSYNC)
        os.replace(file.name, target)
        try:
            descriptor = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
                raise

    def physical_bytes() -> int:
        """The machine's memory, or the container's share of it."""
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limit = _CGROUP_LIMIT.read_text().strip() if os.access(_CGROUP_LIMIT, os.R_OK) else "max"
        return total if limit == "max" else min(total, int(limit))

    def release_freed_memory() -> None:
        """glibc keeps freed tensors that lie between others, or that another thread allocated."""
        _trim(ctypes.c_size_t(0))

    def crash_of(status: int) -> str | None:
        """What ended a process with this status, unless it exited by itself."""
        return signal.strsignal(-status) if status < 0 else None


def cpu_name() -> str:
    lines = []
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields:  # virtual machines often hide the rest of the name
        name += f" (family {fields['cpu family']}, model {fields.get('model')})"
    return name


def resident_bytes() -> int:
    import psutil  # Few programs need it.

    return int(psutil.Process().memory_info().rss)
