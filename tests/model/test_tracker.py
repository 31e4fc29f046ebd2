"""The methods of `Tracker`, and their input validation."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from siamfast_model import Frame, InvalidInput, TargetState, Tracker
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_testing.scenes import Scene

SCENE = Scene(320, 240, 3)
IMAGE, BOXES = SCENE.render_frame(0), SCENE.get_boxes(0)


@pytest.mark.parametrize(("size", "frame"), [(8, (160, 120)), (40, (320, 240)), (240, (640, 480))])
def test_objects_from_8_px_to_half_the_frame_are_tracked(tracker, size, frame):
    scene = Scene(*frame, 1, object_size=size, speed=0.1)
    tracker.init_targets(scene.render_frame(0), scene.get_boxes(0))
    overlaps = [
        compute_corner_iou(tracker.track(scene.render_frame(i)).boxes, scene.get_boxes(i))
        for i in range(1, 30)
    ]
    assert np.mean(overlaps) > 0.7


@pytest.mark.parametrize(
    "box",
    [
        (5, 5, 505, 15),
        (50.3, 60.7, 90.1, 99.9),
        (9, 9, 13, 13),
        (0, 0, 640, 360),
        (-30, 300, 60, 400),
    ],
)
def test_boxes_of_extreme_shape_or_position_are_tracked(tracker, box):
    image = Scene(640, 360, 20).render_frame(0)
    tracker.init_targets(image, [box])
    for _ in range(8):
        result = tracker.track(image)
    assert result.states == [TargetState.TRACKED]
    clipped_box = np.float32(box).clip(0, [640, 360] * 2)
    tolerance_px = np.maximum(0.05 * np.tile(clipped_box[2:] - clipped_box[:2], 2), 1)
    assert (np.abs(result.boxes[0] - clipped_box) < tolerance_px).all()


@pytest.mark.parametrize(
    ("boxes", "ids", "message"),
    [
        ([[400, 10, 450, 60]], None, r"box 0 \(400, 10, 450, 60\) is outside the 320x240"),
        ([[1, 1, 9, 9], [10, 10, 10, 60]], None, "box 1 .* x0 < x1"),
        ([[10, 10, np.nan, 60]], None, "not finite"),
        ([[0.1, 0.1, 0.5, 0.5]], None, "in pixels"),
        ([[1, 2, 3]], None, "shape"),
        (BOXES[:2], [7, 7], "duplicate id 7"),
        (BOXES[:2], [7], "1 ids for 2 boxes"),
        (BOXES[:1], [1.5], "must be integers"),
        (BOXES[:1], [2**63], "int64 range"),
    ],
)
def test_invalid_targets_are_rejected_and_change_nothing(tracker, boxes, ids, message):
    expected_ids = tracker.init_targets(IMAGE, BOXES)
    with pytest.raises(InvalidInput, match=message):
        tracker.init_targets(IMAGE, boxes, ids)
    assert tracker.track(IMAGE).ids.tolist() == expected_ids.tolist()


def test_ids_are_kept_exactly_and_never_reused(tracker):
    explicit_ids = [0, 2**53 + 1, -4]
    assert tracker.init_targets(IMAGE, BOXES, explicit_ids).tolist() == explicit_ids
    tracker.remove_targets([2**53 + 1])
    assert tracker.init_targets(IMAGE, BOXES[1]).tolist() == [2**53 + 2]
    with pytest.raises(InvalidInput, match="cannot remove id 5"):
        tracker.remove_targets([0, 5])
    assert tracker.track(IMAGE).ids.tolist() == [0, -4, 2**53 + 2]


def test_session_without_targets_gives_empty_arrays(tracker):
    assert tracker.init_targets(IMAGE, []).shape == (0,)
    result = tracker.track(IMAGE)
    assert (result.boxes.shape, result.ids.shape, result.states.shape) == ((0, 4), (0,), (0,))
    assert (result.frame_id, tracker.track(IMAGE).frame_id) == (0, 1)


def test_replacing_a_target_moves_it_and_no_other(tracker):
    tracker.init_targets(IMAGE, BOXES[:2], [1, 2])
    tracker.init_targets(IMAGE, BOXES[2:], [1])
    result = tracker.track(IMAGE)
    assert (
        result.ids.tolist() == [1, 2]
        and (compute_corner_iou(result.boxes, BOXES[[2, 1]]) > 0.9).all()
    )


@pytest.mark.parametrize("through_init", [False, True])
def test_targets_are_rescaled_after_a_change_of_resolution(tracker, through_init):
    tracker.init_targets(IMAGE, BOXES)
    tracker.track(SCENE.render_frame(1))
    if through_init:
        tracker.init_targets(cv2.resize(SCENE.render_frame(1), (640, 432)), [[5, 5, 60, 60]])
    for frame in range(2, 6):
        result = tracker.track(cv2.resize(SCENE.render_frame(frame), (640, 432)))
    assert (
        compute_corner_iou(result.boxes[:3], SCENE.get_boxes(5) * np.float32([2, 1.8] * 2)) > 0.7
    ).all()


def test_a_reused_array_and_an_edited_result_have_no_effect(engine):
    reference, tracker, buffer = Tracker(engine=engine), Tracker(engine=engine), IMAGE.copy()
    reference.init_targets(IMAGE, BOXES)
    tracker.init_targets(buffer, BOXES)[:] = 0
    for frame in range(1, 5):
        buffer[:] = SCENE.render_frame(frame)
        expected, result = reference.track(SCENE.render_frame(frame)), tracker.track(buffer)
        assert np.array_equal(result.boxes, expected.boxes) and result.ids.tolist() == [1, 2, 3]
        buffer[:], result.boxes[:], result.ids[:], result.scores[:] = 0, 0, 0, 0


def test_stream_continues_after_an_invalid_frame(tracker):
    tracker.init_targets(IMAGE, BOXES)
    first, invalid, last = tracker.track_stream([IMAGE, b"garbage", Frame(IMAGE, frame_id=40)])
    assert first.image is IMAGE and isinstance(invalid.error, InvalidInput)
    assert (last.error, last.frame_id, len(last)) == (None, 40, 3)


coordinates = st.floats(-200, 400, width=32) | st.sampled_from([0.5, -1e30, 1e30, 1e-20])


@settings(max_examples=60)
@given(st.tuples(*[coordinates] * 4), st.integers(1, 130), st.integers(1, 130))
def test_any_box_in_any_frame_is_rejected_or_stays_finite(engine, corners, width, height):
    tracker, image = Tracker(engine=engine), IMAGE[:height, :width]
    box = np.sort(np.reshape(corners, (2, 2)), 0).ravel()
    try:
        tracker.init_targets(image, [box])
    except InvalidInput:
        assert len(tracker.track(image)) == 0
        return
    for frame in (image, 255 - image, IMAGE):
        result = tracker.track(frame)
        assert np.isfinite(result.boxes).all() and 0 <= result.scores[0] <= 1
        assert (result.boxes[:, 2:] > result.boxes[:, :2]).all()
