"""Submit requests from a separate thread, so that a blocking source delays no response."""

import threading
from collections.abc import Callable, Iterator

_JOIN_TIMEOUT_S = 1.0

type SenderEvent[Call] = Call | BaseException | None
"""A submitted call, an exception from the source or from `submit`, or None at the source's end."""


class RequestSender[Request, Call]:
    def __init__(
        self,
        requests: Iterator[Request],
        submit: Callable[[Request], Call],
        on_event: Callable[[SenderEvent[Call]], object],
        max_in_flight: int,
    ) -> None:
        """Start the thread. Each submitted request occupies a slot until `release_slot`."""
        self._requests = requests
        self._submit = submit
        self._on_event = on_event
        self._free_slots = threading.Semaphore(max_in_flight)
        self._lock = threading.Lock()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="siamfast-sender", daemon=True)
        self._thread.start()

    def release_slot(self) -> None:
        self._free_slots.release()

    def stop(self) -> None:
        """Neither `submit` nor `on_event` is called after this returns."""
        with self._lock:
            self._is_stopped = True
        self._free_slots.release()

    def join(self) -> None:
        """Wait for a read of the source to finish, since the caller may close the source next."""
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_TIMEOUT_S)

    def _run(self) -> None:
        final_event: BaseException | None = None
        try:
            while self._free_slots.acquire() and not self._is_stopped:
                request = next(self._requests)
                with self._lock:
                    if not self._is_stopped:
                        self._on_event(self._submit(request))
        except StopIteration:
            pass
        except BaseException as error:
            final_event = error
        self._requests = iter(())  # Releasing the generator closes its video.
        with self._lock:
            if not self._is_stopped:
                self._on_event(final_event)
