"""Anonymous memory files that child processes inherit."""

import ctypes
import os

_MFD_CLOEXEC = 1


def create_memory_file(name: str, size_bytes: int = 0) -> int:
    """Return the descriptor of a new zero-filled file in memory. Linux only.

    The file does not count against /dev/shm, which is small in containers, and has no path to
    clean up. libc is called directly because Python builds that target an old glibc, such as
    conda's, omit `os.memfd_create`.
    """
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"memfd_create({name!r}) failed: {os.strerror(code)}")
    os.ftruncate(descriptor, size_bytes)
    return descriptor
