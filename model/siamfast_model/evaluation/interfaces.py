"""The interfaces that evaluation needs. `Tracker`, SDK sessions and baselines implement them."""

from typing import Protocol

from numpy.typing import ArrayLike

from siamfast_core.types import Detections, Ids, Image, TrackResult


class DetectionTracker(Protocol):
    def track(self, image: Image, *, detections: Detections | None = None) -> TrackResult: ...


class TargetTracker(Protocol):
    def init_targets(self, image: Image, boxes: ArrayLike, ids: ArrayLike | None = None) -> Ids: ...

    def track(self, image: Image) -> TrackResult: ...

    def remove_targets(self, ids: ArrayLike) -> object: ...
