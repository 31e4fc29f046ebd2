"""Encode and corrupt test videos, with the features of camera and phone recordings."""

from fractions import Fraction

import av
import numpy as np

from siamfast_testing.scenes import Scene

SCENE = Scene(256, 144, 2, object_size=32, speed=0.03, seed=1)
FPS = 25
_CODEC_OPTIONS = {
    "libx264": {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0", "crf": "18"},
    "libx265": {"x265-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:log-level=none"},
}


def encode_video(
    path,
    images,
    codec="libx264",
    times_s=None,
    rotation=0,
    rate=FPS,
    pixel_format="yuv420p",
    mirrored=False,
    **context_attributes,
):
    """H.264 and H.265 get B-frames, and a keyframe every 12 frames."""
    time_base = Fraction(1, 90_000)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, Fraction(rate), _CODEC_OPTIONS.get(codec, {"b": "4M"}))
        for index, image in enumerate(images):
            if not index:
                stream.cctx.height, stream.cctx.width = image.shape[:2]
                stream.cctx.pix_fmt = pixel_format
                if times_s:
                    stream.cctx.time_base = time_base
                if rotation or mirrored:
                    stream.set_display_rotation(rotation, hflip=mirrored)
                for name, value in context_attributes.items():
                    setattr(stream.cctx, name, value)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "bgr24")
            if times_s:
                frame.pts, frame.time_base = round(times_s[index] / time_base), time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def corrupt_packet(path, packet_number, start_fraction=0.0):
    """Overwrite one picture with zeros, from `start_fraction` of its bytes on."""
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[packet_number]
        start, end = packet.pos + int(start_fraction * packet.size), packet.pos + packet.size
    data = bytearray(path.read_bytes())
    data[start:end] = bytes(end - start)
    path.write_bytes(data)
