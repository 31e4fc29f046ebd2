"""Track several sources concurrently, one thread each, until they end or a signal arrives."""

import signal
import sys
import threading
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice

from numpy.typing import ArrayLike
from tqdm import tqdm

from siamfast_cli.backend import SessionFactory
from siamfast_cli.main import USAGE_ERROR_EXIT_CODE
from siamfast_cli.result_writer import OutputPaths, ResultWriter
from siamfast_core.errors import InvalidInput, SiamFastError
from siamfast_core.types import TrackResult
from siamfast_core.video import Video
from siamfast_core.video.detector_runner import DetectionIterator, DetectorFunction
from siamfast_core.video.source import DEFAULT_RECONNECT_S

SIGNAL_EXIT_CODE_BASE = 128
FIRST_FRAME_TIMEOUT_S = 10
"""In video time. A source with no decodable frame in this interval fails."""


class _Interrupted(Exception):
    """A run was stopped before its outputs were complete."""


@dataclass(eq=False)
class TrackingSource:
    location: str
    outputs: OutputPaths
    boxes: ArrayLike | None = None
    detector: DetectorFunction | DetectionIterator | None = None
    file_detect_every: int | None = None
    camera_detect_every: int | None = None
    """The detection interval in frames. With None, the detector runs asynchronously."""
    class_names: Mapping[int, str] = field(default_factory=dict)
    start: int = 0
    max_frames: int | None = None
    reconnect_s: float = DEFAULT_RECONNECT_S
    ca_file: str | None = None
    video: Video | None = None


@dataclass
class _FrameCounts:
    tracked: int = 0
    skipped: int = 0
    failed: int = 0
    corrupt: int = 0
    """Tracked frames in which the decoder concealed damage."""

    def add_result(self, result: TrackResult) -> None:
        if result.error:
            self.failed += 1
        elif result.skipped:
            self.skipped += 1
        else:
            self.tracked += 1
            self.corrupt += result.corrupt


class MultiSourceRunner:
    def __init__(self, open_session: SessionFactory) -> None:
        self._open_session = open_session
        self._stop_signal: int | None = None
        self._has_aborted = False
        """Whether the run was stopped by an unexpected error, not by the user."""
        self._sources: list[TrackingSource] = []

    def run(self, sources: list[TrackingSource]) -> int:
        """Return the exit code. A failed source is reported, and does not stop the others."""
        self._sources = sources
        with self._handle_signals(), ThreadPoolExecutor(len(sources)) as executor:
            return max(executor.map(self._run_source, sources))

    @contextmanager
    def _handle_signals(self) -> Iterator[None]:
        signal_numbers = (
            (signal.SIGINT, signal.SIGTERM)
            if threading.current_thread() is threading.main_thread()
            else ()
        )
        previous_handlers = {
            signal_number: signal.signal(
                signal_number, lambda received_signal, _: self._stop_sources(received_signal)
            )
            for signal_number in signal_numbers
        }
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def _stop_sources(self, signal_number: int) -> None:
        self._stop_signal = signal_number
        for source in self._sources:
            if source.video:
                source.video.stop()

    def _run_source(self, source: TrackingSource) -> int:
        try:
            self._track_source(source)
        except _Interrupted:
            return SIGNAL_EXIT_CODE_BASE + (self._stop_signal or 0)
        except SiamFastError as error:
            name = source.video.name if source.video and len(self._sources) > 1 else ""
            prefix = f"{name}: " if name not in str(error) else ""
            message = "; ".join([str(error), *getattr(error, "__notes__", ())])
            tqdm.write(f"siamfast: error: {prefix}{' '.join(message.splitlines())}", sys.stderr)
            return USAGE_ERROR_EXIT_CODE
        except BaseException:
            self._has_aborted = True
            self._stop_sources(signal.SIGINT)
            raise
        return 0

    def _track_source(self, source: TrackingSource) -> None:
        video = source.video = source.video or Video(
            source.location, source.start, source.reconnect_s, source.ca_file
        )
        expected_count = min(filter(None, [video.frame_count, source.max_frames]), default=None)
        counts, camera_error = _FrameCounts(), None
        aspect_ratio = video.read_sample_aspect_ratio()
        with (
            closing(
                ResultWriter(
                    source.outputs, video.name, video.fps, source.class_names, aspect_ratio
                )
            ) as writer,
            tqdm(
                total=expected_count, desc=video.name, unit="frame", leave=False, disable=None
            ) as progress,
            closing(self._iter_results(source, video)) as results,
        ):
            try:
                while True:
                    try:
                        result = next(results, None)
                    except SiamFastError as error:
                        # A live stream has no natural end, so its outputs are committed.
                        if not video.is_live or not counts.tracked:
                            raise
                        result, camera_error = None, error
                    if result is None or self._stop_signal:
                        break
                    counts.add_result(result)
                    writer.write(replace(result, frame_id=result.frame_id + source.start))
                    progress.update()
                if self._stop_signal and not (video.is_live and counts.tracked):
                    raise _Interrupted
                writer.commit()
            except Exception as error:
                is_cancelled = isinstance(error, _Interrupted) and not self._has_aborted
                if counts.tracked and not is_cancelled and (paths := writer.commit_partial()):
                    error.add_note(f"the results so far are in {', '.join(map(str, paths))}")
                raise
        tqdm.write(_format_summary(video, counts, expected_count), sys.stderr)
        if camera_error:
            raise camera_error

    def _iter_results(
        self, source: TrackingSource, video: Video
    ) -> Generator[TrackResult, None, None]:
        detect_every = source.camera_detect_every if video.is_live else source.file_detect_every
        first_error, has_tracked = None, False
        with self._open_session(video.is_live) as session:
            images = source.outputs.video is not None
            results = session.track_video(
                video, source.boxes, source.detector, detect_every=detect_every, images=images
            )
            try:
                for result in islice(results, source.max_frames):
                    if result.detections_error and not video.is_live:
                        raise result.detections_error
                    first_error = first_error or result.error
                    has_tracked = has_tracked or not result.error
                    if not has_tracked and result.frame_id >= FIRST_FRAME_TIMEOUT_S * video.fps:
                        break
                    yield result
            finally:
                video.stop()
                results.close()
        if not has_tracked and not self._stop_signal:
            raise first_error or InvalidInput(f"{video.name} has no frame that can be decoded")


def _format_summary(video: Video, counts: _FrameCounts, expected_count: int | None) -> str:
    text = f"{video.name}: tracked {counts.tracked} frames"
    if counts.skipped:
        text += f", and skipped {counts.skipped} late frames"
    if counts.corrupt:
        text += f"; {counts.corrupt} were tracked with concealed damage"
    if counts.failed:
        text += f"; {counts.failed} were damaged and are omitted"
    missing_count = (expected_count or 0) - counts.tracked - counts.skipped - counts.failed
    if not video.is_live and missing_count > 0:
        text += f"; {missing_count} of the {expected_count} declared frames are missing"
    return text + "."
