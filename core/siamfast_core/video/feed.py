"""The request that `track_video` makes for each frame, or each packet, of a source."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from numpy.typing import ArrayLike

from siamfast_core.checks import check_detections
from siamfast_core.errors import InvalidInput
from siamfast_core.request import Request
from siamfast_core.types import Detections
from siamfast_core.video.decoder import Decoder
from siamfast_core.video.detector_runner import DetectionIterator, DetectorFunction, DetectorRunner
from siamfast_core.video.packets import DecodedFrame, Packet
from siamfast_core.video.source import Video


@dataclass(eq=False)
class PacketRequest:
    """A packet and the request for its picture. A `packet` of None ends the video."""

    packet: Packet | None
    request: Request
    decoded: DecodedFrame | None = None

    @property
    def yields_frame(self) -> bool:
        return self.packet is not None and not self.packet.hidden


class VideoFeed:
    def __init__(
        self,
        source: Video | str | Path,
        boxes: ArrayLike | None,
        detector: DetectorFunction | DetectionIterator | None,
        detect_every: int | None,
    ) -> None:
        self._initial_request = Request() if boxes is None else Request.from_new_targets(boxes)
        if detector is None and detect_every is not None:
            raise InvalidInput("detect_every needs a detector")
        self._owns_video = not isinstance(source, Video)
        self.video = source if isinstance(source, Video) else Video(source)
        self._detector_runner = (
            None if detector is None else DetectorRunner(detector, detect_every, self.video.is_live)
        )

    def close(self) -> None:
        """Stop a thread that is still reading, or reconnecting."""
        if self._owns_video:
            self.video.stop()

    def read_frames(self, first_frame_id: int) -> Iterator[tuple[DecodedFrame, Request]]:
        base_request, runner = self._initial_request, self._detector_runner
        for frame_id, decoded in enumerate(self.video.read_frames(), first_frame_id):
            request = base_request._replace(
                track=True, frame_id=frame_id, timestamp_s=decoded.timestamp_s
            )
            detections = runner.process_frame(decoded, frame_id) if runner else None
            yield decoded, _add_detections(request, detections)
            base_request = base_request if decoded.error else Request()

    def read_packets(self, first_frame_id: int, decode: bool) -> Iterator[PacketRequest]:
        """If anything needs pixels, `decoded` is set before the frame's result can arrive."""
        runner = self._detector_runner
        if not decode and not runner:
            yield from self._read_packet_requests()
            return
        decoder, frame_ids = Decoder[PacketRequest](low_latency=True), count(first_frame_id)
        unsent_requests: deque[PacketRequest] = deque()
        late_detections: deque[Detections] = deque()
        is_synchronous = runner is not None and runner.is_synchronous
        for item in self._read_packet_requests():
            unsent_requests.append(item)
            if late_detections and item.yields_frame:
                item.request = _add_detections(item.request, late_detections.popleft())
            frames = decoder.decode(item.packet, item) if item.packet else decoder.flush()
            for decoded, picture_request in frames:
                picture_request.decoded = decoded
                detections = runner.process_frame(decoded, next(frame_ids)) if runner else None
                if is_synchronous:
                    picture_request.request = _add_detections(picture_request.request, detections)
                elif detections:
                    late_detections.append(detections)
            # A packet cannot carry its own picture's detections until that has been decoded.
            while unsent_requests and not (
                is_synchronous
                and unsent_requests[0].yields_frame
                and unsent_requests[0].decoded is None
            ):
                yield unsent_requests.popleft()

    def _read_packet_requests(self) -> Iterator[PacketRequest]:
        initial_request: Request | None = self._initial_request._replace(track=True)
        for packet in self.video.read_packets():
            if initial_request and packet and packet.is_first_frame:
                yield PacketRequest(packet, initial_request)
                initial_request = None
            else:
                yield PacketRequest(packet, Request(track=True))


def _add_detections(request: Request, detections: Detections | None) -> Request:
    if detections is None:
        return request
    return request._replace(detections=check_detections(detections))
