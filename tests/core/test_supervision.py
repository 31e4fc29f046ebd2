from dataclasses import replace

import numpy as np
import pytest
import supervision as sv

from siamfast_core.checks import check_detections
from siamfast_core.supervision import SiamFastTracker, from_supervision, to_supervision
from siamfast_core.types import NO_CLASS, TargetState, TrackResult
from siamfast_model import InvalidInput, Tracker
from siamfast_testing.scenes import Scene

BOXES = np.array([[5, 5, 20, 30], [30, 10, 50, 40]], np.float32)
RESULT = TrackResult(
    0,
    ids=np.array([7, 8]),
    boxes=BOXES,
    scores=np.array([0.75, 0.25], np.float32),
    states=np.array([TargetState.TRACKED, TargetState.LOST], np.uint8),
    class_ids=np.array([NO_CLASS, 3]),
)


def test_detections_keep_their_columns():
    detections = sv.Detections(BOXES, confidence=np.array([0.5, 0.25]), class_id=np.array([1, 2]))
    boxes, scores, class_ids, frame_id = check_detections(from_supervision(detections, frame_id=4))
    assert (boxes == BOXES).all()
    assert (scores.tolist(), class_ids.tolist(), frame_id) == ([0.5, 0.25], [1, 2], 4)


def test_unscored_and_empty_detections_convert():
    assert check_detections(from_supervision(sv.Detections(BOXES))).scores.tolist() == [1, 1]
    assert check_detections(from_supervision(sv.Detections.empty())).boxes.shape == (0, 4)
    assert len(to_supervision(TrackResult(0))) == 0


def test_lost_targets_are_omitted_unless_include_lost():
    assert to_supervision(RESULT).tracker_id.tolist() == [7]
    all_targets = to_supervision(RESULT, include_lost=True)
    assert (all_targets.class_id.tolist(), all_targets.data["state"].tolist()) == ([0, 3], [1, 2])


def test_supervision_can_draw_a_result():
    assert sv.BoxAnnotator().annotate(np.zeros((48, 64, 3), np.uint8), to_supervision(RESULT)).any()


def test_adapter_preserves_detection_fields_on_frames_without_detections():
    scene, tracker = Scene(320, 240, 2, seed=5), SiamFastTracker(Tracker())
    for frame, order in enumerate([[0, 1], [1, 0]]):
        data = {"class_name": np.array(["car", "bus"])[order], "plate": [f"P{i}" for i in order]}
        masks = np.eye(2, dtype=bool)[order, :, None].repeat(120, 1).repeat(320, 2)
        detections = sv.Detections(
            scene.get_boxes(frame)[order], masks, np.array([0.9, 0.8]), np.array(order), data=data
        )
        tracked = tracker.update(detections, scene.render_frame(frame), timestamp=frame / 25)
        assert (
            tracked == replace(detections, tracker_id=np.add(order, 1))
            and detections.tracker_id is None
        )
    propagated = tracker.update(None, scene.render_frame(2))
    assert (propagated.tracker_id.tolist(), list(propagated["class_name"])) == (
        [1, 2],
        ["car", "bus"],
    )
    np.testing.assert_allclose(propagated.xyxy, scene.get_boxes(2), atol=3)
    tracker.reset()
    assert (
        len(tracker.update(sv.Detections.empty(), scene.render_frame(3)))
        == len(tracker.tracked_objects)
        == 0
    )
    with pytest.raises(InvalidInput, match=r"update\(detections, frame\)"):
        tracker.update(detections)


def test_unconverted_detections_error_names_from_supervision():
    with pytest.raises(InvalidInput, match="from_supervision"):
        check_detections(sv.Detections(BOXES))


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"frame": 1}},
        {"metadata": {"other": np.zeros(3)}},
        {"data": {"name": ["bus"], "plate": ["P1"]}},
        {"confidence": None, "class_id": None},
    ],
)
def test_tracked_objects_merges_detections_whose_fields_differ_between_frames(fields):
    scene, tracker = Scene(320, 240, 2, seed=5), SiamFastTracker(Tracker())
    first = sv.Detections(scene.get_boxes(0), None, np.array([0.9, 0.9]), np.array([0, 1]))
    first = replace(first, data={"name": ["car", "bus"]}, metadata={"frame": 0})
    tracker.update(first, scene.render_frame(0))
    second = replace(first[1], xyxy=scene.get_boxes(1)[1:], **fields)
    tracker.update(second, scene.render_frame(1))
    tracked = tracker.update(None, scene.render_frame(2))
    assert (tracked.tracker_id.tolist(), list(tracked["name"])) == ([1, 2], ["car", "bus"])
    assert tracked.metadata.keys() == second.metadata.keys()
    assert tracked.metadata.get("frame") == second.metadata.get("frame")
