"""The requests of `track_stream` and `track_video`, each paired with its response parser."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from siamfast.v1 import tracker_pb2 as pb
from siamfast_client.encoding import RequestBuilder
from siamfast_core.errors import InvalidInput, Unavailable
from siamfast_core.types import Frame, Image, TrackResult
from siamfast_core.video.feed import PacketRequest, VideoFeed
from siamfast_core.wire import error_from_proto, result_from_proto

type ResponseParser = Callable[[pb.TrackResponse], list[TrackResult]]


class PipelinedRequest(NamedTuple):
    request: pb.TrackRequest
    parse_response: ResponseParser


def generate_frame_requests(
    frames: Iterable[Image | Frame], builder: RequestBuilder
) -> Iterator[PipelinedRequest]:
    for item in frames:
        frame = item if isinstance(item, Frame) else Frame(item)
        # The source may reuse its buffer before the image is returned as `result.image`.
        if isinstance(frame.image, np.ndarray):
            frame = replace(frame, image=frame.image.copy())
        try:
            request = builder.build_track_request(frame)
        except InvalidInput as error:
            yield _build_placeholder(error, frame.frame_id, frame.timestamp_s, frame.image)
        else:
            yield PipelinedRequest(request, partial(_parse_frame_response, frame.image, False))


def generate_video_requests(
    feed: VideoFeed, first_frame_id: int, include_images: bool, builder: RequestBuilder
) -> Iterator[PipelinedRequest]:
    if feed.video.is_sendable:
        packet_requests = feed.read_packets(first_frame_id, include_images)
        yield from _generate_packet_requests(packet_requests, include_images, builder)
        return
    for decoded, request in feed.read_frames(first_frame_id):
        if error := decoded.error:
            yield _build_placeholder(error, request.frame_id, request.timestamp_s, None)
        else:
            image = decoded.to_bgr()
            parse_response = partial(
                _parse_frame_response,
                image if include_images else None,
                len(request.new_boxes) > 0,
                corrupt=decoded.corrupt,
            )
            yield PipelinedRequest(builder.build_image_request(request, image), parse_response)


def _generate_packet_requests(
    packet_requests: Iterable[PacketRequest], include_images: bool, builder: RequestBuilder
) -> Iterator[PipelinedRequest]:
    pending_pictures: dict[int, PacketRequest] = {}

    def parse_response(response: pb.TrackResponse) -> list[TrackResult]:
        if response.HasField("error"):
            raise error_from_proto(response.error)
        results = []
        for frame in response.frames:
            if (picture := pending_pictures.pop(frame.picture_number, None)) is None:
                raise Unavailable(
                    f"the server returned an unknown picture_number, {frame.picture_number}; "
                    "it may be older than this SDK"
                )
            decoded = picture.decoded if include_images else None
            image = decoded.to_bgr() if decoded and not decoded.error else None
            results += _parse_frame_response(image, len(picture.request.new_boxes) > 0, frame)
        return results

    for picture_number, picture in enumerate(packet_requests, 1):
        if picture.yields_frame:
            pending_pictures[picture_number] = picture
        request = builder.build_packet_request(picture.request, picture.packet, picture_number)
        yield PipelinedRequest(request, parse_response)


def _parse_frame_response(
    image: Image | None, adds_targets: bool, response: pb.TrackResponse, corrupt: bool = False
) -> list[TrackResult]:
    result = result_from_proto(response)
    if result.error and adds_targets:
        raise result.error
    return [replace(result, image=image, corrupt=corrupt or result.corrupt)]


def _build_placeholder(
    error: InvalidInput, frame_id: int | None, timestamp_s: float | None, image: Image | None
) -> PipelinedRequest:
    """Return an empty request that keeps a rejected frame in order and fetches its default id."""

    def parse_response(response: pb.TrackResponse) -> list[TrackResult]:
        result_id = frame_id if isinstance(frame_id, int) else response.next_frame_id
        return [TrackResult(result_id, error=error, image=image, timestamp_s=timestamp_s)]

    return PipelinedRequest(pb.TrackRequest(), parse_response)
