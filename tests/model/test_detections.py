"""Detections create, correct, re-identify and retire targets."""

import numpy as np
import pytest

from siamfast_core.options import MAX_DETECTION_AGE_FRAMES
from siamfast_model import Detections, InvalidInput, SessionOptions, TargetState, Tracker
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_testing.scenes import Scene
from tests.model.synthetic_scene import create_detections

SCENE = Scene(320, 240, 3, speed=0.08, seed=5)
EMPTY_IMAGE = Scene(320, 240, 0, seed=5).render_frame(0)
IMAGE, BOXES = SCENE.render_frame(0), SCENE.get_boxes(0)


@pytest.mark.parametrize(("interval", "delay"), [(5, 0), (5, 5), (1, 4), (12, 12)])
def test_each_object_has_one_id_and_an_accurate_box_on_every_frame(tracker, interval, delay):
    for frame in range(40):
        detected_frame = frame - delay
        is_due = detected_frame >= 0 and detected_frame % interval == 0
        detections = (
            create_detections(SCENE.get_boxes(detected_frame), frame_id=detected_frame)
            if is_due
            else None
        )
        result = tracker.track(SCENE.render_frame(frame), detections)
        if detected_frame >= 0:
            assert result.ids.tolist() == [1, 2, 3]
            assert (compute_corner_iou(result.boxes, SCENE.get_boxes(frame)) > 0.65).all()


def test_match_corrects_the_box_and_sets_the_class(tracker):
    offset_box = BOXES[:1] + np.array([7, 7, 12, 12])
    tracker.init_targets(IMAGE, offset_box, [42])
    result = tracker.track(IMAGE, create_detections(BOXES[:1], class_ids=[3]))
    assert (result.ids, result.class_ids) == ([42], [3])
    assert (
        compute_corner_iou(result.boxes, BOXES[:1])
        > compute_corner_iou(np.float32(offset_box), BOXES[:1]) + 0.2
    )


def test_detections_in_flight_do_not_correct_the_same_error_twice(tracker):
    tracker.init_targets(IMAGE, BOXES[:1] + 8)
    for _ in range(5):
        tracker.track(IMAGE)
    for frame_id in range(5):
        result = tracker.track(IMAGE, create_detections(BOXES[:1], frame_id=frame_id))
    assert compute_corner_iou(result.boxes, BOXES[:1]) > 0.85


def test_low_score_and_degenerate_detections_create_no_target(tracker):
    degenerate_boxes = [[5, 5, 5, 40], [np.nan, 0, 9, 9], [900, 900, 950, 950], [50, 50, 20, 20]]
    result = tracker.track(
        IMAGE, Detections([*degenerate_boxes, *BOXES[:2]], [0.9] * 4 + [0.3, 0.9])
    )
    assert len(result) == 1 and compute_corner_iou(result.boxes[0], BOXES[1]) > 0.99


def test_only_a_detector_that_ran_retires_targets(engine):
    tracker = Tracker(engine=engine, options=SessionOptions(retire_after_frames=6))
    tracker.track(IMAGE, create_detections(BOXES))
    assert all(len(tracker.track(EMPTY_IMAGE)) == 3 for _ in range(12))
    for _ in range(6):
        assert len(tracker.track(EMPTY_IMAGE, Detections([], []))) == 3
    result = tracker.track(EMPTY_IMAGE, Detections([], []))
    assert (len(result), result.removed_ids.tolist()) == (0, [1, 2, 3])
    assert tracker.track(IMAGE, create_detections(BOXES[:1])).ids == [4]


def test_detection_reidentifies_a_lost_target(tracker):
    tracker.track(IMAGE, create_detections(BOXES[:1]))
    for _ in range(20):
        result = tracker.track(EMPTY_IMAGE)
    assert result.states == [TargetState.LOST]
    moved_box = BOXES[:1] + np.array([60, 0, 60, 0])
    result = tracker.track(np.roll(IMAGE, 60, 1), create_detections(moved_box))
    assert (result.ids, result.states) == ([1], [TargetState.TRACKED])
    assert compute_corner_iou(result.boxes, np.float32(moved_box)) > 0.9


def test_expired_detections_set_detections_error_and_the_frame_is_tracked(tracker):
    for _ in range(MAX_DETECTION_AGE_FRAMES):
        tracker.track(IMAGE)
    assert tracker.track(IMAGE, create_detections(BOXES[:1], frame_id=0)).detections_error is None
    result = tracker.track(IMAGE, create_detections(BOXES, frame_id=0))
    assert isinstance(result.detections_error, InvalidInput) and result.ids == [1]


def test_late_detections_are_rescaled_after_a_change_of_resolution(tracker):
    upscaled_image = IMAGE.repeat(2, 0).repeat(2, 1)
    tracker.track(IMAGE, create_detections(BOXES[:1]))
    tracker.track(upscaled_image)
    result = tracker.track(upscaled_image, create_detections(BOXES, frame_id=0))
    assert (
        result.ids.tolist() == [1, 2, 3]
        and (compute_corner_iou(result.boxes, 2 * BOXES) > 0.8).all()
    )
