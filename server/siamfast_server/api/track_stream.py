"""One `Track` stream: read ahead within the session's limits, and respond in order."""

import asyncio

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.errors import InvalidInput, SiamFastError
from siamfast_core.wire import MAX_IN_FLIGHT_REQUESTS
from siamfast_server.api.calls import Call, deserialize_message
from siamfast_server.api.parsing import parse_request
from siamfast_server.config import ServerConfig
from siamfast_server.resources.budget import MemoryBudget
from siamfast_server.scheduling.admission import should_delay_request
from siamfast_server.scheduling.pipeline import RequestPipeline
from siamfast_server.sessions.request import PendingRequest
from siamfast_server.sessions.session import Session


class TrackStream:
    """The size of the last image or packet is the estimate for the next message."""

    def __init__(
        self,
        call: Call,
        session: Session,
        first_request: PendingRequest,
        pipeline: RequestPipeline,
        config: ServerConfig,
        budget: MemoryBudget,
    ) -> None:
        self._call = call
        self._session = session
        self._pipeline = pipeline
        self._config = config
        self._budget = budget
        self._expected_message_bytes: int | None = None
        self._expected_peak_bytes = 0
        self._final_error: SiamFastError | None = None
        self._response_futures = asyncio.Queue[asyncio.Future[pb.TrackResponse] | None]()
        """In order, followed by None after the reader has ended."""
        self._submit_request(first_request)
        self._reader = asyncio.create_task(self._read_requests())
        self._reader.add_done_callback(lambda _: self._response_futures.put_nowait(None))

    def stop_reading(self, error: SiamFastError) -> None:
        """Accept no more requests. `write_responses` raises `error` after the last response."""
        self._final_error = error
        self._reader.cancel()

    async def write_responses(self, first_response_fields: pb.TrackResponse) -> None:
        is_first = True
        while future := await self._response_futures.get():
            self._session.queue.capacity_released.set()
            response = await future
            if is_first:
                response.MergeFrom(first_response_fields)
                is_first = False
            await self._call.write_response(response.SerializeToString())
        if self._final_error:
            raise self._final_error
        self._reader.result()

    async def _read_requests(self) -> None:
        budget, session = self._budget, self._session
        try:
            while True:
                # While nothing is read, HTTP/2 flow control applies backpressure to the client.
                while (
                    session.queue.reserved_frame_count >= self._config.max_queued_frames
                    or self._response_futures.qsize() >= MAX_IN_FLIGHT_REQUESTS
                    or should_delay_request(budget, session, self._expected_peak_bytes)
                ):
                    await self._wait_for_capacity()
                if (request := await self._read_request()) is None:
                    return
                while should_delay_request(budget, session, request.peak_bytes):
                    await self._wait_for_capacity()
                self._submit_request(request)
        except InvalidInput as error:
            self._final_error = error

    async def _read_request(self) -> PendingRequest | None:
        is_large = self._budget.is_large_message(self._expected_message_bytes)
        if (data := await self._call.read_request(is_large)) is None:
            return None
        message = deserialize_message(pb.TrackRequest, data)
        del data  # Frees one copy before parsing makes another.
        return parse_request(message, self._config)

    def _submit_request(self, request: PendingRequest) -> None:
        self._expected_message_bytes = request.message_bytes or self._expected_message_bytes
        self._expected_peak_bytes = request.peak_bytes
        self._response_futures.put_nowait(request.response_future)
        self._pipeline.submit_request(self._session, request)

    async def _wait_for_capacity(self) -> None:
        self._session.queue.capacity_released.clear()
        await self._session.queue.capacity_released.wait()
