"""In-process tracking of one stream, with the methods of an SDK session."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from numpy.typing import ArrayLike

from siamfast_core.errors import InvalidInput, SiamFastError
from siamfast_core.images import DEFAULT_MAX_PIXELS, check_size, to_bgr
from siamfast_core.options import SessionOptions
from siamfast_core.request import Request
from siamfast_core.types import Detections, Frame, Ids, Image, Pixels, TrackResult
from siamfast_core.video import Video
from siamfast_core.video.detector_runner import DetectionIterator, DetectorFunction
from siamfast_core.video.feed import VideoFeed
from siamfast_model.engine import Engine
from siamfast_model.structures.frames import FrameResolutions
from siamfast_model.structures.yuv import create_frame_buffer
from siamfast_model.tracking.job import Job, Outcome


class Tracker:
    """Tracks the targets of one stream. Calls on one tracker must not overlap.

    Args:
        weights: The name of shipped weights, or a path. None selects `siamfast`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        options: The session's options. None selects the defaults.
        engine: A loaded model to share between trackers. It overrides `weights` and `device`.

    Raises:
        InvalidInput: An argument or the weights file is invalid.
        Unavailable: The device is unusable.
    """

    def __init__(
        self,
        weights: str | Path | None = None,
        device: str = "auto",
        options: SessionOptions | None = None,
        *,
        engine: Engine | None = None,
    ) -> None:
        self.engine = engine or Engine(weights, device)
        self._state = self.engine.create_session(options)

    def init_targets(self, image: Image, boxes: ArrayLike, ids: ArrayLike | None = None) -> Ids:
        """Add targets, or replace the template and box of existing ids.

        Args:
            image: The frame that `boxes` refer to. It is not tracked.
            boxes: (N, 4) `x0, y0, x1, y1` in pixels.
            ids: (N,) unique ids. None assigns unused ones.

        Returns:
            The id of each box.

        Raises:
            InvalidInput: An argument is invalid. No target is changed.
        """
        return self._run_request(Request.from_new_targets(boxes, ids), to_bgr(image)).added_ids

    def track(
        self,
        image: Image,
        detections: Detections | None = None,
        frame_id: int | None = None,
        timestamp_s: float | None = None,
    ) -> TrackResult:
        """Track all targets in the next frame.

        Args:
            image: The frame.
            detections: A detector's output for this frame or a recent one. If they cannot be
                applied, the frame is still tracked and the result has `detections_error`.
            frame_id: The frame's number. None continues from the previous frame.
            timestamp_s: The frame's capture time in seconds.

        Returns:
            The targets in this frame.

        Raises:
            InvalidInput: An argument is invalid. No target is changed.
        """
        request = Request.from_frame(Frame(image, frame_id, detections, timestamp_s))
        return self._run_request(request, to_bgr(image)).result

    def track_stream(self, frames: Iterable[Image | Frame]) -> Iterator[TrackResult]:
        """Track a sequence of frames.

        Args:
            frames: Images, or `Frame`s with their own ids, detections and timestamps.

        Yields:
            One result per frame, in order. The result of an invalid frame has `error`.
        """
        for item in frames:
            frame = item if isinstance(item, Frame) else Frame(item)
            try:
                result = self._run_request(Request.from_frame(frame), to_bgr(frame.image)).result
            except InvalidInput as error:
                frame_id = self._state.next_frame_id if frame.frame_id is None else frame.frame_id
                result = TrackResult(frame_id, error=error, timestamp_s=frame.timestamp_s)
            yield replace(result, image=frame.image)

    def track_video(
        self,
        source: Video | str | Path,
        boxes: ArrayLike | None = None,
        detector: DetectorFunction | DetectionIterator | None = None,
        *,
        detect_every: int | None = None,
        images: bool = False,
    ) -> Generator[TrackResult, None, None]:
        """Decode and track a video file or a camera.

        Args:
            source: A `Video`, a path or a URL.
            boxes: (N, 4) `x0, y0, x1, y1` of the targets to add on the first frame.
            detector: A function that returns an image's detections, or an iterator of detections.
            detect_every: The detector's interval in frames.
            images: Whether each result includes its decoded frame as `image`.

        Yields:
            One result per frame, in display order. That of an undecodable frame has `error`.

        Raises:
            InvalidInput: An argument is invalid, or a frame is too large.
        """
        feed = VideoFeed(source, boxes, detector, detect_every)
        for decoded, request in feed.read_frames(self._state.next_frame_id):
            if error := decoded.error:
                yield TrackResult(
                    request.frame_id or 0, error=error, timestamp_s=request.timestamp_s
                )
                continue
            frame = create_frame_buffer(decoded)
            check_size(*frame.size, DEFAULT_MAX_PIXELS)
            result = self._run_request(
                request,
                FrameResolutions.from_frame(frame, self._state.high_resolution_frame_count > 0),
            ).result
            if images or decoded.corrupt:
                image = decoded.to_bgr() if images else None
                result = replace(result, image=image, corrupt=decoded.corrupt)
            yield result

    def remove_targets(self, ids: ArrayLike) -> None:
        """Remove targets.

        Args:
            ids: The ids of existing targets.

        Raises:
            InvalidInput: An id is unknown. No target is removed.
        """
        self._run_request(Request.from_removed_ids(ids))

    def _run_request(
        self, request: Request, image: Pixels | FrameResolutions | None = None
    ) -> Outcome:
        [outcome] = self.engine.step([Job(self._state, request, image)])
        if isinstance(outcome, SiamFastError):
            raise outcome
        self._state = outcome.state
        return outcome
