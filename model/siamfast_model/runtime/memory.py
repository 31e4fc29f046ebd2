"""Configuration of the host's memory allocator."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def configure_malloc() -> None:
    """Make glibc retain freed memory, so that frames and features cause no repeated page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
        # Per-thread arenas would each retain their peak, and the sum would exceed the memory limit.
        libc.mallopt(_M_ARENA_MAX, 1)
