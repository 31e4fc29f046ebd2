"""The client-side state from which any replica can rebuild a session exactly."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from siamfast.v1 import tracker_pb2 as pb
from siamfast_client.protocol.packet_log import LogPosition, PacketLog, SpillStorage
from siamfast_core.wire import FRAMING_BYTES

MAX_REQUESTS_SINCE_SNAPSHOT = 500


class _NextIds(NamedTuple):
    frame_id: int = 0
    target_id: int = 0


class ReplayLog:
    """The server's last snapshot, and the requests that it has applied since."""

    def __init__(
        self, new_session: pb.NewSession, create_spill_storage: Callable[[], SpillStorage]
    ) -> None:
        self.last_sequence = 0
        """The `sequence` of the last response."""
        self.incomplete_reason: str | None = None
        """Why the session cannot be rebuilt, or None if it can."""
        self._new_session = new_session
        self._snapshot = b""
        self._requests_since_snapshot: list[pb.TrackRequest] = []
        self._snapshot_ids = self._current_ids = _NextIds()
        self._packet_log = PacketLog(create_spill_storage)
        self._snapshot_position = LogPosition()

    def record_response(
        self, request: pb.TrackRequest, response: pb.TrackResponse, max_message_bytes: int
    ) -> None:
        self.last_sequence = response.sequence
        if response.HasField("error"):
            return
        if request.HasField("packet"):
            self._packet_log.record_response(request, response)
        self._current_ids = _NextIds(response.next_frame_id, response.next_target_id)
        if response.skipped:
            request.ClearField("detections")
        if len(self._requests_since_snapshot) >= MAX_REQUESTS_SINCE_SNAPSHOT:
            self._requests_since_snapshot = []
            self.incomplete_reason = (
                f"its server sent no snapshot for {MAX_REQUESTS_SINCE_SNAPSHOT} requests"
            )
        if not self.incomplete_reason:
            self._requests_since_snapshot.append(request)
        if snapshot := response.snapshot:
            self.store_snapshot(snapshot, max_message_bytes)

    def store_snapshot(self, snapshot: bytes, max_message_bytes: int) -> None:
        """Store a snapshot of the session as of the last response, and truncate the log."""
        self._snapshot, self._requests_since_snapshot, self.incomplete_reason = snapshot, [], None
        self._snapshot_ids = self._current_ids
        self._snapshot_position = self._packet_log.get_position()
        if len(snapshot) + FRAMING_BYTES > max_message_bytes:
            self.incomplete_reason = (
                f"its snapshot of {len(snapshot)} bytes does not fit in a request of "
                f"{max_message_bytes} bytes (--max-message-bytes)"
            )

    def build_reattach_requests(self, session_id: str) -> Iterator[pb.TrackRequest]:
        """Yield the requests that roll an existing session back to the last response."""
        yield pb.TrackRequest(session_id=session_id, resume_after=self.last_sequence)
        yield from self._packet_log.get_position().build_replay_requests()

    def build_rebuild_requests(self, session_id: str) -> Iterator[pb.TrackRequest]:
        """Return the requests that create a session with the state of the last response."""
        first_request = pb.TrackRequest(new_session=self._new_session)
        new_session = first_request.new_session
        new_session.session_id, new_session.snapshot = session_id, self._snapshot
        new_session.next_frame_id, new_session.next_target_id = self._snapshot_ids
        packet_requests = self._snapshot_position.build_replay_requests()
        return chain([first_request], packet_requests, list(self._requests_since_snapshot))
