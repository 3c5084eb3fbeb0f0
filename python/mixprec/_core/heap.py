"""Memory that the C library holds for no one."""

import ctypes

_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: 0)


def release_freed_memory() -> None:
    """glibc keeps freed tensors that lie between others, or that another thread allocated."""
    _trim(ctypes.c_size_t(0))
