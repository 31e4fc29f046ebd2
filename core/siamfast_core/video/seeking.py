"""Choose the packets that start a video, by counting frames and never by timestamp."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from siamfast_core.video.bitstream import REFRESH_INTERVALS, HeaderParser
from siamfast_core.video.decoder import NOT_RECOVERED, Decoder
from siamfast_core.video.packets import Packet

MAX_RECOVERY_FRAMES = 1000
"""After this many undecodable pictures at the start, further ones are reported as lost."""


class SeekPoint(NamedTuple):
    packet_index: int
    frame_index: int
    """The number of frames that are displayed before any picture from this packet on."""


def hide_first_frames(packets: Iterable[Packet], frame_count: int | None) -> Iterator[Packet]:
    """Hide `frame_count` frames, and mark the packet of the first intact frame after them.

    With None, hide the pictures that need frames from before the first keyframe, which FFmpeg
    does not display. Packets are decoded only up to the marked frame.
    """
    remaining_packets, decoder = iter(packets), Decoder[int](low_latency=True)
    buffered: dict[int, Packet] = {}
    resolved_numbers: set[int] = set()
    hidden_count, index = 0, 0
    while True:
        if (packet := next(remaining_packets, None)) is not None:
            buffered[index := index + 1] = packet
        for decoded, packet_number in decoder.decode(packet, index) if packet else decoder.flush():
            if frame_count is None:
                is_hidden = decoded.frame is None and decoded.loss_reason == NOT_RECOVERED
                is_hidden &= hidden_count < MAX_RECOVERY_FRAMES
            else:
                is_hidden = hidden_count < frame_count
            hidden_count += is_hidden
            is_first = not is_hidden and decoded.frame is not None
            buffered[packet_number] = buffered[packet_number]._replace(
                hidden=is_hidden, is_first_frame=is_first
            )
            resolved_numbers.add(packet_number)
            if is_first:
                packet = None
                break
        if packet is None:
            break
        for packet_number in list(buffered):
            if not (buffered[packet_number].hidden or packet_number in resolved_numbers):
                break
            resolved_numbers.discard(packet_number)
            yield buffered.pop(packet_number)
    del decoder
    yield from buffered.values()
    yield from remaining_packets


def find_seek_point(packets: Iterable[Packet], frame_index: int) -> tuple[SeekPoint, int]:
    """Return where decoding must start, and the frames counted up to `frame_index`.

    An open GOP's leading pictures, and intra refresh, need earlier keyframes too.
    """
    points = deque([SeekPoint(0, 0)], maxlen=REFRESH_INTERVALS + 1)
    frame_count = 0
    for packet_index, packet in enumerate(packets):
        if packet.keyframe and not packet.hidden:
            header = HeaderParser(packet.codec).parse_packet(packet.data)
            while len(points) > (0 if header.is_idr else 1 if header.is_intra else len(points)):
                points.popleft()
            points.append(SeekPoint(packet_index, frame_count))
        frame_count += not packet.hidden
        if frame_count > frame_index:
            break
    return points[0], frame_count
