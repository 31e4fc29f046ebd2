"""Run the scheduler's batches on the engine, and apply the outcomes to their sessions."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from functools import partial

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.errors import Overloaded, SiamFastError
from siamfast_model import Job, Outcome
from siamfast_server.config import ServerConfig
from siamfast_server.errors import InternalError
from siamfast_server.observability.metrics import Metrics
from siamfast_server.resources.budget import MemoryBudget
from siamfast_server.resources.reservation import Reservation
from siamfast_server.scheduling.engine_executor import EngineExecutor
from siamfast_server.scheduling.scheduler import Scheduler
from siamfast_server.sessions.request import RequestStatus
from siamfast_server.sessions.session import Session
from siamfast_server.sessions.snapshots import create_snapshot, expects_late_detections

log = logging.getLogger(__name__)


class BatchDispatcher:
    """Runs the first request of each queued session, and passes its response to `on_response`."""

    def __init__(
        self,
        executor: EngineExecutor,
        config: ServerConfig,
        budget: MemoryBudget,
        metrics: Metrics,
        on_response: Callable[[Session, pb.TrackResponse], None],
    ) -> None:
        self._executor = executor
        self._config = config
        self._budget = budget
        self._metrics = metrics
        self._on_response = on_response
        self._scheduler = Scheduler[Session](
            config.batch_pixels,
            config.batch_targets,
            executor.engine.runner.config.compute_step_cost,
        )
        self._running_step_count = 0

    def enqueue_session(self, session: Session) -> None:
        """The session's first request must be READY."""
        request = session.queue.requests[0]
        pixel_count = math.prod(request.frame.gray_thumbnail.size) if request.frame else 0
        job = Job(session.progress.state, request.arguments, None, self._config.max_targets)
        self._scheduler.enqueue_session(session, pixel_count, job.estimated_region_count)

    def dequeue_session(self, session: Session) -> None:
        if session.is_closed:
            self._scheduler.remove_session(session)
        else:
            self._scheduler.dequeue_session(session)

    def dispatch_batches(self) -> None:
        """Start a batch on each free engine thread."""
        while self._running_step_count < self._executor.thread_count and (
            batch := self._scheduler.pop_batch()
        ):
            new_targets = Reservation(self._budget.counters.claimed_targets)
            jobs = [self._start_job(session, new_targets) for session in batch]
            if frame_count := sum(job.request.track for job in jobs):
                self._metrics.batch_frames.observe(frame_count)
            self._running_step_count += 1
            finish = partial(self._finish_batch, batch, new_targets, time.perf_counter())
            self._executor.submit_step(jobs).add_done_callback(finish)

    def _start_job(self, session: Session, new_targets: Reservation) -> Job:
        """Reserve every target that the job could start, since other jobs run concurrently."""
        request, max_total_targets = (
            session.queue.requests[0],
            self._budget.limits.max_total_targets,
        )
        request.status = RequestStatus.RUNNING
        while True:  # Repeats if another worker acquires the capacity first.
            capacity = self._budget.get_target_capacity(len(session.progress.state))
            job = session.create_job(request, capacity)
            if new_targets.try_resize(
                new_targets.amount + job.max_new_track_count, max_total_targets
            ):
                return job

    def _finish_batch(
        self,
        batch: list[Session],
        new_targets: Reservation,
        start_time: float,
        step: asyncio.Future[list[Outcome | SiamFastError]],
    ) -> None:
        # After a device failure the process exits. Clients resend the requests that have no
        # response to another replica.
        if step.cancelled() or self._executor.failure:
            return
        model_s = time.perf_counter() - start_time
        self._running_step_count -= 1
        for session, outcome in zip(batch, step.result(), strict=True):
            session.queue.requests[0].model_s = model_s
            response = self._apply_outcome(session, outcome)
            if self._is_snapshot_due(session):
                self._start_snapshot(session, response)
            else:
                self._on_response(session, response)
        new_targets.release()
        self.dispatch_batches()

    def _apply_outcome(
        self, session: Session, outcome: Outcome | SiamFastError
    ) -> pb.TrackResponse:
        request = session.queue.requests[0]
        if isinstance(outcome, SiamFastError):
            request.reject(self._add_limit_names(outcome))
            return session.apply_rejection(request)
        try:
            response = session.apply_outcome(request, outcome)
        except Exception:
            # An exception that propagated from here would stop the steps of every session.
            log.exception("building a response failed")
            return self._apply_outcome(session, InternalError())
        session.update_reservations()
        return response

    def _add_limit_names(self, error: SiamFastError) -> SiamFastError:
        """Add the limit's flag to the engine's error for too many targets."""
        if type(error) is not Overloaded:
            return error
        return Overloaded(
            f"{error}; a session has {self._config.describe_limit('max_targets')}, and all "
            f"sessions together have {self._budget.describe_limit('max_total_targets')}"
        )

    def _is_snapshot_due(self, session: Session) -> bool:
        """A packet is replayed as a whole, so a snapshot can follow only its last picture."""
        requests = session.queue.requests
        return (
            session.state_history is not None
            and session.snapshot_schedule.is_due
            and requests[0].status is RequestStatus.RUNNING
            and (requests[0].parent is None or requests[1] is requests[0].parent)
        )

    def _start_snapshot(self, session: Session, response: pb.TrackResponse) -> None:
        engine, state = self._executor.engine, session.progress.state
        max_bytes = self._config.max_message_bytes
        snapshot = self._executor.submit_call(
            partial(create_snapshot, engine, state, max_bytes, expects_late_detections(state))
        )
        snapshot.add_done_callback(partial(self._finish_snapshot, session, response))

    def _finish_snapshot(
        self, session: Session, response: pb.TrackResponse, snapshot: asyncio.Future[bytes]
    ) -> None:
        if not snapshot.cancelled() and not snapshot.exception() and session.state_history:
            parent = session.queue.requests[0].parent
            (parent.response if parent else response).snapshot = snapshot.result()
            session.snapshot_schedule.reset_interval()
        self._on_response(session, response)
        self.dispatch_batches()
