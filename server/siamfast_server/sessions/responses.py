"""Build the `TrackResponse` of a request. Nothing here modifies a session."""

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.errors import SiamFastError
from siamfast_core.types import NO_TARGET
from siamfast_core.wire import error_to_proto, targets_to_proto
from siamfast_model import Outcome
from siamfast_server.sessions.request import PendingRequest
from siamfast_server.sessions.state_history import SessionProgress


def build_result_response(outcome: Outcome) -> pb.TrackResponse:
    result = outcome.result
    response = pb.TrackResponse(
        targets=targets_to_proto(result), added_ids=outcome.added_ids.tolist()
    )
    response.removed_ids.extend(result.removed_ids.tolist())
    response.detection_ids.extend(result.detection_ids.tolist())
    if result.detections_error:
        response.detections_error.CopyFrom(error_to_proto(result.detections_error))
    return response


def build_skipped_response(
    request: PendingRequest, last_targets: pb.Targets | None
) -> pb.TrackResponse:
    detections = request.arguments.detections
    detection_ids = [NO_TARGET] * len(detections.scores) if detections else None
    return pb.TrackResponse(skipped=True, targets=last_targets, detection_ids=detection_ids)


def build_error_response(error: SiamFastError) -> pb.TrackResponse:
    return pb.TrackResponse(error=error_to_proto(error))


def set_common_fields(
    response: pb.TrackResponse, request: PendingRequest, frame_id: int, progress: SessionProgress
) -> None:
    """Set the fields of every response. `progress` is the session's after the request."""
    response.frame_id = frame_id
    if request.arguments.timestamp_s is not None:
        response.timestamp_s = request.arguments.timestamp_s
    response.picture_number, response.corrupt = request.picture_number, request.is_corrupt
    response.next_frame_id = progress.next_frame_id
    response.next_target_id = progress.state.next_id
