"""The threads that decode. Only the callbacks run on the event loop."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from siamfast_core.errors import InvalidInput, SiamFastError
from siamfast_server.errors import InternalError

log = logging.getLogger(__name__)
type DecodeCallback[T] = Callable[[T | SiamFastError, float], None]
"""Receives the result or the error, and the decoding time in seconds."""


class DecodeThreadPool:
    def __init__(self, thread_count: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._executor = ThreadPoolExecutor(thread_count, "decode")

    def submit[T](self, decode: Callable[[], T], callback: DecodeCallback[T]) -> None:
        self._executor.submit(self._run_task, decode, callback)

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _run_task[T](self, decode: Callable[[], T], callback: DecodeCallback[T]) -> None:
        start_time = time.perf_counter()
        result: T | SiamFastError
        try:
            result = decode()
        except InvalidInput as error:
            result = InvalidInput(str(error))  # The original's traceback references the pixels.
        except Exception:
            log.exception("decoding failed")
            result = InternalError()
        self._loop.call_soon_threadsafe(callback, result, time.perf_counter() - start_time)
