"""A video file, a directory of images, or a camera that is reconnected when it disconnects."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import islice
from pathlib import Path

from siamfast_core.backoff import ExponentialBackoff
from siamfast_core.errors import InvalidInput, Unavailable
from siamfast_core.types import Pixels
from siamfast_core.video.connection import DEFAULT_FPS, Connection, OpenError
from siamfast_core.video.decoder import Decoder
from siamfast_core.video.image_directory import list_images, read_image
from siamfast_core.video.packets import DecodedFrame, Packet
from siamfast_core.video.redaction import redact_url
from siamfast_core.video.seeking import find_seek_point, hide_first_frames

log = logging.getLogger(__name__)
MIN_BACKOFF_S, MAX_BACKOFF_S = 0.2, 5.0
DEFAULT_RECONNECT_S = 60.0


class Video:
    """An iterable of BGR frames. Each iteration reopens the source, and a file starts again."""

    def __init__(
        self,
        source: str | Path,
        start: int = 0,
        reconnect_s: float = DEFAULT_RECONNECT_S,
        ca_file: str | Path | None = None,
    ) -> None:
        """Open a source.

        Args:
            source: A video file, a directory of images or a camera's URL.
            start: The number of a file's frames to skip.
            reconnect_s: How long a camera may stay disconnected before `Unavailable` is raised.
            ca_file: A PEM file with the certificate to trust for a camera that uses TLS.

        Raises:
            InvalidInput: `source` cannot be opened, `ca_file` does not exist, or `start` is past
                the last frame or is set for a live source.
        """
        self._source, self._start, self._reconnect_s = str(source), start, reconnect_s
        self._ca_file = ca_file
        is_url = "://" in self._source
        self.name = redact_url(self._source) if is_url else self._source
        """The path, or the URL without credentials."""
        self.fps, self.is_live, self.is_sendable = DEFAULT_FPS, False, False
        self.frame_count: int | None = None
        """As the container declares it, which may be an estimate."""
        self.files = [] if is_url else [Path(source)]
        self._stored_aspect_ratio = Fraction(1)
        self._stop_event = threading.Event()
        self._unread_connection: Connection | None = None
        if not is_url and not Path(source).exists():
            raise InvalidInput(f"{self.name} does not exist")
        if ca_file and not Path(ca_file).is_file():
            raise InvalidInput(f"the certificate file {ca_file} does not exist")
        self._is_directory = not is_url and Path(source).is_dir()
        if self._is_directory:
            self.files = list_images(Path(source))
            self.frame_count = self._subtract_start(len(self.files))
            if not self.files:
                raise InvalidInput(f"{self.name} holds no images")
            return
        connection = self._unread_connection = self._connect()
        self.fps, self.frame_count = connection.fps, self._subtract_start(connection.frame_count)
        self.is_live, self.is_sendable = connection.is_live, connection.is_sendable
        self._stored_aspect_ratio = connection.stored_aspect_ratio
        if start and self.is_live:
            raise InvalidInput(f"{self.name} is live, so it cannot start at a later frame")

    def read_sample_aspect_ratio(self) -> Fraction:
        """Return a pixel's displayed width over its height, in the rotated frame."""
        if self._stored_aspect_ratio == 1 or self.is_live:
            return self._stored_aspect_ratio
        with self._connect() as connection:
            items = connection.read_packets() if self.is_sendable else connection.read_frames()
            first = next(items, None)
        is_transposed = first is not None and first.orientation.rotation_degrees % 180
        return 1 / self._stored_aspect_ratio if is_transposed else self._stored_aspect_ratio

    def __iter__(self) -> Iterator[Pixels]:
        """A file's lost frame repeats the previous one, so the others keep their indices."""
        image = None
        for decoded in self.read_frames():
            if decoded.error:
                log.warning("%s: %s", self.name, decoded.error)
            else:
                image = decoded.to_bgr()
            if image is not None and not (decoded.error and self.is_live):
                yield image.copy() if decoded.error else image
        if image is None and not self._stop_event.is_set():
            raise InvalidInput(f"{self.name} holds no frame that can be decoded")

    def read_frames(self) -> Iterator[DecodedFrame]:
        """Yield frames in display order, with timestamps."""
        if self._is_directory:
            yield from self._read_images()
        elif not self.is_sendable:
            yield from islice(
                filter(None, self._read_with_reconnection(Connection.read_frames)),
                self._start,
                None,
            )
        else:
            decoder = Decoder[None](low_latency=self.is_live)
            for packet in self.read_packets():
                frames = decoder.decode(packet, None) if packet else decoder.flush()
                yield from (decoded for decoded, _ in frames)

    def read_packets(self) -> Iterator[Packet | None]:
        """Requires `is_sendable`. A None item ends the video, or one connection to its camera."""
        return self._read_with_reconnection(self._read_packets_from_start)

    def stop(self) -> None:
        """End the iteration as if the video had ended. Thread-safe."""
        self._stop_event.set()

    def _connect(self) -> Connection:
        return Connection(self._source, self.name, self._ca_file)

    def _subtract_start(self, frame_count: int | None) -> int | None:
        if self._start and frame_count and self._start >= frame_count:
            raise InvalidInput(
                f"{self.name} has {frame_count} frames, so it cannot start after {self._start}"
            )
        return frame_count and frame_count - self._start

    def _read_images(self) -> Iterator[DecodedFrame]:
        for index, path in islice(enumerate(self.files), self._start, None):
            if self._stop_event.is_set():
                return
            try:
                decoded = DecodedFrame(index / self.fps, read_image(path))
            except InvalidInput as error:
                decoded = DecodedFrame(index / self.fps, None, loss_reason=str(error))
            yield decoded

    def _read_packets_from_start(self, connection: Connection) -> Iterator[Packet]:
        packets = hide_first_frames(connection.read_packets(), None)
        if not self._start:
            return packets
        with self._connect() as scan:
            point, frame_count = find_seek_point(
                hide_first_frames(scan.read_packets(), None), self._start
            )
        self._subtract_start(frame_count)
        unmarked_packets = (
            packet._replace(is_first_frame=False)
            for packet in islice(packets, point.packet_index, None)
        )
        return hide_first_frames(unmarked_packets, self._start - point.frame_index)

    def _read_with_reconnection[Item: (Packet, DecodedFrame)](
        self, read_items: Callable[[Connection], Iterable[Item]]
    ) -> Iterator[Item | None]:
        """Timestamps continue across reconnections, by the wall clock."""
        connection: Connection | None = self._unread_connection or self._connect()
        self._unread_connection = None
        offset_s, last_timestamp_s, last_received_time = 0.0, None, time.monotonic()
        while connection:
            with connection:
                for index, item in enumerate(read_items(connection)):
                    if self._stop_event.is_set():
                        break
                    if index == 0 and last_timestamp_s is not None:
                        offset_s = last_timestamp_s + time.monotonic() - last_received_time
                    last_timestamp_s = item.timestamp_s + offset_s
                    yield item._replace(timestamp_s=last_timestamp_s) if offset_s else item
                    last_received_time = time.monotonic()
            yield None
            if self._stop_event.is_set():
                return
            if not self.is_live:
                if connection.read_error:
                    raise InvalidInput(
                        f"cannot read {self.name} to its end: {connection.read_error}"
                    )
                return
            reason = connection.read_error or "it ended its stream"
            connection = self._reconnect(reason, last_received_time)

    def _reconnect(self, reason: str, last_received_time: float) -> Connection | None:
        log.warning("%s disconnected (%s): reconnecting", self.name, reason)
        backoff = ExponentialBackoff(MIN_BACKOFF_S, MAX_BACKOFF_S)
        while time.monotonic() - last_received_time < self._reconnect_s:
            if self._stop_event.wait(backoff.get_next_delay()):
                return None
            try:
                connection = self._connect()
            except OpenError as error:
                reason = error.reason
                continue
            if connection.is_sendable or not self.is_sendable:
                return connection
            connection.close()
            raise Unavailable(f"{self.name} reconnected with another codec, {connection.codec}")
        raise Unavailable(
            f"{self.name} has been disconnected for {self._reconnect_s:g} s: {reason}"
        )
