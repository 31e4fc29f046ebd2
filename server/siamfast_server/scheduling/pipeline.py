"""Move requests through admission, decoding and the engine, in order. Runs on the event loop."""

import time

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.checks import MAX_ID
from siamfast_core.errors import InvalidInput, SessionLost, SiamFastError
from siamfast_server.config import ServerConfig
from siamfast_server.observability.metrics import Metrics
from siamfast_server.resources.budget import MemoryBudget
from siamfast_server.scheduling.admission import admit_request
from siamfast_server.scheduling.decode_stage import DecodeStage
from siamfast_server.scheduling.dispatcher import BatchDispatcher
from siamfast_server.scheduling.engine_executor import EngineExecutor
from siamfast_server.sessions.request import PacketRequest, PendingRequest, RequestStatus
from siamfast_server.sessions.session import Session


class RequestPipeline:
    def __init__(
        self, executor: EngineExecutor, config: ServerConfig, budget: MemoryBudget, metrics: Metrics
    ) -> None:
        self._budget, self._metrics = budget, metrics
        device = executor.engine.runner.device
        self._decode_stage = DecodeStage(config, budget, device, self._advance_and_dispatch)
        self._dispatcher = BatchDispatcher(executor, config, budget, metrics, self._handle_response)

    def submit_request(self, session: Session, request: PendingRequest) -> None:
        """`request.response_future` is resolved in the session's order, also for an error."""
        session.queue.requests.append(request)
        if request.status is RequestStatus.DECODING:
            admit_request(self._budget, session, request)
        if request.status is RequestStatus.DECODING:
            self._decode_stage.submit_request(session, request)
        self._advance_and_dispatch(session)

    def cancel_requests(self, session: Session, error: SiamFastError) -> None:
        """Reject the session's requests, except one that is RUNNING, and discard its decoder."""
        session.video_decoder = None
        session.queue.reject_waiting_requests(error)
        self._advance_queue(session)

    def close(self) -> None:
        self._decode_stage.close()

    def _advance_and_dispatch(self, session: Session) -> None:
        self._advance_queue(session)
        self._dispatcher.dispatch_batches()

    def _handle_response(self, session: Session, response: pb.TrackResponse) -> None:
        self._complete_request(session, response)
        self._advance_queue(session)

    def _advance_queue(self, session: Session) -> None:
        """Complete the leading requests that need no engine step, and schedule the next one."""
        if session.queue.is_running:
            return
        while session.queue.requests:
            request = session.queue.requests[0]
            if request.status is not RequestStatus.REJECTED:
                self._prepare_request(session, request)
            match request.status:
                case RequestStatus.DECODING:
                    break
                case RequestStatus.READY:
                    self._dispatcher.enqueue_session(session)
                    return
                case RequestStatus.REJECTED:
                    response = session.apply_rejection(request)
                case RequestStatus.SKIPPED:
                    response = session.apply_skipped_frame(request)
                case _:
                    assert isinstance(request, PacketRequest)
                    response = session.apply_packet(request)
            self._complete_request(session, response)
        self._dispatcher.dequeue_session(session)

    def _prepare_request(self, session: Session, request: PendingRequest) -> None:
        """Rewind and validate, which is possible only after all earlier requests are complete."""
        if request.resume_after is not None:
            sequence, request.resume_after = request.resume_after, None
            try:
                session.rewind_state(sequence)
            except SessionLost as error:
                request.reject(error.with_traceback(None))
                return
        if request.arguments.track and session.get_frame_id(request) == MAX_ID:
            request.reject(
                InvalidInput(f"the session's frame ids are exhausted: the limit is {MAX_ID - 1}")
            )

    def _complete_request(self, session: Session, response: pb.TrackResponse) -> None:
        request = session.queue.requests[0]
        if request.arguments.track:
            if request.error:
                frame_id = request.arguments.frame_id
                self._metrics.record_rejected_frame(request.error, session.id, frame_id)
            elif request.status is RequestStatus.SKIPPED:
                self._metrics.record_skipped_frame()
            else:
                latency_s = time.perf_counter() - request.received_time
                self._metrics.record_tracked_frame(latency_s, request.decode_s, request.model_s)
        session.complete_request(response)
