"""Prometheus metrics. No label takes a value that a client chooses."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    Metric,
    ProcessCollector,
)
from prometheus_client.registry import Collector

from siamfast_core.errors import InvalidInput, Overloaded, SessionLost, SiamFastError
from siamfast_server.errors import get_status_code
from siamfast_server.observability.logs import RateLimitedLogger

_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10, 30)
_OUTCOMES = ("tracked", "skipped", "invalid", "overloaded", "cancelled", "failed")
_NOT_SUMMED = ("_created", "process_start_time_seconds", "process_max_fds")
type _WorkerCollector = Callable[[], list[Iterable[Metric]]]


def _classify_error(error: SiamFastError) -> str:
    """Return the `outcome` label of a rejected frame."""
    match error:
        case InvalidInput():
            return "invalid"
        case Overloaded():
            return "overloaded"
        case SessionLost():
            return "cancelled"
    return "failed"


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._rejection_log = RateLimitedLogger(__name__)
        ProcessCollector(registry=self.registry)
        self.build = Info("siamfast_build", "Version, model and device.", registry=self.registry)

        self.sessions = self._create_gauge("sessions", "Open sessions.")
        self.sessions_limit = self._create_gauge("sessions_limit", "The value of --max-sessions.")
        self.streams = self._create_gauge("streams", "Open Track streams.")
        self.targets = self._create_gauge("targets", "Targets in all sessions.")
        self.queued_bytes = self._create_gauge(
            "queued_bytes", "Bytes of queued and running frames."
        )
        self.session_bytes = self._create_gauge(
            "session_bytes", "Memory reserved for histories and decoders."
        )
        self.device_memory = self._create_gauge(
            "device_memory_bytes", "Memory in use on the device."
        )

        self.busy_seconds = self._create_counter(
            "engine_busy_seconds", "Time spent in engine calls."
        )
        self.engine_faults = self._create_counter("engine_faults", "Engine calls that failed.")
        self.worker_failures = self._create_counter(
            "worker_failures", "Workers that exited or stopped responding."
        )
        self.failed_calls = self._create_counter(
            "failed_calls", "Calls ended with an error.", "code"
        )
        frames = self._create_counter("frames", "Frames with a response.", "outcome")

        self.batch_frames = self._create_histogram(
            "batch_frames", "Frames in a model step.", (1, 2, 4, 8, 16, 32, 64, 128)
        )
        self._latency = self._create_histogram(
            "frame_latency_seconds",
            "Time from a tracked frame's receipt to its response.",
            _BUCKETS_S,
        )
        stages = self._create_histogram(
            "frame_stage_seconds", "A tracked frame's latency, by stage.", _BUCKETS_S, "stage"
        )
        # Resolved once, because `labels` is slower than an increment.
        self._frames = {outcome: frames.labels(outcome) for outcome in _OUTCOMES}
        self._queue, self._decode, self._model = map(stages.labels, ("queue", "decode", "model"))

    def record_tracked_frame(self, latency_s: float, decode_s: float, model_s: float) -> None:
        self._frames["tracked"].inc()
        self._latency.observe(latency_s)
        self._decode.observe(decode_s)
        self._model.observe(model_s)
        self._queue.observe(latency_s - decode_s - model_s)

    def record_skipped_frame(self) -> None:
        self._frames["skipped"].inc()

    def record_rejected_frame(
        self, error: SiamFastError, session_id: str, frame_id: int | None
    ) -> None:
        """Count the frame, and log the error unless the stream or session has ended."""
        outcome = _classify_error(error)
        self._frames[outcome].inc()
        if outcome != "cancelled":
            code, fields = (
                get_status_code(error).name,
                {"session": session_id, "frame_id": frame_id},
            )
            self._rejection_log.log(logging.INFO, "frame rejected", code, error, **fields)

    def _create_gauge(self, name: str, help_text: str) -> Gauge:
        return Gauge(f"siamfast_{name}", help_text, registry=self.registry)

    def _create_counter(self, name: str, help_text: str, *labels: str) -> Counter:
        return Counter(f"siamfast_{name}", help_text, labels, registry=self.registry)

    def _create_histogram(
        self, name: str, help_text: str, buckets: tuple[float, ...], *labels: str
    ) -> Histogram:
        return Histogram(
            f"siamfast_{name}", help_text, labels, registry=self.registry, buckets=buckets
        )


class _SumCollector(Collector):
    def __init__(self, metrics: Metrics, collect_worker_metrics: _WorkerCollector) -> None:
        self._metrics, self._collect_worker_metrics = metrics, collect_worker_metrics

    def collect(self) -> Iterator[Metric]:
        sums = defaultdict[object, float](float)
        for family in chain.from_iterable(self._collect_worker_metrics()):
            for sample in family.samples:
                if not sample.name.endswith(_NOT_SUMMED):
                    sums[sample.name, *sample.labels.items()] += sample.value
        for family in self._metrics.registry.collect():
            family.samples = [
                sample._replace(value=sample.value + sums[sample.name, *sample.labels.items()])
                for sample in family.samples
            ]
            yield family


def create_summed_registry(
    metrics: Metrics, collect_worker_metrics: _WorkerCollector
) -> CollectorRegistry:
    """Return a registry of this process's metrics plus those of its workers."""
    registry = CollectorRegistry(auto_describe=True)
    registry.register(_SumCollector(metrics, collect_worker_metrics))
    return registry
