"""Run a detector on a video: at a fixed interval, or in the background as often as possible."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace

from siamfast_core.checks import check_detections
from siamfast_core.errors import InvalidInput
from siamfast_core.options import MAX_DETECTION_AGE_FRAMES
from siamfast_core.types import Detections, Pixels
from siamfast_core.video.decoder import MAX_REORDERED_PICTURES
from siamfast_core.video.packets import DecodedFrame

type DetectorFunction = Callable[[Pixels], Detections]
type DetectionIterator = Iterator[Detections | None]
"""Precomputed detections, one item per frame. Accepted instead of a detector."""
DEFAULT_FILE_DETECTION_INTERVAL = 10
"""The command line's default detection interval for files, in frames."""
MAX_FILE_LAG_FRAMES = 10
MAX_CAMERA_LAG_FRAMES = MAX_DETECTION_AGE_FRAMES - MAX_REORDERED_PICTURES
"""The stream blocks on detections that would otherwise exceed the age limit."""


class DetectorRunner:
    def __init__(
        self, detector: DetectorFunction | DetectionIterator, interval: int | None, is_live: bool
    ) -> None:
        if not callable(detector) and not isinstance(detector, Iterator):
            raise InvalidInput(
                f"detector must be a function of an image, got {type(detector).__name__}"
            )
        if interval is not None and (not isinstance(interval, int) or interval < 1):
            raise InvalidInput(f"detect_every must be an integer >= 1, got {interval!r}")
        self._detector, self._interval, self._is_live = detector, interval, is_live
        self._future: Future[Detections] | None = None
        self._frame_count = self._started_index = 0
        self._backlog_s = 0.0
        """Video that a camera has buffered while the stream was blocked."""
        self._last_timestamp_s = 0.0

    @property
    def is_synchronous(self) -> bool:
        return self._interval is not None or isinstance(self._detector, Iterator)

    def process_frame(self, decoded: DecodedFrame, frame_id: int) -> Detections | None:
        """Return the detections that are ready, of this or an earlier frame. Call it per frame."""
        index, self._frame_count = self._frame_count, self._frame_count + 1
        if isinstance(self._detector, Iterator):
            return next(self._detector, None)
        if self._interval is not None:
            is_due = index % self._interval == 0 and not decoded.error
            return self._detector(decoded.to_bgr()) if is_due else None
        # A timestamp that does not increase must not pause the detector.
        step_s = decoded.timestamp_s - self._last_timestamp_s
        self._backlog_s = self._backlog_s - step_s if step_s > 0 else 0
        self._last_timestamp_s = decoded.timestamp_s
        detections = None
        max_lag = MAX_CAMERA_LAG_FRAMES if self._is_live else MAX_FILE_LAG_FRAMES
        if self._future and (self._future.done() or index - self._started_index >= max_lag):
            wait_start_time = time.monotonic()
            detections, self._future = self._future.result(), None
            self._backlog_s = (time.monotonic() - wait_start_time - 0.01) * self._is_live
        if not self._future and not decoded.error and self._backlog_s <= 0:
            self._future, self._started_index = Future(), index
            arguments = self._detector, self._future, decoded.to_bgr().copy(), frame_id
            threading.Thread(target=_run_detector, args=arguments, name="siamfast-detector").start()
        return detections


def _run_detector(
    detector: DetectorFunction, future: Future[Detections], image: Pixels, frame_id: int
) -> None:
    try:
        check_detections(detections := detector(image))
        future.set_result(replace(detections, frame_id=frame_id))
    except BaseException as error:
        future.set_exception(error)
