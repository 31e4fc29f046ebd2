"""Validate an untrusted request, as far as that needs neither its session nor its pixels."""

from collections.abc import Sized

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.checks import (
    CheckedDetections,
    check_detections,
    check_frame_id,
    check_targets,
    check_timestamp,
    check_unique_ids,
)
from siamfast_core.errors import InvalidInput, Overloaded, SiamFastError
from siamfast_core.request import Request
from siamfast_core.types import Detections
from siamfast_core.wire import boxes_from_proto, floats_from_proto, ids_from_proto
from siamfast_server.config import ServerConfig
from siamfast_server.decoding.images import parse_image
from siamfast_server.decoding.video import WirePacket
from siamfast_server.sessions.request import PacketRequest, PendingRequest, RequestStatus


def parse_request(message: pb.TrackRequest, config: ServerConfig) -> PendingRequest:
    """Return an invalid request as REJECTED, because its response must be sent in order."""
    has_image, has_packet = message.HasField("image"), message.HasField("packet")
    is_tracked = has_packet or (has_image and not message.skip_tracking)
    status = RequestStatus.DECODING if has_image or has_packet else RequestStatus.READY
    request, packet = PendingRequest(Request(is_tracked), status), None
    try:
        frame_id = check_frame_id(message.frame_id) if message.HasField("frame_id") else None
        timestamp_s = (
            check_timestamp(message.timestamp_s) if message.HasField("timestamp_s") else None
        )
        request.arguments = Request(is_tracked, frame_id, timestamp_s)
        if has_packet:
            if has_image or message.skip_tracking or frame_id is not None:
                raise InvalidInput(
                    "packet cannot be combined with image, frame_id or skip_tracking"
                )
            packet = WirePacket.from_proto(message.packet, timestamp_s)
            request.picture_number = message.packet.picture_number
        has_frame = has_image or has_packet
        request.arguments = _parse_edits(request.arguments, message, has_frame, config)
        if has_image:
            request.image = parse_image(message.image, config.max_frame_pixels)
            request.message_bytes = request.image.received_bytes
    except SiamFastError as error:
        request.reject(error.with_traceback(None))
    return _create_packet_request(packet, request, config) if packet else request


def _create_packet_request(
    packet: WirePacket, picture: PendingRequest, config: ServerConfig
) -> PacketRequest:
    """A rejected picture is still decoded if its size is valid, since later ones reference it."""
    request = PacketRequest(Request(), RequestStatus.DECODING, packet=packet, picture=picture)
    try:
        request.decoder_bytes = packet.estimate_decoder_bytes(config.max_frame_pixels)
        request.message_bytes = len(packet.packet.data) if packet.packet else 0
    except InvalidInput as error:
        request.reject_picture(error.with_traceback(None))
    return request


def _parse_edits(
    arguments: Request, message: pb.TrackRequest, has_frame: bool, config: ServerConfig
) -> Request:
    if message.remove_ids:
        _check_count(config, "max_targets", "ids to remove", (), message.remove_ids)
        arguments = arguments._replace(
            remove_ids=check_unique_ids(ids_from_proto(message.remove_ids))
        )
    if message.HasField("add_targets"):
        arguments = _parse_new_targets(arguments, message.add_targets, config)
        if len(arguments.new_boxes) and not has_frame:
            raise InvalidInput("new targets need the image or packet that shows them")
    if message.HasField("detections"):
        if not arguments.track:
            raise InvalidInput("detections must come with a frame to track")
        arguments = arguments._replace(detections=_parse_detections(message.detections, config))
    return arguments


def _check_count(
    config: ServerConfig, setting_name: str, item_name: str, coordinates: Sized, *columns: Sized
) -> None:
    count = max(len(coordinates) // 4, *map(len, columns))
    if count > getattr(config, setting_name):
        raise Overloaded(f"{count} {item_name} exceed {config.describe_limit(setting_name)}")


def _parse_new_targets(arguments: Request, targets: pb.NewTargets, config: ServerConfig) -> Request:
    _check_count(config, "max_targets", "targets", targets.boxes_px, targets.ids, targets.class_ids)
    boxes, ids = check_targets(
        boxes_from_proto(targets.boxes_px), ids_from_proto(targets.ids) if targets.ids else None
    )
    class_ids = ids_from_proto(targets.class_ids) if targets.class_ids else None
    if class_ids is not None and len(class_ids) != len(boxes):
        raise InvalidInput(f"got {len(class_ids)} class_ids for {len(boxes)} boxes")
    return arguments._replace(new_boxes=boxes, new_ids=ids, new_class_ids=class_ids)


def _parse_detections(message: pb.Detections, config: ServerConfig) -> CheckedDetections:
    _check_count(
        config, "max_detections", "detections", message.boxes_px, message.scores, message.class_ids
    )
    return check_detections(
        Detections(
            boxes_from_proto(message.boxes_px),
            floats_from_proto(message.scores),
            ids_from_proto(message.class_ids) if message.class_ids else None,
            message.frame_id if message.HasField("frame_id") else None,
        )
    )
