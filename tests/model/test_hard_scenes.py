"""Loss, re-identification and difficult motion, with the shipped weights."""

import cv2
import numpy as np
import pytest

from siamfast_core.types import TargetState
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_testing.scenes import Scene
from tests.model.synthetic_scene import HEIGHT, WIDTH, SyntheticScene

SEEDS = [0, 1, 2]


@pytest.fixture(params=SEEDS)
def scene(request):
    return SyntheticScene(request.param)


def test_an_erased_object_is_lost_within_ten_frames(tracker, scene):
    scene.initialize_targets(tracker, (100, 100))
    for x in range(102, 120, 2):
        assert tracker.track(scene.render_image((x, 100))).states == [TargetState.TRACKED]
    states = [tracker.track(scene.render_image()).states[0] for _ in range(30)]
    assert set(states[9:]) == {TargetState.LOST}


@pytest.mark.parametrize("direction", [(1, 0), (-1, 0), (0, 1), (0, -1)])
def test_exiting_object_is_lost_within_ten_frames(tracker, scene, direction):
    corner = np.array([140, 100]) + np.multiply(direction, (90, 50))
    scene.initialize_targets(tracker, corner)
    while (scene.render_image(corner) != scene.background).any():
        corner += np.multiply(direction, 5)
        tracker.track(scene.render_image(corner))
    results = [tracker.track(scene.background) for _ in range(15)]
    assert {result.states[0] for result in results[8:]} == {TargetState.LOST}
    assert (results[-1].boxes[:, 2:] > results[-1].boxes[:, :2]).all()


@pytest.mark.parametrize("return_corner", [(150, 100), (105, 125)])
def test_object_occluded_for_30_frames_is_reidentified(tracker, scene, return_corner):
    ids = scene.initialize_targets(tracker, (100, 100))
    for x in range(101, 115):
        tracker.track(scene.render_image((x, 100)))
    for _ in range(30):
        result = tracker.track(scene.background)
    assert result.states == [TargetState.LOST]
    for _ in range(8):
        result = tracker.track(scene.render_image(return_corner))
    assert result.ids == ids and result.states == [TargetState.TRACKED]
    assert compute_corner_iou(result.boxes, scene.get_boxes(return_corner)) > 0.7


def test_black_frames_leave_boxes_finite_and_no_larger(tracker):
    scene = Scene(WIDTH, HEIGHT, 2)
    tracker.init_targets(scene.render_frame(0), scene.get_boxes(0))
    for frame in range(1, 10):
        before = tracker.track(scene.render_frame(frame)).boxes
    for _ in range(300):
        result = tracker.track(np.zeros((HEIGHT, WIDTH, 3), np.uint8))
    assert (result.states == TargetState.LOST).all() and np.isfinite(result.boxes).all()
    sides = result.boxes[:, 2:] - result.boxes[:, :2]
    assert (sides <= before[:, 2:] - before[:, :2] + 1e-3).all() and (sides > 0).all()


def test_boxes_do_not_drift_on_a_static_frame(tracker):
    scene = Scene(WIDTH, HEIGHT, 3)
    image, objects = scene.render_frame(0), scene.get_boxes(0)
    loose_box, region, edge_box = objects[2] + [-8, -5, 6, 9], [150, 20, 190, 70], [0, 100, 30, 160]
    boxes = np.float32([*objects[:2], loose_box, region, edge_box])
    tracker.init_targets(image, boxes)
    for _ in range(300):
        result = tracker.track(image)
        assert (result.states == TargetState.TRACKED).all()
    assert (compute_corner_iou(result.boxes, boxes) > 0.9).all()


@pytest.mark.parametrize(
    ("edge", "min_iou_gain"),
    [(0, 0.05), (2, 0.2), (1, -0.05), (3, -0.05)],
    ids=["left", "right", "top", "bottom"],
)
def test_initial_box_that_is_too_wide_tightens_and_one_too_tall_does_not_degrade(
    tracker, scene, edge, min_iou_gain
):
    box = scene.get_boxes((100, 100))
    initial_box = box.copy()
    initial_box[0, edge] += 0.8 * (box[0, edge] - box[0, edge ^ 2])
    tracker.init_targets(scene.render_image((100, 100)), initial_box)
    for step in range(1, 41):
        corner = (100 + 2 * step, 100 + step)
        result = tracker.track(scene.add_sensor_noise(scene.render_image(corner)))
    assert result.states == [TargetState.TRACKED]
    assert (
        compute_corner_iou(result.boxes, scene.get_boxes(corner))
        > compute_corner_iou(initial_box, box) + min_iou_gain
    )


@pytest.mark.parametrize("offset_px", [0, 12])
def test_identical_objects_that_cross_keep_their_ids(tracker, scene, offset_px):
    def get_corners(frame):
        return (60 + 3 * frame, 100), (220 - 3 * frame, 100 + offset_px)

    scene.initialize_targets(tracker, *get_corners(0))
    for frame in range(1, 55):
        result = tracker.track(scene.render_image(*get_corners(frame)))
    assert (compute_corner_iou(result.boxes, scene.get_boxes(*get_corners(54))) > 0.6).all()


def test_lost_target_does_not_switch_to_an_identical_object(tracker, scene):
    scene.initialize_targets(tracker, (100, 100), (150, 100))
    for _ in range(5):
        tracker.track(scene.render_image((100, 100), (150, 100)))
    for _ in range(40):
        result = tracker.track(scene.render_image((150, 100)))
    assert result.states.tolist() == [TargetState.LOST, TargetState.TRACKED]
    assert compute_corner_iou(result.boxes[0], result.boxes[1]) < 0.1


def test_object_that_stops_abruptly_and_reverses_is_tracked(tracker, scene):
    path = [*range(40, 200, 10), *[200] * 10, *range(200, 60, -14)]
    scene.initialize_targets(tracker, (path[0], 100))
    for x in path[1:]:
        assert (
            compute_corner_iou(
                tracker.track(scene.render_image((x, 100))).boxes, scene.get_boxes((x, 100))
            )
            > 0.5
        )


def test_abrupt_camera_shift_is_compensated(tracker):
    scene = Scene(2 * WIDTH, 2 * HEIGHT, 1, object_size=14, speed=0, seed=3)
    image, box = scene.render_frame(0), scene.get_boxes(0)
    left, top = np.clip(box[0, :2].astype(int) - (160, 120), 30, (WIDTH - 30, HEIGHT - 30))
    for step, shift in enumerate([0, 0, 0, 26, 26, 0]):
        view, expected_box = (
            image[top:, left + shift :][:HEIGHT, :WIDTH],
            box - [left + shift, top] * 2,
        )
        if not step:
            tracker.init_targets(view, expected_box)
        assert compute_corner_iou(tracker.track(view).boxes, np.float32(expected_box)) > 0.6


@pytest.mark.parametrize("degrees_per_frame", [2, -3])
def test_box_fits_an_elongated_rotating_object(tracker, scene, degrees_per_frame):
    sprite = np.zeros((140, 140, 4), np.uint8)
    sprite[52:88, 25:115] = cv2.resize(
        np.dstack([scene.object.pixels, scene.object.mask * 255]), (90, 36)
    )
    for frame in range(90 // abs(degrees_per_frame) + 15):
        matrix = cv2.getRotationMatrix2D((70, 70), np.clip(degrees_per_frame * frame, -90, 90), 1)
        rotated = cv2.warpAffine(
            sprite, np.add(matrix, [[0, 0, 10 + 2 * frame], [0, 0, 50]]), (WIDTH, HEIGHT)
        )
        image = np.where(rotated[..., 3:] > 200, rotated[..., :3], scene.background)
        x, y, width, height = cv2.boundingRect(np.uint8(rotated[..., 3] > 200))
        box = np.float32([x, y, x + width, y + height])
        if not frame:
            tracker.init_targets(image, [box])
        result = tracker.track(image)
    assert compute_corner_iou(result.boxes[0], box) > 0.6
