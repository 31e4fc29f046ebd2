"""The methods of `siamfast.v1.Tracker` that use a session."""

from functools import partial

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.checks import MAX_ID
from siamfast_core.errors import InvalidInput, SessionLost, Unavailable
from siamfast_core.wire import error_from_proto, options_from_proto
from siamfast_model import SessionState
from siamfast_server.api.calls import Call, deserialize_message
from siamfast_server.api.parsing import parse_request
from siamfast_server.api.track_stream import TrackStream
from siamfast_server.config import ServerConfig
from siamfast_server.errors import Draining, StreamReplaced
from siamfast_server.resources.budget import MemoryBudget
from siamfast_server.scheduling.engine_executor import EngineExecutor
from siamfast_server.scheduling.pipeline import RequestPipeline
from siamfast_server.sessions.session import Session
from siamfast_server.sessions.snapshots import create_snapshot
from siamfast_server.sessions.store import SessionStore


class TrackerService:
    def __init__(
        self,
        info: pb.ServerInfo,
        store: SessionStore,
        pipeline: RequestPipeline,
        executor: EngineExecutor,
        config: ServerConfig,
        budget: MemoryBudget,
    ) -> None:
        self.is_warmed_up = False
        self._is_draining = False
        self._info = info
        self._store = store
        self._pipeline = pipeline
        self._executor = executor
        self._config = config
        self._budget = budget

    async def handle_call(self, call: Call) -> None:
        handlers = {
            "InitTargets": self._handle_init_targets,
            "Track": self._handle_track,
            "CloseSession": self._handle_close_session,
        }
        await handlers[call.method](call)

    def drain(self) -> None:
        self._is_draining = True
        for session in self._store.list_sessions():
            if session.end_stream:
                session.end_stream(Draining())

    async def _handle_init_targets(self, call: Call) -> None:
        message = deserialize_message(pb.InitTargetsRequest, await call.read_request())
        if not message.HasField("image"):
            raise InvalidInput("image is required")
        request = parse_request(
            pb.TrackRequest(image=message.image, add_targets=message.targets, skip_tracking=True),
            self._config,
        )
        session = await self._get_or_create_session(message, call.owner, ends_with_stream=False)
        try:
            self._pipeline.submit_request(session, request)
            response = await request.response_future
            if response.HasField("error"):
                raise error_from_proto(response.error)
        except BaseException:
            if message.HasField("new_session"):
                self._store.close_session(session, "was closed because InitTargets failed")
            raise
        self._store.restart_idle_timeout(session)
        reply = pb.InitTargetsResponse(session_id=session.id, ids=response.added_ids)
        await call.write_response(reply.SerializeToString())

    async def _handle_track(self, call: Call) -> None:
        session, stream = await self._attach_stream(call)
        try:
            await stream.write_responses(pb.TrackResponse(session_id=session.id, server=self._info))
            session.state_history = None  # A stream that ends normally is not resumed.
        except Draining:
            await self._send_handoff(session, call)
            raise
        finally:
            self._detach_stream(session, stream)

    async def _handle_close_session(self, call: Call) -> None:
        message = deserialize_message(pb.CloseSessionRequest, await call.read_request())
        session = self._store.get_session(call.owner, message.session_id)
        self._store.close_session(session, "was closed")
        await call.write_response(pb.CloseSessionResponse().SerializeToString())

    async def _attach_stream(self, call: Call) -> tuple[Session, TrackStream]:
        message = deserialize_message(pb.TrackRequest, await call.read_request())
        session = await self._get_or_create_session(message, call.owner, ends_with_stream=True)
        resume_after = message.resume_after if message.HasField("resume_after") else None
        if resume_after is not None:
            try:
                session.get_past_progress(resume_after)
            except SessionLost:
                self._store.close_session(session, "could not rewind to resume_after")
                raise
        if session.end_stream:
            error = StreamReplaced(f"another stream took over session {session.id}")
            self._store.detach_stream(session, error)
        request = parse_request(message, self._config)
        request.resume_after = resume_after
        stream = TrackStream(call, session, request, self._pipeline, self._config, self._budget)
        session.end_stream = stream.stop_reading
        if self._is_draining:  # The drain began while a snapshot was being restored.
            stream.stop_reading(Draining())
        return session, stream

    def _detach_stream(self, session: Session, stream: TrackStream) -> None:
        if session.end_stream != stream.stop_reading:
            return
        if session.ends_with_stream and not session.state_history:
            self._store.close_session(session, "ended with its stream")
        else:
            self._store.detach_stream(session, SessionLost("the stream ended"))

    async def _send_handoff(self, session: Session, call: Call) -> None:
        engine, max_bytes = self._executor.engine, self._config.max_message_bytes
        snapshot = await self._executor.submit_call(
            partial(create_snapshot, engine, session.progress.state, max_bytes)
        )
        response = pb.TrackResponse(handoff=pb.Handoff(snapshot=snapshot))
        await call.write_response(response.SerializeToString())

    async def _get_or_create_session(
        self, message: pb.InitTargetsRequest | pb.TrackRequest, owner: bytes, ends_with_stream: bool
    ) -> Session:
        if self._is_draining:
            raise Draining()
        if not self.is_warmed_up:
            raise Unavailable("the server is warming up")
        if message.HasField("new_session"):
            return await self._store.create_session(
                owner, message.new_session, ends_with_stream, self._create_state
            )
        if message.HasField("session_id"):
            return self._store.get_session(owner, message.session_id)
        raise InvalidInput("set new_session to create a session, or session_id to select one")

    async def _create_state(self, new_session: pb.NewSession) -> SessionState:
        engine = self._executor.engine
        next_frame_id, next_target_id = new_session.next_frame_id, new_session.next_target_id
        if next_frame_id < 0:
            raise InvalidInput(f"next_frame_id must not be negative, got {next_frame_id}")
        if next_target_id > MAX_ID + 1:
            raise InvalidInput(f"next_target_id must be at most 2**63, got {next_target_id}")
        if snapshot := new_session.snapshot:
            return await self._executor.submit_call(
                partial(engine.restore_snapshot, snapshot, self._budget.get_target_capacity())
            )
        options = options_from_proto(new_session.options)
        return engine.create_session(options, next_target_id or 1, next_frame_id)
