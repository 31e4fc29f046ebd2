"""The acknowledged packets that bring a new decoder to the state of the current one."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.video.bitstream import REFRESH_INTERVALS, HeaderParser
from siamfast_core.wire import CODEC_NAMES

MAX_MEMORY_BYTES = 64 * 2**20
"""Packets beyond this size are written to a `SpillStorage`."""
MAX_LOG_BYTES = 2**30
MAX_LOG_PACKETS = 50_000
"""Beyond either limit the log is cleared. A resumed video then has errors until a keyframe."""


class SpillStorage(Protocol):
    """Append-only storage that the driver provides. Creation and writes may raise `OSError`."""

    def append(self, data: bytes) -> int:
        """Store `data`, and return its offset."""

    def read(self, offset: int, size: int) -> bytes: ...


@dataclass(slots=True, eq=False)
class _Entry:
    content: pb.TrackRequest | tuple[SpillStorage, int]
    size: int
    is_keyframe: bool
    is_intra: bool
    completion_packet_count: int | None
    """The log's `packet_count` when its picture's result arrived. None until then."""

    def load_request(self) -> pb.TrackRequest:
        request = pb.TrackRequest()
        if isinstance(self.content, tuple):
            storage, offset = self.content
            request.ParseFromString(storage.read(offset, self.size))
        else:
            request.CopyFrom(self.content)
        return request


class LogPosition(NamedTuple):
    entries: tuple[_Entry, ...] = ()
    packet_count: int = 0

    def build_replay_requests(self) -> Iterator[pb.TrackRequest]:
        for entry in self.entries:
            request = entry.load_request()
            request.packet.replayed = True
            request.packet.hidden = (
                entry.completion_packet_count is not None
                and entry.completion_packet_count <= self.packet_count
            )
            yield request


class PacketLog:
    def __init__(self, create_spill_storage: Callable[[], SpillStorage]) -> None:
        self._create_spill_storage = create_spill_storage
        self._entries: list[_Entry] = []
        self._pending_entries: dict[int, _Entry] = {}
        """The entries whose picture has no result yet, by `picture_number`."""
        self._packet_count = self._total_bytes = 0
        self._spill_storage: SpillStorage | None = None

    def get_position(self) -> LogPosition:
        return LogPosition(tuple(self._entries), self._packet_count)

    def record_response(self, request: pb.TrackRequest, response: pb.TrackResponse) -> None:
        packet = request.packet
        self._packet_count += 1
        if packet.starts_video or packet.ends_video:
            self._pending_entries.clear()
            self._retain_entries([])
        if packet.ends_video:
            return
        is_intra = packet.keyframe and (
            HeaderParser(CODEC_NAMES[packet.codec]).parse_packet(packet.data).is_intra
        )
        entry = _Entry(
            request, request.ByteSize(), packet.keyframe, is_intra, 0 if packet.hidden else None
        )
        self._entries.append(entry)
        self._total_bytes += entry.size
        if not packet.hidden:
            self._pending_entries[packet.picture_number] = entry
        for frame in response.frames:
            if completed_entry := self._pending_entries.pop(frame.picture_number, None):
                completed_entry.completion_packet_count = self._packet_count
                if completed_entry.is_keyframe and not frame.HasField("error"):
                    self._trim_to_keyframe(completed_entry)
        is_full = self._total_bytes > MAX_LOG_BYTES or len(self._entries) > MAX_LOG_PACKETS
        if is_full or (
            self._total_bytes > MAX_MEMORY_BYTES and not self._try_spill(entry, request)
        ):
            self._retain_entries(list(self._pending_entries.values()))

    def _try_spill(self, entry: _Entry, request: pb.TrackRequest) -> bool:
        with suppress(OSError):
            storage = self._spill_storage = self._spill_storage or self._create_spill_storage()
            entry.content = storage, storage.append(request.SerializeToString())
            return True
        return False

    def _trim_to_keyframe(self, keyframe: _Entry) -> None:
        """Once a keyframe is displayed, no later frame refers to a picture before it.

        Intra refresh is gradual, so it also needs earlier keyframes.
        """
        index = self._entries.index(keyframe)
        if not keyframe.is_intra:
            keyframe_indices = [i for i in range(index) if self._entries[i].is_keyframe]
            index = keyframe_indices[-REFRESH_INTERVALS:][0] if keyframe_indices else 0
        pending_entries = [
            entry for entry in self._entries[:index] if entry.completion_packet_count is None
        ]
        self._retain_entries(pending_entries + self._entries[index:])

    def _retain_entries(self, entries: list[_Entry]) -> None:
        self._entries, self._spill_storage = entries, None
        self._total_bytes = sum(entry.size for entry in entries)
