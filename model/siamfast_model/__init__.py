"""The SiamFAST model: `Tracker` for one stream in process, `Engine` for batches of many."""

from siamfast_core.errors import InvalidInput, SiamFastError
from siamfast_core.options import SessionOptions
from siamfast_core.request import Request
from siamfast_core.types import Detections, Frame, TargetState, TrackResult
from siamfast_model.engine import Engine
from siamfast_model.tracker import Tracker
from siamfast_model.tracking.job import Job, Outcome
from siamfast_model.tracking.state.session import SessionState

__all__ = [
    "Detections",
    "Engine",
    "Frame",
    "InvalidInput",
    "Job",
    "Outcome",
    "Request",
    "SessionOptions",
    "SessionState",
    "SiamFastError",
    "TargetState",
    "TrackResult",
    "Tracker",
]
