"""The outputs of `SessionStateMachine`. Its driver executes them in order."""

from dataclasses import dataclass

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.errors import SiamFastError


@dataclass(slots=True)
class SendRequest:
    request: pb.TrackRequest


@dataclass(slots=True)
class HalfCloseStream:
    """Send no more requests. The server then deletes the session and ends the stream."""


@dataclass(slots=True)
class CancelStream:
    """Cancel the stream, and pass none of its later responses or errors to the state machine."""


@dataclass(slots=True)
class CompleteCall[Call]:
    call: Call
    response: pb.TrackResponse


@dataclass(slots=True)
class FailCall[Call]:
    call: Call
    error: SiamFastError


type Command[Call] = (
    SendRequest | HalfCloseStream | CancelStream | CompleteCall[Call] | FailCall[Call]
)
