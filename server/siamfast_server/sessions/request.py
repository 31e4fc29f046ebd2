"""A request, from its arrival to its response."""

import asyncio
import time
from dataclasses import dataclass, field
from enum import Enum, auto

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.errors import SiamFastError
from siamfast_core.request import Request
from siamfast_model.structures.frames import FrameResolutions
from siamfast_server.decoding.images import WireImage
from siamfast_server.decoding.video import WirePacket
from siamfast_server.resources.reservation import Reservation


class RequestStatus(Enum):
    """The usual order is DECODING, READY, RUNNING, COMPLETED.

    A request without pixels starts as READY. Any status before COMPLETED can change to REJECTED.
    """

    DECODING = auto()
    """Its image or packet is in the decoding thread pool, or waits for it."""
    READY = auto()
    """It waits for the engine."""
    RUNNING = auto()
    """It is in an engine step, or waits for the snapshot that follows the step."""
    SKIPPED = auto()
    """Live mode has superseded it with a newer frame."""
    EXPANDED = auto()
    """It is a decoded packet, and the pictures that it completed precede it in the queue."""
    REJECTED = auto()
    """Its response will report `error`."""
    COMPLETED = auto()
    """It has left the queue, and has its response."""


@dataclass(slots=True, eq=False)
class PendingRequest:
    """A request with an image or with no frame, or one picture of a video."""

    arguments: Request
    status: RequestStatus = RequestStatus.READY
    error: SiamFastError | None = None
    resume_after: int | None = None
    """The sequence number of the response to rewind to before this request is applied."""
    message_bytes: int = 0
    """The size of the image or packet as it was received."""

    image: WireImage | None = None
    frame: FrameResolutions | None = None
    """The decoded image or picture."""
    reservation: Reservation | None = None
    """Its part of `queued_bytes`."""

    parent: "PacketRequest | None" = None
    """For a picture, the packet whose decoding completed it."""
    picture_number: int = 0
    is_corrupt: bool = False

    response_future: asyncio.Future[pb.TrackResponse] = field(default_factory=asyncio.Future)
    received_time: float = field(default_factory=time.perf_counter)
    decode_s: float = 0.0
    model_s: float = 0.0

    @property
    def peak_bytes(self) -> int:
        """The memory to reserve for decoding."""
        return self.image.peak_bytes if self.image else 0

    @property
    def edits_targets(self) -> bool:
        return bool(len(self.arguments.remove_ids) or len(self.arguments.new_boxes))

    def reject(self, error: SiamFastError) -> None:
        self.status, self.error = RequestStatus.REJECTED, error

    def release(self) -> None:
        """Drop the pixels and the reservation. A skipped frame keeps its downscaled copies."""
        is_skipped = self.status is RequestStatus.SKIPPED
        self.frame = self.frame._replace(full=None) if is_skipped and self.frame else None
        self.image = None
        if self.reservation:
            self.reservation.release()
            self.reservation = None


@dataclass(slots=True, eq=False)
class PacketRequest(PendingRequest):
    """A video packet. Its response contains those of the pictures that its decoding completes."""

    packet: WirePacket | None = None
    picture: PendingRequest | None = None
    """The request on the packet's own picture, which a later packet may complete."""
    decoder_bytes: int = 0
    response: pb.TrackResponse = field(default_factory=pb.TrackResponse)

    @property
    def peak_bytes(self) -> int:
        """At least 1, so that an empty packet also counts against `--max-queued-frames`."""
        return 2 * self.message_bytes + 1

    def reject_picture(self, error: SiamFastError) -> None:
        """Discard the data. The decoder still reports the picture, in display order."""
        assert self.packet is not None and self.picture is not None
        self.packet = self.packet.discard_data()
        self.picture.reject(error)
        self.message_bytes = self.decoder_bytes = 0

    def release(self) -> None:
        # Before Python 3.14, super() without arguments fails in a dataclass with slots.
        PendingRequest.release(self)
        self.packet = self.picture = None
