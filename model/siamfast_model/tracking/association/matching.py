"""Optimal assignment of detections to tracks, by overlap, appearance and class."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from siamfast_core.options import SessionOptions
from siamfast_core.types import NO_CLASS, Floats, Ids
from siamfast_model.settings import DetectionSettings
from siamfast_model.structures.boxes import BoxOverlap, compute_area, compute_size
from siamfast_model.structures.tracks import Indices, Mask, TrackTable
from siamfast_model.tracking.association.detections import DetectionTable, get_min_creation_score
from siamfast_model.tracking.state.status import TRACKED

STRICT_MATCH_IOU = 0.5
"""The minimum IoU for a detection with a low score or of another class."""
SAME_CLASS_DUPLICATE_IOU = 0.6
DUPLICATE_IOU = 0.78
"""Above the IoU of distinct overlapping objects, such as a rider and a bicycle."""
SAME_CLASS_OVERLAP_IOU = 0.4
NESTED_FRACTION = 0.6
GATE_BASE_SIZES = 0.6
GATE_STDS = 2.5
"""The gate's radius is `GATE_BASE_SIZES` plus this many standard deviations of the position."""
NEW_TRACK_MAX_AGE = 2.5
NEW_TRACK_GATE_SIZES = 4.0
"""The gate's radius per frame of age, for a track that has no velocity estimate yet."""
MAX_LOG_AREA_RATIO = 0.9
CONTAINED_FRACTION = 0.8
MIN_OVERLAP_SIMILARITY = 0.65
"""The embedding similarity required of an overlap with a lost track, or of a contained box."""


class BoxPairs(NamedTuple):
    """All pairs of N first boxes and M second boxes."""

    overlap: BoxOverlap
    is_same_class: Mask
    """(N, M). `NO_CLASS` matches every class."""

    @staticmethod
    def from_boxes(first: Floats, first_ids: Ids, second: Floats, second_ids: Ids) -> "BoxPairs":
        """`first_ids` and `second_ids` are class ids."""
        first_ids = first_ids[:, None]
        is_same = (first_ids == second_ids) | (first_ids == NO_CLASS) | (second_ids == NO_CLASS)
        return BoxPairs(BoxOverlap(first[:, None], second), is_same)

    @property
    def is_duplicate(self) -> Mask:
        """(N, M): both boxes are on one object."""
        thresholds = np.where(self.is_same_class, SAME_CLASS_DUPLICATE_IOU, DUPLICATE_IOU)
        return self.overlap.iou > thresholds

    @property
    def overlaps_same_class(self) -> Mask:
        """(N,): the box overlaps a second box of its class."""
        return np.asarray((self.is_same_class & (self.overlap.iou > SAME_CLASS_OVERLAP_IOU)).any(1))

    @property
    def is_nested(self) -> Mask:
        """(N,): the box is inside or around one of its class, as partial or merged boxes are."""
        is_nested = self.overlap.fraction_of_smaller > NESTED_FRACTION
        return np.asarray((self.is_same_class & is_nested).any(1))


def match_detections(
    tracks: TrackTable,
    boxes: Floats,
    detections: DetectionTable,
    embeddings: Floats,
    options: SessionOptions,
    settings: DetectionSettings,
) -> tuple[Indices, Indices, Floats]:
    """Return the track index, the detection index and the IoU of each match.

    `boxes` are the tracks' boxes in the detections' frame. The embedding of a detection without a
    template is zero.
    """
    overlap, is_same_class = BoxPairs.from_boxes(
        boxes, tracks.class_ids, detections.boxes, detections.class_ids
    )
    ious = overlap.iou
    has_embeddings = embeddings.any(1) & tracks.embeddings.any(1, keepdims=True)
    similarity = np.where(
        has_embeddings, tracks.embeddings @ embeddings.T, settings.reid_min_similarity
    )
    is_similar = similarity > MIN_OVERLAP_SIMILARITY
    is_confident = detections.scores >= options.new_target_score
    has_low_score = detections.scores < get_min_creation_score(options)
    is_visible = (tracks.time_since_update == 0)[:, None]
    strict_iou = max(STRICT_MATCH_IOU, options.match_iou)
    min_ious = np.where(has_low_score | ~is_same_class, strict_iou, options.match_iou)
    is_overlap_match = (ious >= min_ious) & (ious > 0)
    # A lost track's box is extrapolated, so overlap alone could match any passing object.
    is_overlap_match &= (tracks.status <= TRACKED)[:, None] | (~has_low_score & is_similar)

    # An uncertain track matches by appearance anywhere inside its gate.
    is_new = (tracks.age < NEW_TRACK_MAX_AGE)[:, None]
    radii: Floats = GATE_BASE_SIZES + GATE_STDS * np.sqrt(tracks.variance[:, :2])
    radii = compute_size(boxes) * np.where(
        is_new, NEW_TRACK_GATE_SIZES * np.maximum(tracks.age[:, None], 1), radii
    )
    offsets = (detections.boxes[:, :2] - boxes[:, None, :2]) / radii[:, None]
    distances = np.hypot(offsets[..., 0], offsets[..., 1])
    is_uncertain = ~is_visible | is_new | (tracks.miss_count[:, None] > 0)
    log_area_ratios = np.log(compute_area(detections.boxes) / compute_area(boxes)[:, None])
    is_reid_match = is_uncertain & (distances < 1) & (np.abs(log_area_ratios) < MAX_LOG_AREA_RATIO)
    is_reid_match &= similarity > settings.reid_min_similarity
    # A box that lags the growth of its object is contained in the detection.
    is_contained = is_visible & (overlap.fraction_of_smaller > CONTAINED_FRACTION) & is_similar

    is_allowed = is_overlap_match | (
        (is_reid_match | is_contained) & has_embeddings & is_same_class & is_confident
    )
    affinity = ious + settings.appearance_weight * similarity + 0.2 * is_confident
    affinity = affinity + 0.1 * is_visible + 0.15 * is_same_class
    affinity = np.maximum(affinity - 0.1 * np.minimum(distances, 1), 0.01)
    # Of two tracks on one object, an established one is preferred.
    affinity += 0.05 * (tracks.is_caller_defined | (tracks.hit_count > 2))[:, None]
    rows, columns = linear_sum_assignment(affinity * is_allowed, maximize=True)
    keep_mask = is_allowed[rows, columns]
    rows, columns = rows[keep_mask], columns[keep_mask]
    return rows, columns, ious[rows, columns]
