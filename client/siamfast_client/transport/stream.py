"""One bidirectional `Track` RPC."""

import queue

import grpc

from siamfast.v1 import tracker_pb2 as pb
from siamfast_client.transport.channel import Channel
from siamfast_core.errors import Unavailable


class TrackStream:
    """Any thread may send or cancel. Only one thread may receive."""

    def __init__(self, channel: Channel, session_id: str) -> None:
        self._channel = channel
        self._requests: queue.SimpleQueue[pb.TrackRequest | None] = queue.SimpleQueue()
        self._call = channel.stub.Track(
            iter(self._requests.get, None), metadata=channel.build_session_metadata(session_id)
        )

    def send_request(self, request: pb.TrackRequest) -> None:
        self._requests.put(request)

    def receive_response(self) -> pb.TrackResponse:
        """Block until the next response. Raises a `SiamFastError` when the stream ends."""
        try:
            return next(self._call)
        except grpc.RpcError as error:
            raise self._channel.convert_rpc_error(error) from None
        except StopIteration:
            raise Unavailable(f"{self._channel.address} ended the stream") from None

    def half_close(self) -> None:
        self._requests.put(None)

    def cancel(self) -> None:
        self._call.cancel()
        self.half_close()
