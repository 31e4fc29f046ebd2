"""Confirmation, class voting and retirement, from the detector's hits and misses."""

import numpy as np

from siamfast_core.options import SessionOptions
from siamfast_core.types import NO_CLASS, Ids
from siamfast_model.settings import DetectionSettings
from siamfast_model.structures.tracks import Indices, Mask, TrackTable
from siamfast_model.tracking.association.matching import BoxPairs
from siamfast_model.tracking.state.status import TENTATIVE, TRACKED, StatusEvent, apply_event

CONFIRMATION_HIT_COUNT = 3
"""This many hits confirm a tentative track, and let a high tracking score override misses."""
LOST_MISS_COUNT = 2
"""After this many consecutive misses, a track is reported as lost, or retires if tentative."""
STRICT_MERGE_HIT_COUNT = 10
"""A track with fewer hits is merged into another at a lower IoU."""
MAX_CLASS_VOTE_MARGIN = 20
OCCLUDED_FRACTION = 0.5
OCCLUDED_MISS_WEIGHT = 0.2
"""The weight of a miss while a detected track covers `OCCLUDED_FRACTION` of the box."""


def record_hits(tracks: TrackTable, class_ids: Ids, is_confident: Mask) -> None:
    tracks.hit_count += 1
    tracks.miss_count = tracks.missed_detection_time = 0
    tracks.reid_evidence = tracks.reentry_depth = 0
    has_enough_hits = tracks.hit_count >= CONFIRMATION_HIT_COUNT
    is_confirmed = is_confident | (tracks.status != TENTATIVE) | has_enough_hits
    apply_event(StatusEvent.CONFIRMED, tracks.status, is_confirmed)
    # A streaming majority vote: the class changes when its margin becomes negative.
    votes = np.where(class_ids == tracks.class_ids, 1, -1) * (class_ids != NO_CLASS)
    margins = np.minimum(tracks.class_vote_margin + votes, MAX_CLASS_VOTE_MARGIN)
    tracks.class_ids = np.where(margins < 0, class_ids, tracks.class_ids)
    tracks.class_vote_margin = np.abs(margins)


def record_misses(
    tracks: TrackTable,
    missed_rows: Indices,
    matched_rows: Indices,
    detector_interval: float,
    options: SessionOptions,
    settings: DetectionSettings,
) -> None:
    if not len(missed_rows):
        return
    missed, matched = tracks[missed_rows], tracks[matched_rows]
    pairs = BoxPairs.from_boxes(missed.boxes, missed.class_ids, matched.boxes, matched.class_ids)
    is_occluded = (pairs.overlap.fraction_of_first > OCCLUDED_FRACTION).any(1)
    weights = np.where(is_occluded, OCCLUDED_MISS_WEIGHT, 1)
    weights *= ~_is_confidently_tracked(missed, settings)
    missed.missed_detection_time += detector_interval * weights * (missed.miss_count > 0)
    missed.miss_count += 1
    # A visible track on the same object as a detected track is a duplicate.
    is_duplicate = pairs.is_duplicate.any(1) | (
        pairs.overlaps_same_class & (missed.hit_count < STRICT_MERGE_HIT_COUNT)
    )
    is_merged = (
        is_duplicate
        & (missed.is_caller_defined == 0)
        & (missed.time_since_update == 0)
        & (missed.miss_count > LOST_MISS_COUNT)
    )
    is_false_positive = (missed.status == TENTATIVE) & (missed.miss_count >= LOST_MISS_COUNT)
    is_timed_out = missed.missed_detection_time >= options.retire_after_frames
    apply_event(StatusEvent.EXPIRED, missed.status, is_merged | is_false_positive | is_timed_out)
    tracks[missed_rows] = missed


def is_reported_as_tracked(
    tracks: TrackTable, is_detector_active: bool, settings: DetectionSettings
) -> Mask:
    """A track that an active detector misses is reported as lost, unless its score is high."""
    is_tracked = tracks.status == TRACKED
    if is_detector_active:
        is_detected = tracks.miss_count < LOST_MISS_COUNT
        is_tracked &= is_detected | _is_confidently_tracked(tracks, settings)
    return is_tracked


def _is_confidently_tracked(tracks: TrackTable, settings: DetectionSettings) -> Mask:
    is_established = (tracks.is_caller_defined > 0) | (tracks.hit_count >= CONFIRMATION_HIT_COUNT)
    has_high_score = tracks.scores > settings.confident_track_score
    return is_established & has_high_score & (tracks.status == TRACKED)
