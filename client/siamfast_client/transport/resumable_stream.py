"""Drive a `SessionStateMachine` with gRPC streams, a receiver thread and the clock."""

import threading
import time
import uuid
from concurrent.futures import Future

from siamfast.v1 import tracker_pb2 as pb
from siamfast_client.protocol.commands import (
    CancelStream,
    Command,
    CompleteCall,
    FailCall,
    HalfCloseStream,
    SendRequest,
)
from siamfast_client.protocol.state_machine import SessionStateMachine
from siamfast_client.transport.channel import Channel
from siamfast_client.transport.replicas import ReplicaPool
from siamfast_client.transport.spill_file import SpillFile
from siamfast_client.transport.stream import TrackStream
from siamfast_core.errors import SiamFastError

type ResponseFuture = Future[pb.TrackResponse]
_CONNECT_TIMEOUT_S = 2.0
"""How long a session that has never opened retries unreachable replicas."""
_CLOSE_TIMEOUT_S = 2.0


class ResumableStream:
    """A session's sequence of `Track` streams, presented as one. Thread-safe."""

    def __init__(self, replicas: ReplicaPool, new_session: pb.NewSession, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._replicas = replicas
        self._machine = SessionStateMachine[ResponseFuture, Channel](
            new_session, replicas.address, SpillFile
        )
        self._condition = threading.Condition()
        """Guards `_machine` and `_stream`."""
        self._channel: Channel | None = None
        self._stream: TrackStream | None = None
        self._connect_deadline = time.monotonic() + _CONNECT_TIMEOUT_S
        self.open_future = self.submit_request(pb.TrackRequest())
        """Done once the session is open, or has failed to open."""
        self._thread = threading.Thread(target=self._run, name="siamfast-session", daemon=True)
        self._thread.start()

    @property
    def session_id(self) -> str:
        return self._machine.session_id

    @property
    def server_info(self) -> pb.ServerInfo:
        return self._machine.server_info

    def submit_request(self, request: pb.TrackRequest) -> ResponseFuture:
        future: ResponseFuture = Future()
        future.set_running_or_notify_cancel()  # A submitted request cannot be cancelled.
        with self._condition:
            self._execute_commands(self._machine.submit_call(request, future))
        return future

    def wait_for_response(self, future: ResponseFuture) -> pb.TrackResponse:
        try:
            return future.result(self.timeout_s)
        except TimeoutError:
            self.handle_timeout(future)
        return future.result()

    def handle_timeout(self, future: ResponseFuture) -> None:
        """Report that a caller has waited `timeout_s`. `future` is done on return."""
        with self._condition:
            if not future.done():
                self._execute_commands(self._machine.handle_timeout(self.timeout_s))

    def abort(self, error: SiamFastError | None = None) -> None:
        """End the session without blocking."""
        with self._condition:
            self._execute_commands(self._machine.abort(error))

    def close(self) -> None:
        """End the session, and wait up to `_CLOSE_TIMEOUT_S` for the server to release it."""
        with self._condition:
            self._execute_commands(self._machine.close())
        self._thread.join(_CLOSE_TIMEOUT_S)
        self.abort()

    def _execute_commands(self, commands: list[Command[ResponseFuture]]) -> None:
        for command in commands:
            match command:
                case SendRequest() if self._stream:
                    self._stream.send_request(command.request)
                case CompleteCall():
                    command.call.set_result(command.response)
                case FailCall():
                    command.call.set_exception(command.error)
                case HalfCloseStream() if self._stream:
                    self._stream.half_close()
                case CancelStream() if self._stream:
                    self._stream.cancel()
                    self._stream = None
        if self._has_work():
            self._condition.notify_all()

    def _has_work(self) -> bool:
        """Return whether the thread must open a stream or exit."""
        return self._machine.needs_stream or self._machine.terminal_error is not None

    def _run(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(self._has_work)
                if self._machine.terminal_error:
                    break
            try:
                stream = self._open_stream()
            except SiamFastError as error:
                self.abort(error)
                break
            if stream:
                self._receive_responses(stream)
        if self._channel and self._machine.can_reattach:
            # Otherwise the server retains the session for --reattach-s.
            self._channel.close_session(self.session_id, _CLOSE_TIMEOUT_S)
        self._release_channel()

    def _open_stream(self) -> TrackStream | None:
        """Return None if the session has ended, or after a back-off delay."""
        machine = self._machine
        machine.check_restorable()
        if not machine.can_reattach:
            self._release_channel()
            # Outside the lock, because DNS resolution blocks.
            self._channel = self._replicas.acquire_channel(excluded=machine.failed_replicas)
        with self._condition:
            if machine.terminal_error:
                return None
            if self._channel is None:
                self._wait_for_backoff()
                return None
            session_id = machine.session_id if machine.can_reattach else uuid.uuid4().hex
            stream = self._stream = TrackStream(self._channel, session_id)
            self._execute_commands(machine.handle_stream_opened(self._channel, session_id))
            return stream

    def _wait_for_backoff(self) -> None:
        has_expired = time.monotonic() > self._connect_deadline
        try:
            delay_s = self._machine.handle_replicas_exhausted(has_expired)
        except SiamFastError as error:
            self.abort(self._replicas.default_channel.diagnose_tls(error))
        else:
            self._condition.wait_for(lambda: self._machine.terminal_error, delay_s)

    def _receive_responses(self, stream: TrackStream) -> None:
        """Return when `stream` has failed or has been cancelled."""
        while self._stream is stream:
            try:
                response = stream.receive_response()
            except SiamFastError as error:
                with self._condition:
                    if self._stream is stream:
                        self._execute_commands(self._machine.handle_stream_error(error))
                return
            with self._condition:
                if self._stream is stream:
                    self._execute_commands(self._machine.handle_response(response))

    def _release_channel(self) -> None:
        if self._channel:
            self._replicas.release_channel(self._channel)
        self._channel = None
