"""The blocking client."""

import queue
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from siamfast.v1 import tracker_pb2 as pb
from siamfast_client.base import BaseClient, BaseSession, PipelinedCall, raise_for_error
from siamfast_client.pipelining import (
    PipelinedRequest,
    generate_frame_requests,
    generate_video_requests,
)
from siamfast_client.transport.request_sender import SenderEvent
from siamfast_core.options import SessionOptions
from siamfast_core.types import Detections, Frame, Ids, Image, TrackResult
from siamfast_core.video import Video
from siamfast_core.video.detector_runner import DetectionIterator, DetectorFunction
from siamfast_core.video.feed import VideoFeed
from siamfast_core.wire import ids_from_proto, result_from_proto


class Session(BaseSession):
    """The targets of one video. Calls apply in order, and a rejected call changes nothing.

    Besides the errors that it lists, every call raises `SessionLost` if the session has ended, and
    `Unavailable` if the server fails or no response arrives within the client's `timeout_s`.
    """

    def init_targets(self, image: Image, boxes: ArrayLike, ids: ArrayLike | None = None) -> Ids:
        """Add targets, or replace the template and box of existing ids.

        Args:
            image: The frame that contains the targets. It consumes no frame id.
            boxes: (N, 4) as x0, y0, x1, y1 in pixels.
            ids: (N,) unique ids. By default the session assigns them.

        Returns:
            (N,): the id of each box.

        Raises:
            InvalidInput: The image, a box or an id is invalid.
            Overloaded: A limit on targets or memory would be exceeded.
        """
        request = self._builder.build_init_request(image, boxes, ids)
        return ids_from_proto(self._call(request).added_ids)

    def remove_targets(self, ids: ArrayLike) -> None:
        """Remove targets.

        Args:
            ids: (N,) ids of existing targets.

        Raises:
            InvalidInput: An id is unknown or repeated. No target is removed.
        """
        self._call(self._builder.build_remove_request(ids))

    def track(
        self,
        image: Image,
        detections: Detections | None = None,
        frame_id: int | None = None,
        timestamp_s: float | None = None,
    ) -> TrackResult:
        """Locate every target in the next frame.

        Args:
            image: A uint8 array (BGR, BGRA or grayscale), or JPEG or PNG bytes.
            detections: Detections for this frame or an earlier one. None if no detector ran.
            frame_id: By default, the previous frame's id plus one, starting at 0.
            timestamp_s: The capture time in seconds, on any clock.

        Returns:
            One row per target.

        Raises:
            InvalidInput: An argument is invalid, or the frame exceeds a size limit.
            Overloaded: A limit on targets, detections or memory would be exceeded.
        """
        request = self._builder.build_track_request(Frame(image, frame_id, detections, timestamp_s))
        return result_from_proto(self._call(request))

    def track_stream(self, frames: Iterable[Image | Frame]) -> Generator[TrackResult, None, None]:
        """Track a sequence of frames, with several requests in flight.

        Args:
            frames: Images or `Frame`s. Another thread reads them ahead of the results. If the
                caller stops iterating, the frames that were already sent still apply.

        Returns:
            A generator of one result per frame, in order. A rejected frame's result has `error`
            set, and tracking continues. An exception from `frames` is raised in order.
        """
        return self._run_pipeline(generate_frame_requests(iter(frames), self._builder))

    def track_video(
        self,
        source: Video | str | Path,
        boxes: ArrayLike | None = None,
        detector: DetectorFunction | DetectionIterator | None = None,
        *,
        detect_every: int | None = None,
        images: bool = False,
    ) -> Generator[TrackResult, None, None]:
        """Track a video. H.264 and H.265 packets are sent without re-encoding.

        Args:
            source: A video file, a directory of images, a camera's URL or a `Video`.
            boxes: (N, 4) targets in the first frame.
            detector: A function from an image to `Detections`. It runs in the background, and
                its outputs are sent as late detections.
            detect_every: Run `detector` synchronously instead, at this interval in frames.
            images: Also decode the frames in this process, for `result.image`.

        Returns:
            A generator of one result per frame, in display order. The result of a frame that
            cannot be decoded has `error` set.

        Raises:
            InvalidInput: `source` cannot be read, or another argument is invalid.
            Unavailable: A camera stayed disconnected for its `reconnect_s`.
        """
        feed = VideoFeed(source, boxes, detector, detect_every)
        try:
            first_frame_id = self._call(pb.TrackRequest()).next_frame_id
            requests = generate_video_requests(feed, first_frame_id, images, self._builder)
            yield from self._run_pipeline(requests)
        finally:
            feed.close()

    def close(self) -> None:
        """End the session. Pending and later calls raise `SessionLost`."""
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_pipeline(
        self, requests: Iterator[PipelinedRequest]
    ) -> Generator[TrackResult, None, None]:
        events: queue.SimpleQueue[SenderEvent[PipelinedCall]] = queue.SimpleQueue()
        sender = self._start_sender(requests, events.put)
        try:
            while (event := events.get()) is not None:
                if isinstance(event, BaseException):
                    raise event
                yield from event.parse_response(self._stream.wait_for_response(event.future))
                sender.release_slot()
        finally:
            sender.stop()
            sender.join()

    def _call(self, request: pb.TrackRequest) -> pb.TrackResponse:
        return raise_for_error(self._stream.wait_for_response(self._stream.submit_request(request)))


class Client(BaseClient):
    """A connection to a server or its replicas, for any number of sessions and threads."""

    def session(
        self, options: SessionOptions | None = None, *, drop_late: bool = False, resume: bool = True
    ) -> Session:
        """Open a session.

        Args:
            options: The thresholds by which detections start, correct and retire targets.
            drop_late: Enable live mode, in which the server skips queued frames for the newest.
            resume: Continue on any replica after a connection or a server fails.

        Returns:
            The open session, which is a context manager.

        Raises:
            InvalidInput: `options` or the token is invalid.
            Overloaded: Every reachable replica is at a limit.
            Unavailable: No replica is reachable, or the client is closed.
        """
        stream = self._open_stream(options, drop_late, resume)
        session = Session(stream, self.encoding, drop_late)
        stream.wait_for_response(stream.open_future)
        return session

    def server_info(self) -> pb.ServerInfo:
        """Query the server.

        Returns:
            Its version, model, device and limits.

        Raises:
            InvalidInput: The token is invalid.
            Unavailable: The server is unreachable, or the client is closed.
        """
        return self._fetch_server_info()

    def close(self) -> None:
        """Close all sessions and connections."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
