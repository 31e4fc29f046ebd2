"""The asyncio client. It has the methods of `sync.py`, and none blocks the event loop."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Iterator
from contextlib import aclosing
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from siamfast.v1 import tracker_pb2 as pb
from siamfast_client.base import BaseClient, BaseSession, PipelinedCall, raise_for_error
from siamfast_client.encoding import Encoding
from siamfast_client.pipelining import (
    PipelinedRequest,
    generate_frame_requests,
    generate_video_requests,
)
from siamfast_client.transport.request_sender import SenderEvent
from siamfast_client.transport.resumable_stream import ResponseFuture, ResumableStream
from siamfast_core.options import SessionOptions
from siamfast_core.types import Detections, Frame, Ids, Image, TrackResult
from siamfast_core.video import Video
from siamfast_core.video.detector_runner import DetectionIterator, DetectorFunction
from siamfast_core.video.feed import VideoFeed
from siamfast_core.wire import ids_from_proto, result_from_proto


class _AsyncIterableAdapter:
    """Lets the sender thread iterate an async iterable, which runs on the event loop."""

    def __init__(self, frames: AsyncIterable[Image | Frame]) -> None:
        self._frames = aiter(frames)
        self._loop = asyncio.get_running_loop()
        self._read_task: asyncio.Task[object] | None = None
        self._is_cancelled = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Image | Frame:
        try:
            return asyncio.run_coroutine_threadsafe(self._read_next(), self._loop).result()
        except StopAsyncIteration:
            raise StopIteration from None

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._read_task:
            self._read_task.cancel()

    async def _read_next(self) -> Image | Frame:
        if self._is_cancelled:
            raise StopAsyncIteration
        self._read_task = asyncio.current_task()
        return await anext(self._frames)


class AsyncSession(BaseSession):
    """See `Session` for arguments, results and errors. A cancelled call may still apply."""

    def __init__(self, stream: ResumableStream, encoding: Encoding, drop_late: bool) -> None:
        super().__init__(stream, encoding, drop_late)
        self._submit_lock = asyncio.Lock()

    async def init_targets(
        self, image: Image, boxes: ArrayLike, ids: ArrayLike | None = None
    ) -> Ids:
        response = await self._call(lambda: self._builder.build_init_request(image, boxes, ids))
        return ids_from_proto(response.added_ids)

    async def remove_targets(self, ids: ArrayLike) -> None:
        await self._call(lambda: self._builder.build_remove_request(ids))

    async def track(
        self,
        image: Image,
        detections: Detections | None = None,
        frame_id: int | None = None,
        timestamp_s: float | None = None,
    ) -> TrackResult:
        frame = Frame(image, frame_id, detections, timestamp_s)
        return result_from_proto(await self._call(lambda: self._builder.build_track_request(frame)))

    async def track_stream(
        self, frames: Iterable[Image | Frame] | AsyncIterable[Image | Frame]
    ) -> AsyncGenerator[TrackResult, None]:
        """A synchronous iterable is read on another thread, so it may block."""
        await self._wait_for_response(self._stream.open_future)
        source = (
            _AsyncIterableAdapter(frames) if isinstance(frames, AsyncIterable) else iter(frames)
        )
        cancel = source.cancel if isinstance(source, _AsyncIterableAdapter) else None
        requests = generate_frame_requests(source, self._builder)
        async with aclosing(self._run_pipeline(requests, cancel)) as results:
            async for result in results:
                yield result

    async def track_video(
        self,
        source: Video | str | Path,
        boxes: ArrayLike | None = None,
        detector: DetectorFunction | DetectionIterator | None = None,
        *,
        detect_every: int | None = None,
        images: bool = False,
    ) -> AsyncGenerator[TrackResult, None]:
        """The source is opened and read on its own thread, so it blocks no other session."""
        first_frame_id, feeds = (await self._call(pb.TrackRequest)).next_frame_id, []

        def generate_requests() -> Iterator[PipelinedRequest]:
            feeds.append(feed := VideoFeed(source, boxes, detector, detect_every))
            yield from generate_video_requests(feed, first_frame_id, images, self._builder)

        def cancel() -> None:
            for feed in feeds:
                feed.close()

        async with aclosing(self._run_pipeline(generate_requests(), cancel)) as results:
            async for result in results:
                yield result

    async def close(self) -> None:
        await asyncio.to_thread(self._stream.close)

    def __await__(self) -> Generator[object, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._wait_for_response(self._stream.open_future)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run_pipeline(
        self, requests: Iterator[PipelinedRequest], cancel_source: Callable[[], None] | None
    ) -> AsyncGenerator[TrackResult, None]:
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[SenderEvent[PipelinedCall]] = asyncio.Queue()
        sender = self._start_sender(
            requests, lambda event: loop.call_soon_threadsafe(events.put_nowait, event)
        )
        try:
            while (event := await events.get()) is not None:
                if isinstance(event, BaseException):
                    raise event
                for result in event.parse_response(await self._wait_for_response(event.future)):
                    yield result
                sender.release_slot()
        finally:
            sender.stop()
            if cancel_source:
                cancel_source()
            else:
                await asyncio.to_thread(sender.join)

    async def _call(self, build_request: Callable[[], pb.TrackRequest]) -> pb.TrackResponse:
        # The lock is FIFO, so concurrent calls keep their order whatever their encoding time.
        async with self._submit_lock:
            await self._wait_for_response(self._stream.open_future)
            future = self._stream.submit_request(await asyncio.to_thread(build_request))
        return raise_for_error(await self._wait_for_response(future))

    async def _wait_for_response(self, future: ResponseFuture) -> pb.TrackResponse:
        if not future.done():
            try:
                async with asyncio.timeout(self._stream.timeout_s):
                    await asyncio.wrap_future(future)
            except TimeoutError:
                self._stream.handle_timeout(future)
        return future.result()


class AsyncClient(BaseClient):
    """See `Client` for arguments, results and errors."""

    def session(
        self, options: SessionOptions | None = None, *, drop_late: bool = False, resume: bool = True
    ) -> AsyncSession:
        """Open a session, with `async with` or `await`."""
        return AsyncSession(self._open_stream(options, drop_late, resume), self.encoding, drop_late)

    async def server_info(self) -> pb.ServerInfo:
        return await asyncio.to_thread(self._fetch_server_info)

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
