"""The SiamFAST SDK: blocking and asyncio clients of the gRPC service. It needs no torch."""

from siamfast_client.aio import AsyncClient, AsyncSession
from siamfast_client.sync import Client, Session
from siamfast_client.transport.channel import Tls
from siamfast_core.errors import InvalidInput, Overloaded, SessionLost, SiamFastError, Unavailable
from siamfast_core.options import SessionOptions
from siamfast_core.types import NO_CLASS, NO_TARGET, Detections, Frame, TargetState, TrackResult

__all__ = [
    "NO_CLASS",
    "NO_TARGET",
    "AsyncClient",
    "AsyncSession",
    "Client",
    "Detections",
    "Frame",
    "InvalidInput",
    "Overloaded",
    "Session",
    "SessionLost",
    "SessionOptions",
    "SiamFastError",
    "TargetState",
    "Tls",
    "TrackResult",
    "Unavailable",
]
