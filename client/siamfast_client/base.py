"""The logic that the blocking and asyncio clients share. They differ only in how they wait."""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple, get_args

from siamfast.v1 import tracker_pb2 as pb
from siamfast_client.encoding import Encoding, RequestBuilder
from siamfast_client.pipelining import PipelinedRequest, ResponseParser
from siamfast_client.transport.channel import TlsConfig
from siamfast_client.transport.replicas import ReplicaPool
from siamfast_client.transport.request_sender import RequestSender, SenderEvent
from siamfast_client.transport.resumable_stream import ResponseFuture, ResumableStream
from siamfast_core import wire
from siamfast_core.addresses import is_loopback
from siamfast_core.errors import InvalidInput, Unavailable
from siamfast_core.options import SessionOptions

_ENCODINGS = get_args(Encoding.__value__)


class PipelinedCall(NamedTuple):
    future: ResponseFuture
    parse_response: ResponseParser


def raise_for_error(response: pb.TrackResponse) -> pb.TrackResponse:
    """Raise the response's `error` if it has one, and otherwise return the response."""
    if response.HasField("error"):
        raise wire.error_from_proto(response.error)
    return response


class BaseClient:
    def __init__(
        self,
        address: str = "localhost:50051",
        *,
        encoding: Encoding = "auto",
        token: str | None = None,
        tls: TlsConfig = None,
        timeout_s: float = 30.0,
    ) -> None:
        """Create a client. It connects on its first call.

        Args:
            address: `host:port`. Each IP address of the host is used as a replica.
            encoding: How arrays are sent: `raw`, `jpeg` or `png`. `auto` selects `raw` for a
                loopback address, and `jpeg` otherwise.
            token: A bearer token.
            tls: True to trust the public certificate authorities, a `Tls` with PEM files, or
                gRPC credentials. By default the connection is not encrypted.
            timeout_s: The timeout for one response, including any reconnection.

        Raises:
            InvalidInput: An argument is invalid, or a PEM file is unreadable.
        """
        if encoding not in _ENCODINGS:
            raise InvalidInput(f"encoding must be one of {_ENCODINGS}, got {encoding!r}")
        if not isinstance(timeout_s, int | float) or not 0 < timeout_s < math.inf:
            raise InvalidInput(f"timeout_s must be a finite number > 0, got {timeout_s!r}")
        self._replicas = ReplicaPool(address, token, tls, timeout_s)
        if encoding == "auto":
            encoding = "raw" if is_loopback(address) else "jpeg"
        self.encoding: Encoding = encoding
        self._timeout_s = timeout_s
        self._streams = weakref.WeakSet[ResumableStream]()
        self._is_closed = False

    def _open_stream(
        self, options: SessionOptions | None, drop_late: bool, resume: bool
    ) -> ResumableStream:
        self._check_open()
        if not isinstance(options, SessionOptions | None):
            raise InvalidInput(f"options must be a SessionOptions, got {type(options).__name__}")
        new_session = pb.NewSession(
            options=wire.options_to_proto(options) if options else None,
            drop_late=bool(drop_late),
            resumable=bool(resume),
        )
        stream = ResumableStream(self._replicas, new_session, self._timeout_s)
        self._streams.add(stream)
        return stream

    def _fetch_server_info(self) -> pb.ServerInfo:
        self._check_open()
        return self._replicas.default_channel.fetch_server_info(self._timeout_s)

    def _close(self) -> None:
        self._is_closed = True
        for stream in list(self._streams):
            stream.close()
        self._replicas.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise Unavailable("the client is closed")


class BaseSession:
    def __init__(self, stream: ResumableStream, encoding: Encoding, drop_late: bool) -> None:
        self._stream = stream
        self._encoding = encoding
        self._drop_late = drop_late
        # The stream's thread would otherwise keep an unreferenced session open on the server.
        weakref.finalize(self, stream.abort)

    @property
    def id(self) -> str:
        """The session's id in the server's log. It changes when the session is rebuilt."""
        return self._stream.session_id

    @property
    def server(self) -> pb.ServerInfo:
        """The model, device and limits of the server that holds the session."""
        return self._stream.server_info

    @property
    def _builder(self) -> RequestBuilder:
        return RequestBuilder(self._encoding, self.server.limits)

    def _start_sender(
        self,
        requests: Iterator[PipelinedRequest],
        on_event: Callable[[SenderEvent[PipelinedCall]], object],
    ) -> RequestSender[PipelinedRequest, PipelinedCall]:
        stream = self._stream

        def submit(pipelined: PipelinedRequest) -> PipelinedCall:
            return PipelinedCall(stream.submit_request(pipelined.request), pipelined.parse_response)

        # Live mode needs a larger window, since the server can skip only frames that it has.
        max_in_flight = (
            wire.MAX_IN_FLIGHT_REQUESTS if self._drop_late else self.server.limits.max_queued_frames
        )
        return RequestSender(requests, submit, on_event, max_in_flight)
