"""Which video packets are replayed after a failure, and with which flags."""

import pytest

from siamfast.v1 import tracker_pb2 as pb
from siamfast_client.protocol import packet_log
from siamfast_client.protocol.packet_log import PacketLog
from siamfast_client.transport.spill_file import SpillFile

HEVC_IDR, HEVC_TRAILING = b"\0\0\1\x26\1\x80", b"\0\0\1\2\1\x80"


def record_packet(log, picture_number, completed_numbers, is_keyframe=False):
    packet = pb.VideoPacket(
        codec=pb.VIDEO_CODEC_H265,
        data=HEVC_IDR if is_keyframe else HEVC_TRAILING,
        keyframe=is_keyframe,
        picture_number=picture_number,
    )
    frames = [pb.TrackResponse(picture_number=number) for number in completed_numbers]
    log.record_response(pb.TrackRequest(packet=packet), pb.TrackResponse(frames=frames))


def get_hidden_flags(position):
    packets = [request.packet for request in position.build_replay_requests()]
    assert all(packet.replayed for packet in packets)
    return {packet.picture_number: packet.hidden for packet in packets}


@pytest.mark.parametrize("max_memory_bytes", [2**20, 0], ids=["memory", "disk"])
def test_replay_hides_the_pictures_completed_at_its_position(monkeypatch, max_memory_bytes):
    monkeypatch.setattr(packet_log, "MAX_MEMORY_BYTES", max_memory_bytes)
    log = PacketLog(SpillFile)
    record_packet(log, 1, [], is_keyframe=True)
    record_packet(log, 2, [1])
    snapshot_position = log.get_position()
    record_packet(log, 3, [3, 2])
    record_packet(log, 4, [], is_keyframe=True)
    assert get_hidden_flags(log.get_position()) == {1: True, 2: True, 3: True, 4: False}
    record_packet(log, 5, [4])
    assert get_hidden_flags(log.get_position()) == {4: True, 5: False}
    assert get_hidden_flags(snapshot_position) == {1: True, 2: False}


def test_storage_failure_retains_only_pending_pictures(monkeypatch):
    def create_failing_storage():
        raise OSError("no space left on device")

    log = PacketLog(create_failing_storage)
    record_packet(log, 1, [], is_keyframe=True)
    monkeypatch.setattr(packet_log, "MAX_MEMORY_BYTES", 0)
    record_packet(log, 2, [1])
    assert get_hidden_flags(log.get_position()) == {2: False}
