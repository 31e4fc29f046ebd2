"""Exactly-once, in-order delivery of a session's calls across stream and server failures.

A call is pending until its response arrives. After a stream fails, the next stream first restores
the session to its last response, and then resends the pending calls. It reattaches to the same
replica if that may still hold the session, and otherwise rebuilds it from the replay log.

    DISCONNECTED --handle_stream_opened--> RESTORING --last replayed response--> ACTIVE
         ^---------- handle_stream_error, handle_timeout, abort ----------------------'
"""

import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from enum import Enum, auto

from siamfast.v1 import tracker_pb2 as pb
from siamfast_client.protocol.commands import (
    CancelStream,
    Command,
    CompleteCall,
    FailCall,
    HalfCloseStream,
    SendRequest,
)
from siamfast_client.protocol.packet_log import SpillStorage
from siamfast_client.protocol.replay_log import ReplayLog
from siamfast_core.backoff import ExponentialBackoff
from siamfast_core.errors import InvalidInput, Overloaded, SessionLost, SiamFastError, Unavailable
from siamfast_core.wire import error_from_proto

log = logging.getLogger(__name__)
INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S = 0.02, 0.5
_CLOSED_MESSAGE = "the session is closed"


class StreamState(Enum):
    DISCONNECTED = auto()
    RESTORING = auto()
    """The replay log is being sent. Pending calls are buffered."""
    ACTIVE = auto()
    """Every pending call has been sent, and a new call is sent immediately."""


class SessionStateMachine[Call, Replica: Hashable]:
    """Each method is an input event, and returns the commands to execute. Not thread-safe.

    `Call` and `Replica` are opaque handles that the driver chooses.
    """

    def __init__(
        self,
        new_session: pb.NewSession,
        address: str,
        create_spill_storage: Callable[[], SpillStorage],
    ) -> None:
        self.state = StreamState.DISCONNECTED
        self.session_id = ""
        self.server_info = pb.ServerInfo()
        self.terminal_error: SiamFastError | None = None
        """Once it is set, the session has ended and every call fails with it."""
        self.can_reattach = False
        """Whether the last stream's replica may still hold the session."""
        self.failed_replicas: set[Replica] = set()
        """The replicas to exclude until all have failed, or the session is restored."""
        self._address = address
        self._is_resumable = new_session.resumable
        self._replay_log = ReplayLog(new_session, create_spill_storage)
        self._pending_calls: deque[tuple[pb.TrackRequest, Call]] = deque()
        self._has_completed_call = False
        self._stream_replica: Replica | None = None
        self._stream_session_id = ""
        self._restore_requests: Iterator[pb.TrackRequest] = iter(())
        self._last_failure: SiamFastError | None = None
        self._backoff = ExponentialBackoff(INITIAL_RETRY_DELAY_S, MAX_RETRY_DELAY_S)

    @property
    def needs_stream(self) -> bool:
        return self.state is StreamState.DISCONNECTED and bool(self._pending_calls)

    def submit_call(self, request: pb.TrackRequest, call: Call) -> list[Command[Call]]:
        """Raises `terminal_error` if it is set."""
        if self.terminal_error:
            raise _copy_error(self.terminal_error)
        self._pending_calls.append((request, call))
        return [SendRequest(request)] if self.state is StreamState.ACTIVE else []

    def check_restorable(self) -> None:
        """Raise `SessionLost` if the session can be neither reattached to nor rebuilt."""
        if not self.can_reattach and (reason := self._replay_log.incomplete_reason):
            raise SessionLost(f"the session cannot move to another server: {reason}")

    def handle_stream_opened(self, replica: Replica, session_id: str) -> list[Command[Call]]:
        """Start restoring the session.

        If `can_reattach`, both arguments must be those of the last stream. Otherwise `session_id`
        must be new: the old session may still exist, and a proxy may route by the id.
        """
        self.state = StreamState.RESTORING
        self._stream_replica, self._stream_session_id = replica, session_id
        if self.can_reattach:
            self._restore_requests = self._replay_log.build_reattach_requests(session_id)
        else:
            self._restore_requests = self._replay_log.build_rebuild_requests(session_id)
        return [SendRequest(next(self._restore_requests))]

    def handle_response(self, response: pb.TrackResponse) -> list[Command[Call]]:
        if self.state is StreamState.RESTORING:
            return self._continue_restoring(response)
        max_message_bytes = self.server_info.limits.max_message_bytes
        if response.HasField("handoff"):
            self._replay_log.store_snapshot(response.handoff.snapshot, max_message_bytes)
            self.can_reattach = False
            return []
        request, call = self._pending_calls.popleft()
        if self._is_resumable:
            self._replay_log.record_response(request, response, max_message_bytes)
        self._has_completed_call, self._last_failure = True, None
        self._backoff.reset()
        return [CompleteCall(call, response)]

    def handle_stream_error(self, error: SiamFastError) -> list[Command[Call]]:
        if self._is_fatal(error):
            self.can_reattach &= not isinstance(error, SessionLost)
            return self.abort(error)
        if self.state is StreamState.ACTIVE:
            log.warning("session %s will resume: %s", self.session_id, error)
        elif self._stream_replica is not None:
            # A replica that only rejects the reattachment can still rebuild the session.
            if isinstance(error, Unavailable) or not self.can_reattach:
                self.failed_replicas.add(self._stream_replica)
            self.can_reattach = False
        # While opening, a replica's limit is more informative than another's connection error.
        if self._has_completed_call or not isinstance(self._last_failure, Overloaded):
            self._last_failure = error
        return self._disconnect()

    def handle_replicas_exhausted(self, connect_timeout_expired: bool) -> float:
        """Start another round over all replicas, and return the delay before it, in seconds.

        Raises:
            SiamFastError: The session has never opened, and either a replica was `Overloaded` or
                the connect timeout has expired. The driver must pass it to `abort`.
        """
        failure = self._last_failure or Unavailable(f"{self._address} has no server")
        if not self._has_completed_call and (
            connect_timeout_expired or isinstance(failure, Overloaded)
        ):
            raise failure
        self.failed_replicas.clear()
        return self._backoff.get_next_delay()

    def handle_timeout(self, timeout_s: float) -> list[Command[Call]]:
        """Fail all pending calls. The next call resumes the session without their effects."""
        cause = f" ({self._last_failure})" if self._last_failure else ""
        error = Unavailable(f"no response from {self._address} within {timeout_s:g} s{cause}")
        if self._is_resumable and self._has_completed_call:
            return self._fail_pending_calls(error)
        return self.abort(error)

    def close(self) -> list[Command[Call]]:
        """End the session: by a half-close if its stream is idle, and otherwise by `abort`."""
        if self.state is not StreamState.ACTIVE or self._pending_calls:
            return self.abort()
        self.terminal_error = self.terminal_error or SessionLost(_CLOSED_MESSAGE)
        self.can_reattach = False
        return [HalfCloseStream()]

    def abort(self, error: SiamFastError | None = None) -> list[Command[Call]]:
        """End the session immediately. If `can_reattach` remains, the server still holds it."""
        self.terminal_error = self.terminal_error or error or SessionLost(_CLOSED_MESSAGE)
        return self._fail_pending_calls(self.terminal_error)

    def _continue_restoring(self, response: pb.TrackResponse) -> list[Command[Call]]:
        if response.HasField("handoff"):
            return self.handle_stream_error(Unavailable("the server is shutting down"))
        if response.HasField("error"):
            return self.handle_stream_error(error_from_proto(response.error))
        if response.HasField("server"):
            self.server_info = response.server
        # Only one replayed request is in flight, so that `drop_late` cannot skip any.
        if (request := next(self._restore_requests, None)) is not None:
            return [SendRequest(request)]
        self.state, self.session_id = StreamState.ACTIVE, self._stream_session_id
        self.can_reattach = self._is_resumable
        self._replay_log.last_sequence = response.sequence
        self.failed_replicas.clear()
        return [SendRequest(request) for request, _ in self._pending_calls]

    def _is_fatal(self, error: SiamFastError) -> bool:
        if not self._has_completed_call:
            return isinstance(error, InvalidInput | SessionLost)
        if self.terminal_error or not self._is_resumable:
            return True
        return self.state is StreamState.ACTIVE and isinstance(error, SessionLost)

    def _fail_pending_calls(self, error: SiamFastError) -> list[Command[Call]]:
        commands = self._disconnect()
        while self._pending_calls:
            commands.append(FailCall(self._pending_calls.popleft()[1], _copy_error(error)))
        return commands

    def _disconnect(self) -> list[Command[Call]]:
        if self.state is StreamState.DISCONNECTED:
            return []
        self.state, self._restore_requests = StreamState.DISCONNECTED, iter(())
        return [CancelStream()]


def _copy_error(error: SiamFastError) -> SiamFastError:
    """Each caller raises its own instance, so that tracebacks do not accumulate."""
    return type(error)(str(error))
