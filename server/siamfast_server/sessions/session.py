"""One session on the server: its tracking state, and how each kind of request changes it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.checks import MAX_ID
from siamfast_core.errors import SessionLost, SiamFastError
from siamfast_core.options import MAX_DETECTION_AGE_FRAMES
from siamfast_model import Job, Outcome
from siamfast_model.tracking.job import SkippedFrame
from siamfast_server.decoding.video import SessionVideoDecoder
from siamfast_server.resources.session_resources import SessionResources
from siamfast_server.sessions import responses
from siamfast_server.sessions.request import PacketRequest, PendingRequest
from siamfast_server.sessions.request_queue import RequestQueue
from siamfast_server.sessions.snapshots import SnapshotSchedule
from siamfast_server.sessions.state_history import SessionProgress, StateHistory


@dataclass(eq=False)
class Session:
    """Used only on the event loop, except for `video_decoder`."""

    id: str
    owner: bytes
    progress: SessionProgress
    resources: SessionResources
    drop_late: bool
    ends_with_stream: bool
    last_used_time: float
    state_history: StateHistory | None = None
    """Set while the session is resumable."""

    queue: RequestQueue = field(default_factory=RequestQueue)
    snapshot_schedule: SnapshotSchedule = field(default_factory=SnapshotSchedule)
    video_decoder: SessionVideoDecoder[PendingRequest] | None = None
    end_stream: Callable[[SiamFastError], None] | None = None
    """Ends the attached stream. None while the session is detached."""
    is_closed: bool = False
    sequence: int = 0
    """The sequence number of the last response."""

    def get_frame_id(self, request: PendingRequest) -> int:
        frame_id = request.arguments.frame_id
        return self.progress.next_frame_id if frame_id is None else frame_id

    def create_job(self, request: PendingRequest, max_targets: int) -> Job:
        arguments, progress = request.arguments, self.progress
        if not arguments.track:
            return Job(progress.state, arguments, request.frame, max_targets)
        arguments = arguments._replace(frame_id=self.get_frame_id(request))
        return Job(progress.state, arguments, request.frame, max_targets, progress.skipped_frames)

    def update_reservations(self) -> None:
        """Resize the reservations to the current state. A closed session holds none."""
        if not self.is_closed:
            self.resources.set_target_count(len(self.progress.state))
            self.resources.request_high_resolution_frames(
                self.progress.state.high_resolution_frame_count
            )

    def skip_superseded_frames(self, newer: PendingRequest) -> None:
        """In live mode, skip the frames before `newer`, except for the session's first frame."""
        if self.drop_late and newer.arguments.track:
            is_new = not self.progress.state.history or self.progress.last_targets is None
            self.queue.skip_superseded_frames(newer, keep_first_frame=is_new)

    def get_past_progress(self, sequence: int) -> SessionProgress:
        """Return the progress after response `sequence`, or raise `SessionLost`."""
        if not self.state_history or not (progress := self.state_history.find_state(sequence)):
            raise SessionLost(f"session {self.id} cannot rewind to response {sequence}")
        return progress

    def rewind_state(self, sequence: int) -> None:
        """Undo the requests after response `sequence`, or raise `SessionLost`."""
        self.progress, self.sequence = self.get_past_progress(sequence), sequence
        assert self.state_history is not None
        self.state_history.reset_to_state(sequence, self.progress)
        self.resources.set_target_count(len(self.progress.state))
        # The responses that the client did not receive may have included a snapshot.
        self.snapshot_schedule.force_snapshot()

    def apply_outcome(self, request: PendingRequest, outcome: Outcome) -> pb.TrackResponse:
        """The response is built first, so the state is unchanged if that raises."""
        response, is_tracked = responses.build_result_response(outcome), request.arguments.track
        previous, detections = self.progress, request.arguments.detections
        # A snapshot's past frames are lossy, so a replay of late detections from an earlier
        # snapshot could start different targets.
        is_late = detections is not None and detections.frame_id is not None
        if is_late and outcome.state.next_key > previous.state.next_key:
            self.snapshot_schedule.force_snapshot()
        skipped_frames = () if is_tracked else previous.skipped_frames
        self.progress = SessionProgress(
            outcome.state, previous.next_frame_id, response.targets, skipped_frames
        )
        return self._assign_frame_id(response, request, consumes_frame_id=is_tracked)

    def apply_skipped_frame(self, request: PendingRequest) -> pb.TrackResponse:
        """Respond with the last boxes, and retain the downscaled frame for late detections."""
        assert request.frame is not None
        frames = [
            *self.progress.skipped_frames[1 - MAX_DETECTION_AGE_FRAMES :],
            SkippedFrame(self.get_frame_id(request), request.frame),
        ]
        if len(frames) > (max_age := self.resources.high_resolution_count + 1):
            frame_id, frame = frames[-max_age - 1]
            frames[-max_age - 1] = SkippedFrame(
                frame_id, frame._replace(high_resolution_image=None)
            )
        self.progress = self.progress._replace(skipped_frames=tuple(frames))
        response = responses.build_skipped_response(request, self.progress.last_targets)
        return self._assign_frame_id(response, request, consumes_frame_id=True)

    def apply_rejection(self, request: PendingRequest) -> pb.TrackResponse:
        """A rejected picture consumes its frame id, so that later frame ids do not shift."""
        assert request.error is not None
        consumes_frame_id = request.parent is not None and self.get_frame_id(request) < MAX_ID
        response = responses.build_error_response(request.error)
        return self._assign_frame_id(response, request, consumes_frame_id)

    def apply_packet(self, request: PacketRequest) -> pb.TrackResponse:
        """Call it after the packet's pictures have been completed."""
        return self._assign_frame_id(request.response, request, consumes_frame_id=False)

    def complete_request(self, response: pb.TrackResponse) -> None:
        """Remove the first request, and pass `response` to its stream or its parent packet."""
        request = self.queue.pop_request()
        if request.parent:
            request.parent.response.frames.append(response)
            return
        self.sequence = response.sequence = self.sequence + 1
        if self.state_history:
            self.state_history.append_state(self.sequence, self.progress)
            self.snapshot_schedule.record_request(request.message_bytes)
        if not request.response_future.cancelled():
            request.response_future.set_result(response)

    def _assign_frame_id(
        self, response: pb.TrackResponse, request: PendingRequest, consumes_frame_id: bool
    ) -> pb.TrackResponse:
        frame_id = self.get_frame_id(request)
        if consumes_frame_id:
            self.progress = self.progress._replace(next_frame_id=frame_id + 1)
        responses.set_common_fields(response, request, frame_id, self.progress)
        return response
