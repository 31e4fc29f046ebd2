"""A `SessionStateMachine` connected to simulated replicas, with no sockets, threads or clock."""

import json
from collections import deque
from itertools import count

from siamfast.v1 import tracker_pb2 as pb
from siamfast_client.protocol.commands import (
    CancelStream,
    CompleteCall,
    FailCall,
    HalfCloseStream,
    SendRequest,
)
from siamfast_client.protocol.state_machine import SessionStateMachine
from siamfast_core.errors import InvalidInput, Overloaded, SessionLost, SiamFastError, Unavailable
from siamfast_core.wire import error_to_proto

SNAPSHOT_INTERVAL = 4
UNKNOWN_TARGET_ID = 99


class SimulatedReplica:
    """A session's state is the list of the frame ids that it has applied."""

    def __init__(self):
        self.is_reachable, self.is_full = True, False
        self.max_message_bytes, self.snapshot_interval = 10_000, SNAPSHOT_INTERVAL
        self.histories = {}
        """By session id: the state after each response, indexed by its `sequence`."""

    def process_request(self, session_id, request):
        if not self.is_reachable:
            raise Unavailable("connection refused")
        response = pb.TrackResponse()
        if request.HasField("new_session"):
            if self.is_full:
                raise Overloaded("--max-sessions")
            assert request.new_session.session_id == session_id not in self.histories
            self.histories[session_id] = [json.loads(request.new_session.snapshot or b"[]")]
        if session_id not in self.histories:
            raise SessionLost("unknown session")
        history = self.histories[session_id]
        if request.HasField("resume_after"):
            assert request.resume_after < len(history)
            del history[request.resume_after + 1 :]
        if request.WhichOneof("session"):
            response.server.limits.max_message_bytes = self.max_message_bytes
        frame_ids = history[-1]
        if UNKNOWN_TARGET_ID in request.remove_ids:
            response.error.CopyFrom(error_to_proto(InvalidInput("unknown id")))
        elif request.HasField("frame_id"):
            frame_ids = [*frame_ids, request.frame_id]
            if len(frame_ids) % self.snapshot_interval == 0:
                response.snapshot = json.dumps(frame_ids).encode()
        history.append(frame_ids)
        response.sequence = len(history) - 1
        response.targets.ids.extend(frame_ids)
        return response


class Simulation:
    """The driver. Each call is a frame id, and the test decides when every message is delivered."""

    def __init__(self, replica_count=1, resumable=True):
        self.replicas = [SimulatedReplica() for _ in range(replica_count)]
        self.machine = SessionStateMachine(pb.NewSession(resumable=resumable), "host:1", None)
        self.outcomes = {}
        """By call, in order of completion: its response or its error."""
        self.call_count, self.backoff_delays_s = 0, []
        self.connect_timeout_expired = self.has_stream = self.is_half_closed = False
        self.replica = self.session_id = None
        self.requests, self.responses = deque(), deque()
        self._session_ids = map(str, count())

    def submit_call(self, is_valid=True):
        call, remove_ids = self.call_count, [] if is_valid else [UNKNOWN_TARGET_ID]
        request = pb.TrackRequest(frame_id=call, remove_ids=remove_ids)
        self.execute_commands(self.machine.submit_call(request, call))
        self.call_count += 1
        return call

    def complete_call(self):
        call = self.submit_call()
        self.run_until_idle()
        return self.outcomes[call]

    def run_until_idle(self):
        for _ in range(10_000):
            if not (self.open_stream() or self.deliver_response() or self.deliver_request()):
                return
        raise AssertionError("the simulation did not become idle")

    def open_stream(self):
        machine = self.machine
        if not machine.needs_stream:
            return False
        try:
            machine.check_restorable()
            if not machine.can_reattach:
                candidates = [
                    replica for replica in self.replicas if replica not in machine.failed_replicas
                ]
                if not candidates:
                    delay_s = machine.handle_replicas_exhausted(self.connect_timeout_expired)
                    self.backoff_delays_s.append(delay_s)
                    return True
                self.replica, self.session_id = candidates[0], next(self._session_ids)
        except SiamFastError as error:
            self.execute_commands(machine.abort(error))
            return True
        assert not self.has_stream
        self.has_stream = True
        self.execute_commands(machine.handle_stream_opened(self.replica, self.session_id))
        return True

    def deliver_request(self):
        if not self.requests or (self.responses and isinstance(self.responses[-1], Exception)):
            return False
        try:
            response = self.replica.process_request(self.session_id, self.requests.popleft())
        except SiamFastError as error:
            response = error
        self.responses.append(response)
        return True

    def deliver_response(self):
        if not self.responses:
            return False
        response = self.responses.popleft()
        if isinstance(response, Exception):
            self.execute_commands(self.machine.handle_stream_error(response))
        else:
            self.execute_commands(self.machine.handle_response(response))
        return True

    def break_stream(self):
        """Lose the messages in flight. The replica retains the session."""
        if self.has_stream:
            self.execute_commands(self.machine.handle_stream_error(Unavailable("stream broken")))

    def crash_replica(self):
        if self.replica:
            self.replica.histories.clear()
        self.break_stream()

    def drain_replica(self):
        if not self.has_stream or any(isinstance(item, Exception) for item in self.responses):
            return
        is_attached = not self.requests or not self.requests[0].WhichOneof("session")
        if is_attached:
            frame_ids = self.replica.histories[self.session_id][-1]
            handoff = pb.Handoff(snapshot=json.dumps(frame_ids).encode())
            self.responses.append(pb.TrackResponse(handoff=handoff))
        self.responses.append(Unavailable("the server is shutting down"))
        self.replica.histories.clear()

    def expire_timeout(self):
        if len(self.outcomes) < self.call_count:
            self.execute_commands(self.machine.handle_timeout(3))

    def execute_commands(self, commands):
        for command in commands:
            match command:
                case SendRequest(request):
                    assert self.has_stream and not self.is_half_closed
                    self.requests.append(request)
                case HalfCloseStream():
                    self.is_half_closed = True
                case CancelStream():
                    assert self.has_stream
                    self.has_stream = False
                    self.requests.clear()
                    self.responses.clear()
                case CompleteCall(call, outcome) | FailCall(call, outcome):
                    assert call not in self.outcomes
                    self.outcomes[call] = outcome
