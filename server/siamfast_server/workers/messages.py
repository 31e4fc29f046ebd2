"""The messages between the server process and a worker."""

from typing import Self

import grpc
import msgspec
from prometheus_client import Metric

from siamfast_model.runtime.ipc.transport import Message
from siamfast_server.sessions.store import SessionKey


class MetricFamily(msgspec.Struct, frozen=True, array_like=True):
    name: str
    documentation: str
    type: str
    samples: list[tuple[str, dict[str, str], float]]
    """Each sample's name, labels and value."""

    @classmethod
    def from_metric(cls, metric: Metric) -> Self:
        samples = [(sample.name, sample.labels, sample.value) for sample in metric.samples]
        return cls(metric.name, metric.documentation, metric.type, samples)

    def to_metric(self) -> Metric:
        metric = Metric(self.name, self.documentation, self.type)
        for name, labels, value in self.samples:
            metric.add_sample(name, labels, value)
        return metric


class ControlRequest(Message, frozen=True):
    """The base class of messages to which the peer sends a `ControlReply`."""

    request_id: int


class ControlReply(Message, frozen=True):
    request_id: int
    metrics: list[MetricFamily]
    """Empty except in the reply to `CollectMetrics`."""


# From the server to a worker.


class StartWorker(ControlRequest, frozen=True):
    pass


class Heartbeat(ControlRequest, frozen=True):
    pass


class CollectMetrics(ControlRequest, frozen=True):
    pass


class EvictDetachedSessions(ControlRequest, frozen=True):
    pass


class Drain(Message, frozen=True):
    pass


class OpenCall(Message, frozen=True):
    call_id: int
    method: str
    owner: bytes
    first_request: bytes | None


class DeliverRequest(Message, frozen=True):
    call_id: int
    request: bytes | None
    """None marks the end of the client's stream."""


class CancelCall(Message, frozen=True):
    call_id: int


# From a worker to the server.


class RequestEviction(ControlRequest, frozen=True):
    """The server replies after every worker has evicted its detached sessions."""


class ReadRequest(Message, frozen=True):
    call_id: int
    is_large: bool


class WriteResponse(Message, frozen=True):
    call_id: int
    response: bytes


class CallError(msgspec.Struct, frozen=True, array_like=True):
    status_name: str
    details: str

    @property
    def status(self) -> grpc.StatusCode:
        return grpc.StatusCode[self.status_name]


class CallEnded(Message, frozen=True):
    call_id: int
    error: CallError | None


class SessionOpened(Message, frozen=True):
    key: SessionKey
    ends_with_stream: bool


class SessionClosed(Message, frozen=True):
    key: SessionKey


class WorkerFailed(Message, frozen=True):
    reason: str


ServerMessage = (
    StartWorker
    | Heartbeat
    | CollectMetrics
    | EvictDetachedSessions
    | Drain
    | OpenCall
    | DeliverRequest
    | CancelCall
)
WorkerMessage = (
    RequestEviction
    | ReadRequest
    | WriteResponse
    | CallEnded
    | SessionOpened
    | SessionClosed
    | WorkerFailed
)
