"""Errors with a fixed message, or with a more specific gRPC status than their SDK base class."""

import grpc

from siamfast_core.errors import InvalidInput, Overloaded, SessionLost, SiamFastError, Unavailable
from siamfast_core.wire import error_to_status


class SessionExists(InvalidInput):
    pass


class StreamReplaced(SessionLost):
    """Another stream has attached to the session."""


class OutOfMemory(Overloaded):
    def __init__(self) -> None:
        super().__init__("the device is out of memory; send smaller frames or fewer targets")


class InternalError(Unavailable):
    def __init__(self) -> None:
        super().__init__("the server failed on this request; see the server log")


class Draining(Unavailable):
    def __init__(self) -> None:
        super().__init__("the server is shutting down")


class WorkerLost(Unavailable):
    def __init__(self) -> None:
        super().__init__("the worker process that held the session has failed")


class WorkerCallError(SiamFastError):
    """The status with which a worker ended a forwarded call."""

    def __init__(self, status: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.status = status


_STATUS_BY_TYPE: dict[type, grpc.StatusCode] = {
    SessionExists: grpc.StatusCode.ALREADY_EXISTS,
    StreamReplaced: grpc.StatusCode.ABORTED,
}


def get_status_code(error: SiamFastError) -> grpc.StatusCode:
    if isinstance(error, WorkerCallError):
        return error.status
    return _STATUS_BY_TYPE.get(type(error)) or error_to_status(error)
