"""Hands freed memory back to the system."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def release_freed_memory() -> None:
    """glibc keeps the weights of a closed session, in pieces that the next one cannot all use."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
