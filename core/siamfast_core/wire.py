"""Protocol constants and protobuf conversions that the server and the SDK share."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import grpc
import numpy as np

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.errors import InvalidInput, Overloaded, SessionLost, SiamFastError, Unavailable
from siamfast_core.options import SessionOptions
from siamfast_core.request import Request
from siamfast_core.types import Floats, Ids, TrackResult

SERVICE_NAME = "siamfast.v1.Tracker"
SESSION_HEADER = "x-session-id"
AUTHORIZATION_HEADER = "authorization"
BEARER_PREFIX = "Bearer "
MAX_IN_FLIGHT_REQUESTS = 64
"""The limit on one stream's requests that are read but have no response, skipped ones included."""
FRAMING_BYTES = 256
"""An upper bound on the size of a request's tags, lengths and scalar fields."""
MIN_PING_INTERVAL_S = 0.25
CODECS = {"h264": pb.VIDEO_CODEC_H264, "hevc": pb.VIDEO_CODEC_H265}
CODEC_NAMES = {value: name for name, value in CODECS.items()}

_ERROR_MAPPINGS = [
    (InvalidInput, pb.ERROR_CODE_INVALID_INPUT, grpc.StatusCode.INVALID_ARGUMENT),
    (Overloaded, pb.ERROR_CODE_OVERLOADED, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (SessionLost, pb.ERROR_CODE_SESSION_LOST, grpc.StatusCode.NOT_FOUND),
    (Unavailable, pb.ERROR_CODE_UNAVAILABLE, grpc.StatusCode.UNAVAILABLE),
]
_ERROR_TYPE_BY_CODE = {code: error_type for error_type, code, _ in _ERROR_MAPPINGS}
_ERROR_TYPE_BY_STATUS = {status: error_type for error_type, _, status in _ERROR_MAPPINGS} | {
    grpc.StatusCode.ABORTED: SessionLost,
    grpc.StatusCode.ALREADY_EXISTS: InvalidInput,
    grpc.StatusCode.UNAUTHENTICATED: InvalidInput,
}


def build_keepalive_options(detection_time_s: float) -> list[tuple[str, int]]:
    """Return channel options that detect a dead peer within about `detection_time_s`."""
    interval_ms = round(1000 * max(detection_time_s / 2, 2 * MIN_PING_INTERVAL_S))
    return [
        ("grpc.keepalive_time_ms", interval_ms),
        ("grpc.keepalive_timeout_ms", interval_ms),
        # gRPC applies this timeout to keepalive pings.
        ("grpc.http2.ping_timeout_ms", interval_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def error_to_proto(error: SiamFastError) -> pb.Error:
    code = next(code for error_type, code, _ in _ERROR_MAPPINGS if isinstance(error, error_type))
    return pb.Error(code=code, message=str(error))


def error_from_proto(error: pb.Error) -> SiamFastError:
    return _ERROR_TYPE_BY_CODE.get(error.code, Unavailable)(error.message)


def error_to_status(error: SiamFastError) -> grpc.StatusCode:
    return next(
        status for error_type, _, status in _ERROR_MAPPINGS if isinstance(error, error_type)
    )


def error_from_status(status: grpc.StatusCode, details: str) -> SiamFastError:
    """Proxies report a lost server under many codes, so any other code means `Unavailable`."""
    return _ERROR_TYPE_BY_STATUS.get(status, Unavailable)(details)


def ids_from_proto(values: Sequence[int]) -> Ids:
    return np.fromiter(values, np.int64, len(values))


def floats_from_proto(values: Sequence[float]) -> Floats:
    return np.fromiter(values, np.float32, len(values))


def boxes_from_proto(values: Sequence[float]) -> Floats:
    if len(values) % 4:
        raise InvalidInput(f"boxes_px must hold four values per box, got {len(values)} values")
    return floats_from_proto(values).reshape(-1, 4)


def request_to_proto(request: Request) -> pb.TrackRequest:
    """Convert everything except the image, which the caller adds."""
    message = pb.TrackRequest(
        frame_id=request.frame_id,
        timestamp_s=request.timestamp_s,
        remove_ids=request.remove_ids.tolist(),
        skip_tracking=not request.track,
    )
    if len(request.new_boxes):
        message.add_targets.boxes_px.extend(request.new_boxes.ravel().tolist())
        message.add_targets.ids.extend(() if request.new_ids is None else request.new_ids.tolist())
    if (detections := request.detections) is not None:
        message.detections.CopyFrom(
            pb.Detections(
                boxes_px=detections.boxes.ravel().tolist(),
                scores=detections.scores.tolist(),
                class_ids=detections.class_ids.tolist(),
                frame_id=detections.frame_id,
            )
        )
    return message


def targets_to_proto(result: TrackResult) -> pb.Targets:
    return pb.Targets(
        ids=result.ids.tolist(),
        boxes_px=result.boxes.ravel().tolist(),
        scores=result.scores.tolist(),
        states=result.states.tolist(),
        class_ids=result.class_ids.tolist(),
    )


def result_from_proto(response: pb.TrackResponse) -> TrackResult:
    timestamp_s = response.timestamp_s if response.HasField("timestamp_s") else None
    if response.HasField("error"):
        error = error_from_proto(response.error)
        return TrackResult(response.frame_id, error=error, timestamp_s=timestamp_s)
    targets = response.targets
    has_detections_error = response.HasField("detections_error")
    return TrackResult(
        frame_id=response.frame_id,
        ids=ids_from_proto(targets.ids),
        boxes=boxes_from_proto(targets.boxes_px),
        scores=floats_from_proto(targets.scores),
        states=np.fromiter(targets.states, np.uint8, len(targets.states)),
        class_ids=ids_from_proto(targets.class_ids),
        removed_ids=ids_from_proto(response.removed_ids),
        skipped=response.skipped,
        corrupt=response.corrupt,
        detections_error=error_from_proto(response.detections_error)
        if has_detections_error
        else None,
        timestamp_s=timestamp_s,
        detection_ids=ids_from_proto(response.detection_ids),
    )


def options_to_proto(options: SessionOptions) -> pb.SessionOptions:
    return pb.SessionOptions(**asdict(options))


def options_from_proto(options: pb.SessionOptions) -> SessionOptions:
    return SessionOptions(**{field.name: value for field, value in options.ListFields()})


def check_token(token: str) -> str:
    """gRPC would reject other characters in a header, and print the token in its error."""
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token):
        raise InvalidInput("a token must be printable ASCII with no spaces, and not empty")
    return token


def read_credential(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
