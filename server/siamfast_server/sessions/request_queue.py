"""A session's requests that have no response yet, in order."""

import asyncio
from collections import deque
from itertools import islice

from siamfast_core.errors import SiamFastError
from siamfast_server.resources.reservation import Reservation
from siamfast_server.sessions.request import PacketRequest, PendingRequest, RequestStatus


class RequestQueue:
    def __init__(self) -> None:
        self.requests = deque[PendingRequest]()
        """Oldest first. Only the first can be RUNNING."""
        self.packets = deque[PacketRequest]()
        """The packets that are not decoded yet. The first is in the decoder."""
        self.reserved_frame_count = 0
        """The number of requests that hold a reservation."""
        self.capacity_released = asyncio.Event()
        """Wakes the stream's reader, which applies backpressure."""

    @property
    def is_running(self) -> bool:
        return bool(self.requests) and self.requests[0].status is RequestStatus.RUNNING

    def assign_reservation(self, request: PendingRequest, reservation: Reservation) -> None:
        """Transfer the ownership of `reservation` to `request`, until `release_request`."""
        request.reservation = reservation
        self.reserved_frame_count += 1

    def release_request(self, request: PendingRequest) -> None:
        """Free the request's memory. It stays in the queue, and a second call has no effect."""
        if request.reservation:
            self.reserved_frame_count -= 1
        request.release()
        self.capacity_released.set()

    def pop_request(self) -> PendingRequest:
        request = self.requests.popleft()
        request.status = RequestStatus.COMPLETED
        self.release_request(request)
        return request

    def reject_waiting_requests(self, error: SiamFastError) -> None:
        """Reject every request except one that is RUNNING."""
        self.packets.clear()
        for request in islice(self.requests, int(self.is_running), None):
            request.reject(error)
            self.release_request(request)

    def skip_superseded_frames(self, newer: PendingRequest, keep_first_frame: bool) -> None:
        """Skip the decoded frames before `newer`, for live mode.

        A frame that edits targets is never skipped. One with detections is skipped only if `newer`
        also has detections.
        """
        older_frames = [
            request
            for request in islice(self.requests, self.requests.index(newer))
            if request.arguments.track and request.status is not RequestStatus.REJECTED
        ]
        has_newer_detections = newer.arguments.detections is not None
        for request in older_frames[int(keep_first_frame) :]:
            if (
                request.status is RequestStatus.READY
                and not request.edits_targets
                and (has_newer_detections or request.arguments.detections is None)
            ):
                request.status = RequestStatus.SKIPPED
                self.release_request(request)
