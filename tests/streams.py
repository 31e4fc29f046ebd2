"""H.264 and H.265 streams with a chosen GOP structure, container and timestamp pattern."""

from fractions import Fraction
from functools import cache
from io import BytesIO
from typing import NamedTuple

import av
import numpy as np
from hypothesis import strategies as st

from siamfast_testing.scenes import Scene

SCENE = Scene(160, 128, 1, object_size=32, speed=0.02, seed=1)
FRAME_COUNT = 64
FRAME_MS = 40
GOP_PARAMETERS = {
    "no B-frames": "bframes=0:open-gop=0",
    "closed": "bframes=3:open-gop=0",
    "open": "bframes=3:open-gop=1",
    "intra refresh": "bframes=0:intra-refresh=1:ref=1",
    "one keyframe": "bframes=2:keyint=1000",
}
TIMESTAMP_PATTERNS = {
    "even": lambda index: FRAME_MS * index,
    "restart": lambda index: FRAME_MS * (index + 750 if index < 24 else index - 24),
    "repeated": lambda index: FRAME_MS * (index % 24),
    "hours off": lambda index: FRAME_MS * index + 36_000_000 * (index == 22),
    "zero": lambda index: FRAME_MS * (index + 100) * (index != 28),
    "bursts": lambda index: 5 * FRAME_MS * (index // 5) + index % 5,
    "constant": lambda index: 1000,
}
"""Milliseconds by frame index."""


class StreamSpec(NamedTuple):
    encoder: str = "libx264"
    gop: str = "closed"
    container: str = "mp4"
    timestamps: str = "even"
    is_cut: bool = False
    """The stream is copied from its second keyframe on."""


STREAM_SPECS = st.builds(
    StreamSpec,
    st.sampled_from(["libx264", "libx265"]),
    st.sampled_from(list(GOP_PARAMETERS)),
    st.sampled_from(["mp4", "mkv", "ts"]),
    st.sampled_from(list(TIMESTAMP_PATTERNS)),
    st.booleans(),
)


@cache
def encode_source_stream(encoder, gop, repeats_headers=False):
    parameters = f"keyint=12:b-adapt=0:scenecut=0:{GOP_PARAMETERS[gop]}"
    parameters += ":repeat-headers=1" * repeats_headers
    if encoder == "libx265":
        parameters += ":log-level=none:pools=none:frame-threads=1"
    output, options = BytesIO(), {f"{encoder[3:]}-params": parameters, "preset": "veryfast"}
    with av.open(output, "w", format="matroska") as container:
        stream = container.add_stream(encoder, 1000 // FRAME_MS, options)
        stream.cctx.width, stream.cctx.height, stream.cctx.thread_count = 160, 128, 1
        for image in SCENE.render_frames(FRAME_COUNT):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode(None))
    return output.getvalue()


def write_stream(directory, spec):
    path = directory / f"stream.{spec.container}"
    get_timestamp_ms = TIMESTAMP_PATTERNS[spec.timestamps]
    source_file = BytesIO(encode_source_stream(spec.encoder, spec.gop, spec.container == "ts"))
    # An edit list would trim the frames whose timestamps are below the first one's.
    options = {"use_editlist": "0"} if spec.container == "mp4" and spec.timestamps != "even" else {}
    with (
        av.open(source_file) as source,
        av.open(str(path), "w", container_options=options) as container,
    ):
        stream = container.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        keyframe_indices = [index for index, packet in enumerate(packets) if packet.is_keyframe]
        first_index = keyframe_indices[:2][-1] if spec.is_cut else 0
        for index, packet in enumerate(packets[first_index:]):
            frame_index = round(packet.pts * packet.time_base * 1000 / FRAME_MS)
            packet.stream, packet.time_base = stream, Fraction(1, 1000)
            # Muxers need increasing decoding times that are below the display times.
            packet.pts, packet.dts = 100 + get_timestamp_ms(frame_index), index
            container.mux(packet)
    return path


def decode_with_ffmpeg(path):
    """The reference: each frame's BGR pixels, and its time."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
        return [frame.to_ndarray(format="bgr24") for frame in frames], [f.time for f in frames]


def assert_same_frames(images, expected_images):
    assert len(images) == len(expected_images)
    assert [
        i for i, image in enumerate(images) if not np.array_equal(image, expected_images[i])
    ] == []


def _encode_golomb(*values):
    return "".join(f"{value + 1:0{2 * (value + 1).bit_length() - 1}b}" for value in values)


def _pack_bits(bits):
    return int(bits + "0" * (-len(bits) % 8), 2).to_bytes((len(bits) + 7) // 8)


def write_field_coded_stream(path, frame_count):
    """H.264 with one uncompressed picture per field (PAFF), which x264 cannot write."""
    sps = _encode_golomb(0, 0, 0, 0, 1) + "0" + _encode_golomb(160 // 16 - 1, 128 // 32 - 1)
    parameter_sets = b"\0\0\0\1\x67\x4d\0\x1e" + _pack_bits(sps + "001001")
    parameter_sets += b"\0\0\0\1\x68" + _pack_bits("11001110001110001")
    pcm_type = _encode_golomb(25)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25)
        stream.cctx.width, stream.cctx.height = 160, 128
        for index, image in enumerate(SCENE.render_frames(frame_count)):
            for is_bottom in (0, 1):
                luma = np.clip(image[is_bottom::2, :, 1], 16, 235)
                blocks = luma.reshape(4, 16, 10, 16).swapaxes(1, 2).reshape(-1, 256)
                header = _encode_golomb(0, 7, 0) + "00001"
                header += "100010" if is_bottom else "0" + _encode_golomb(index % 2) + "000000"
                data = b"\0\0\0\1\x61" if is_bottom else parameter_sets + b"\0\0\0\1\x65"
                for block_index, block in enumerate(blocks):
                    data += _pack_bits(pcm_type if block_index else f"{header}1{pcm_type}")
                    data += block.tobytes() + b"\x80" * 128
                packet = av.Packet(data + b"\x80")
                packet.stream, packet.time_base = stream, Fraction(1, 50)
                packet.pts = packet.dts = 2 * index + is_bottom
                container.mux(packet)
    return path
