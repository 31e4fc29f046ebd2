"""Write one source's results as an annotated video, MOT rows and JSON Lines."""

import json
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from siamfast_cli.annotator import Annotator
from siamfast_core.errors import InvalidInput
from siamfast_core.outputs import AtomicFile, convert_write_errors
from siamfast_core.sequences.mot import format_mot
from siamfast_core.types import NO_CLASS, TargetState, TrackResult
from siamfast_core.video.writer import VideoEncoder, is_playable

STANDARD_OUTPUT = Path("-")
_stdout_lock = threading.Lock()


class OutputPaths(NamedTuple):
    video: Path | None = None
    mot: Path | None = None
    jsonl: Path | None = None

    @property
    def files(self) -> list[Path]:
        return [path for path in self if path and path != STANDARD_OUTPUT]


def format_json_lines(result: TrackResult, source: str, class_names: Mapping[int, str]) -> str:
    columns = result.ids, result.class_ids, result.states, result.scores, result.boxes
    lines = []
    for target_id, class_id, state, score, box in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        row = {
            "source": source,
            "frame": result.frame_id,
            "time": round(result.timestamp_s or 0, 4),
            "id": target_id,
            "class_id": None if class_id == NO_CLASS else class_id,
            "class": class_names.get(class_id),
            "state": TargetState(state).name,
            "score": round(score, 3),
            "box": [round(value, 2) for value in box],
            "corrupt": result.corrupt,
        }
        lines.append(json.dumps(row) + "\n")
    return "".join(lines)


class _TextWriter:
    """Appends one frame's rows at a time. After a failed write the file holds only whole frames."""

    def __init__(self, path: Path, display_path: Path) -> None:
        self._path, self._display_path, self._size = path, display_path, 0
        self._file = path.open("wb")

    def write(self, text: str) -> None:
        with convert_write_errors(self._display_path):
            self._file.write(text.encode())
            self._file.flush()
        self._size = self._file.tell()

    def finish(self) -> None:
        self.close()
        with convert_write_errors(self._display_path):
            os.truncate(self._path, self._size)

    def close(self) -> None:
        # Every successful write has been flushed, and a failed one has been reported.
        with suppress(OSError):
            self._file.close()


def _print_rows(text: str) -> None:
    with _stdout_lock, convert_write_errors("to standard output"):
        sys.stdout.write(text)
        sys.stdout.flush()


class ResultWriter:
    """Writes results to temporary files. Closing discards those that were not committed."""

    def __init__(
        self,
        outputs: OutputPaths,
        source: str,
        fps: float,
        class_names: Mapping[int, str],
        sample_aspect_ratio: Fraction | None = None,
    ) -> None:
        self._source, self._class_names = source, class_names
        self._annotator = Annotator(class_names)
        self._files: list[tuple[AtomicFile, _TextWriter | VideoEncoder]] = []
        self._encoder: VideoEncoder | None = None
        with ExitStack() as stack:
            self._write_mot = outputs.mot and self._open_text(outputs.mot, stack)
            self._write_jsonl = outputs.jsonl and self._open_text(outputs.jsonl, stack)
            if outputs.video:
                file = stack.enter_context(closing(AtomicFile(outputs.video)))
                encoder = VideoEncoder(file.temporary_path, outputs.video, fps, sample_aspect_ratio)
                self._encoder = stack.enter_context(closing(encoder))
                self._files.append((file, encoder))
            self._stack = stack.pop_all()

    def write(self, result: TrackResult) -> None:
        # A skipped frame repeats the boxes of an earlier frame.
        if self._write_mot and not result.skipped:
            self._write_mot(format_mot(result))
        if self._write_jsonl and not result.skipped:
            self._write_jsonl(format_json_lines(result, self._source, self._class_names))
        if self._encoder and isinstance(result.image, np.ndarray):
            self._encoder.write(
                self._annotator.draw_result(result.image, result), result.timestamp_s
            )

    def commit(self) -> None:
        """Replace the outputs. After an error, `commit_partial` saves the remaining ones."""
        while self._files:
            file, writer = self._files[0]
            writer.finish()
            file.commit()
            del self._files[0]

    def commit_partial(self) -> list[Path]:
        """Save a failed run's outputs without replacing existing files. Return their paths."""
        paths = []
        for file, writer in self._files:
            with suppress(InvalidInput):
                writer.finish()
            writer.close()
            path = file.temporary_path
            if is_playable(path) if writer is self._encoder else path.stat().st_size:
                with suppress(InvalidInput):
                    paths.append(file.commit_partial())
        return paths

    def close(self) -> None:
        self._stack.close()

    def _open_text(self, path: Path, stack: ExitStack) -> Callable[[str], None]:
        if path == STANDARD_OUTPUT:
            return _print_rows
        file = stack.enter_context(closing(AtomicFile(path)))
        writer = stack.enter_context(closing(_TextWriter(file.temporary_path, path)))
        self._files.append((file, writer))
        return writer.write
