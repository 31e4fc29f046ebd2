"""Atomic file writes, so that a failure destroys neither an input nor an existing output."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path

from siamfast_core.errors import InvalidInput


@contextmanager
def convert_write_errors(
    name: object, extra_error_type: type[Exception] = OSError
) -> Iterator[None]:
    """Convert a write error, such as a full disk, to an `InvalidInput` that includes `name`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, extra_error_type) as error:
        raise InvalidInput(f"cannot write {name}: {getattr(error, 'strerror', error)}") from None


class AtomicFile:
    """A temporary file that can replace `path`. Closing removes it unless it was committed.

    If `path` is a symbolic link, its target is replaced. An existing file's mode and, where
    permitted, its owner and group are preserved.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._target = path, Path(os.path.realpath(path))
        # The suffix stays last because writers choose their format by it.
        name = f".{path.stem[:32]}.{secrets.token_hex(4)}.tmp{path.suffix}"
        self.temporary_path = self._target.parent / name
        with convert_write_errors(path):
            if path.exists() and not path.is_file():
                raise InvalidInput(f"cannot write {path}: it is not a regular file")
            self._target.parent.mkdir(parents=True, exist_ok=True)
            self.temporary_path.touch(0o600 if path.exists() else 0o666, exist_ok=False)

    def commit(self) -> None:
        self._rename(self._target)

    def commit_partial(self) -> Path:
        """Save incomplete content without replacing any other content. Returns its path."""
        if not self._target.exists() or not self._target.stat().st_size:
            self.commit()
            return self._path
        labels = (f"partial-{index}" if index > 1 else "partial" for index in count(1))
        names = (f"{self._target.stem}.{label}{self._path.suffix}" for label in labels)
        path = next(
            path for path in map(self._target.with_name, names) if not os.path.lexists(path)
        )
        self._rename(path)
        return path

    def close(self) -> None:
        self.temporary_path.unlink(missing_ok=True)

    def _rename(self, path: Path) -> None:
        with convert_write_errors(self._path):
            # The target may not exist, and some file systems have no owners or modes.
            with suppress(OSError):
                status = self._target.stat()
                if hasattr(os, "chown"):
                    os.chown(self.temporary_path, -1, status.st_gid)
                    os.chown(self.temporary_path, status.st_uid, -1)
            with suppress(OSError):
                shutil.copymode(self._target, self.temporary_path)
            self.temporary_path.replace(path)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` only if the block succeeds."""
    with closing(AtomicFile(path)) as file:
        yield file.temporary_path
        file.commit()


def check_output_paths(inputs: Iterable[Path | None], outputs: Iterable[Path | None]) -> None:
    """Reject an output path that equals an input or another output. None entries are ignored."""
    roles_by_path = {path.resolve(): "an input" for path in inputs if path is not None}
    for path in filter(None, outputs):
        if role := roles_by_path.get(path.resolve()):
            raise InvalidInput(f"{path} is already {role}: choose another name for this output")
        roles_by_path[path.resolve()] = "an output"
