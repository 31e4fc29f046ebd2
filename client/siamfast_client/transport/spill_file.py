"""Disk storage for the packets that exceed the packet log's memory limit."""

import os
import tempfile
import weakref


class SpillFile:
    """A `SpillStorage` in a temporary file, which is deleted with its last reference."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> int:
        offset = self._file.seek(0, os.SEEK_END)
        if (written_bytes := self._file.write(data)) != len(data):
            raise OSError(f"wrote only {written_bytes} of {len(data)} bytes")
        return offset

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)
