"""Decode requests in the thread pool, and update their sessions' queues with the results."""

import math
from collections.abc import Callable
from functools import partial
from itertools import islice

from siamfast_core.devices import Device
from siamfast_core.errors import InvalidInput, SiamFastError
from siamfast_core.images import check_size
from siamfast_core.video.packets import DecodedFrame
from siamfast_model.structures.frames import FrameResolutions
from siamfast_model.structures.yuv import create_frame_buffer
from siamfast_server.config import ServerConfig
from siamfast_server.decoding.thread_pool import DecodeThreadPool
from siamfast_server.decoding.video import CodecFactory, SessionVideoDecoder
from siamfast_server.errors import InternalError
from siamfast_server.resources.budget import MemoryBudget
from siamfast_server.resources.reservation import Reservation
from siamfast_server.sessions.request import PacketRequest, PendingRequest, RequestStatus
from siamfast_server.sessions.session import Session


class DecodeStage:
    """A session's images are decoded concurrently, and its packets one at a time."""

    def __init__(
        self,
        config: ServerConfig,
        budget: MemoryBudget,
        device: Device,
        on_decoded: Callable[[Session], None],
    ) -> None:
        self._budget, self._on_decoded = budget, on_decoded
        self._max_frame_pixels = config.max_frame_pixels
        self._codec_factory = CodecFactory(device, config.max_frame_pixels)
        self._thread_pool = DecodeThreadPool(config.decode_threads)

    def submit_request(self, session: Session, request: PendingRequest) -> None:
        if isinstance(request, PacketRequest):
            session.queue.packets.append(request)
            if len(session.queue.packets) == 1:
                self._submit_packet(session, request)
        else:
            self._thread_pool.submit(
                partial(self._decode_image, session, request),
                partial(self._handle_decoded_image, session, request),
            )

    def close(self) -> None:
        self._thread_pool.close()

    def _decode_image(
        self, session: Session, request: PendingRequest
    ) -> FrameResolutions | SiamFastError:
        """Runs in the thread pool. The image is None if the request was rejected meanwhile."""
        if (image := request.image) is None:
            return InternalError()
        keep_high_resolution = session.resources.high_resolution_count > 0
        return FrameResolutions.from_frame(image.decode_pixels(), keep_high_resolution)

    def _handle_decoded_image(
        self,
        session: Session,
        request: PendingRequest,
        result: FrameResolutions | SiamFastError,
        decode_s: float,
    ) -> None:
        if request.status is not RequestStatus.DECODING:
            return
        request.image, request.decode_s = None, decode_s
        if isinstance(result, SiamFastError):
            request.reject(result)
        else:
            request.frame, request.status = result, RequestStatus.READY
            # Newer images may have been decoded earlier.
            requests = session.queue.requests
            for newer in islice(requests, requests.index(request), None):
                if newer.status is RequestStatus.READY:
                    session.skip_superseded_frames(newer)
        self._on_decoded(session)

    def _submit_packet(self, session: Session, request: PacketRequest) -> None:
        decoder = session.video_decoder = session.video_decoder or SessionVideoDecoder(
            self._codec_factory, session.drop_late
        )
        packet, picture = request.packet, request.picture
        assert packet is not None and picture is not None
        needs_frame = bool(picture.edits_targets or picture.arguments.detections or picture.error)

        def decode_packet() -> list[PendingRequest]:
            frames = decoder.decode_packet(packet, picture, needs_frame)
            return [self._attach_frame(session, tag, frame) for frame, tag in frames]

        self._thread_pool.submit(
            decode_packet, partial(self._handle_decoded_packet, session, request)
        )

    def _attach_frame(
        self, session: Session, picture: PendingRequest, decoded: DecodedFrame
    ) -> PendingRequest:
        """Runs in the thread pool, before `picture` is in the queue."""
        if decoded.timestamp_s != picture.arguments.timestamp_s:
            picture.arguments = picture.arguments._replace(timestamp_s=decoded.timestamp_s)
        if error := picture.error or decoded.error:
            picture.reject(error)
            return picture
        picture.is_corrupt = decoded.corrupt
        source = create_frame_buffer(decoded)
        keep_high_resolution = session.resources.high_resolution_count > 0
        try:
            check_size(*source.size, self._max_frame_pixels, "--max-frame-pixels")
            picture.frame = FrameResolutions.from_frame(source, keep_high_resolution)
            picture.status = RequestStatus.READY
        except InvalidInput as size_error:
            picture.reject(InvalidInput(str(size_error)))
        return picture

    def _handle_decoded_packet(
        self,
        session: Session,
        request: PacketRequest,
        result: list[PendingRequest] | SiamFastError,
        decode_s: float,
    ) -> None:
        queue = session.queue
        if queue.packets and queue.packets[0] is request:
            queue.packets.popleft()
            if queue.packets:
                self._submit_packet(session, queue.packets[0])
        if request.status is not RequestStatus.DECODING:
            return
        queue.release_request(request)
        if isinstance(result, SiamFastError):
            request.reject(result)
        else:
            request.status, request.decode_s = RequestStatus.EXPANDED, decode_s
            for picture in result:
                self._insert_picture(session, request, picture)
        self._on_decoded(session)

    def _insert_picture(
        self, session: Session, parent: PacketRequest, picture: PendingRequest
    ) -> None:
        picture.parent = parent
        picture.received_time, picture.decode_s = parent.received_time, parent.decode_s
        session.queue.requests.insert(session.queue.requests.index(parent), picture)
        if picture.frame:
            # The memory is already allocated, so no limit applies.
            reservation = Reservation(self._budget.counters.queued_bytes)
            reservation.resize(3 * math.prod(picture.frame.gray_thumbnail.size))
            session.queue.assign_reservation(picture, reservation)
            session.skip_superseded_frames(picture)
