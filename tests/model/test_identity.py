"""Identity through frame exits, gaps in time, camera motion and inconsistent detections."""

import cv2
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from siamfast_model import Detections, Frame, InvalidInput, TargetState, Tracker
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_testing.scenes import Scene
from tests.model.synthetic_scene import (
    HEIGHT,
    WIDTH,
    SyntheticObject,
    SyntheticScene,
    create_detections,
    get_overlapping_ids,
    get_tracked_ids,
)

DIRECTIONS = [(1, 0), (-1, 0), (0, 1), (0, -1)]


@pytest.fixture(params=[0, 1, 2])
def scene(request):
    return SyntheticScene(request.param)


def create_exit_path(direction, speed=6):
    """Return top-left corners that start inside the frame and end outside it, `speed` px apart."""
    start = np.array([142, 102]) + np.multiply(direction, (80, 40))
    return [start + np.multiply(direction, step) for step in range(0, 130, speed)]


def clip_visible_boxes(boxes):
    clipped = boxes.clip(0, [WIDTH, HEIGHT] * 2)
    return clipped[(clipped[:, 2:] - clipped[:, :2] > 12).all(1)]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("distance_px", [55, 110])
def test_identical_object_behind_an_exiting_target_never_gets_its_id(
    tracker, scene, direction, distance_px
):
    start = create_exit_path(direction)[0]
    [first] = scene.initialize_targets(tracker, start)
    for step in range(0, 130 + distance_px, 6):
        leading_corner, trailing_corner = (
            start + np.multiply(direction, offset) for offset in (step, step - distance_px)
        )
        result = tracker.track(
            scene.add_sensor_noise(scene.render_image(leading_corner, trailing_corner))
        )
        if len(clip_visible_boxes(scene.get_boxes(trailing_corner))):
            assert (
                get_overlapping_ids(
                    result, clip_visible_boxes(scene.get_boxes(trailing_corner))[0], 0.3
                )
                == []
            )
    assert (result.ids, result.states) == ([first], [TargetState.LOST])


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_identical_objects_in_a_line_get_one_id_each_and_retire_after_exit(
    tracker, scene, direction
):
    start, ids_by_object, retired_ids = (
        create_exit_path(direction)[0] - np.multiply(direction, 110),
        [set() for _ in range(3)],
        [],
    )
    for frame in range(85):
        corners = [
            start + np.multiply(direction, 6 * frame - 70 * object_index)
            for object_index in range(3)
        ]
        detections = (
            create_detections(clip_visible_boxes(scene.get_boxes(*corners)))
            if frame % 4 == 0
            else None
        )
        result = tracker.track(scene.add_sensor_noise(scene.render_image(*corners)), detections)
        retired_ids += result.removed_ids.tolist()
        for object_ids, corner in zip(ids_by_object, corners, strict=True):
            object_ids.update(
                *(
                    get_overlapping_ids(result, box)
                    for box in clip_visible_boxes(scene.get_boxes(corner))
                )
            )
    assert ids_by_object == [{1}, {2}, {3}] and retired_ids == [1, 2, 3]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("offset_px", [0, 45])
def test_reentering_object_gets_its_id_and_a_different_object_does_not(
    engine, scene, direction, offset_px
):
    path = create_exit_path(direction)
    for returning_object, expected in ((scene.object, [1]), (SyntheticObject(scene.seed + 7), [])):
        tracker = Tracker(engine=engine)
        scene.initialize_targets(tracker, path[0])
        for corner in path + path[-1:] * 40:
            result = tracker.track(scene.add_sensor_noise(scene.render_image(corner)))
        assert get_tracked_ids(result) == []
        for corner in np.add(path[::-1], np.multiply(direction[::-1], offset_px)):
            result = tracker.track(
                scene.add_sensor_noise(returning_object.draw(scene.render_image(), corner))
            )
        assert (
            get_overlapping_ids(result, returning_object.get_box(corner))
            == get_tracked_ids(result)
            == expected
        )


def test_departed_tracks_need_no_model_call(tracker, scene, monkeypatch):
    path = create_exit_path((1, 0))
    scene.initialize_targets(tracker, *[path[0]] * 200)
    for corner in path:
        tracker.track(scene.add_sensor_noise(scene.render_image(corner)))
    monkeypatch.setattr(tracker.engine.runner, "execute_tiles", None)
    results = [tracker.track(scene.add_sensor_noise(scene.render_image())) for _ in range(10)]
    assert {(len(result), len(get_tracked_ids(result))) for result in results} == {(200, 0)}


def test_id_survives_a_pan_away_and_back(tracker):
    scene = SyntheticScene(3, frame_size=(640, HEIGHT))
    image = scene.render_image((60, 100))
    tracker.init_targets(image[:, :WIDTH], scene.get_boxes((60, 100)))
    results = [
        tracker.track(image[:, x : x + WIDTH]) for x in [*range(0, 240, 12), *range(240, -1, -12)]
    ]
    assert get_tracked_ids(results[20]) == [] and get_overlapping_ids(
        results[-1], scene.object.get_box((60, 100))
    ) == [1]


TIME_ARGUMENTS = {
    "frame ids": lambda index: {"frame_id": index},
    "90 kHz ticks": lambda index: {"frame_id": 1_000_000 + 3600 * index},
    "timestamps": lambda index: {"timestamp_s": 1.8e9 + index / 25},
}
UNEVEN_FRAME_INDICES = np.cumsum(
    np.random.default_rng(0).choice([1, 1, 1, 2, 2, 3, 8], 22)
).tolist()


@pytest.mark.parametrize("time_source", TIME_ARGUMENTS)
@pytest.mark.parametrize(
    "frame_indices",
    [[*range(15), *range(35, 50)], [0, *UNEVEN_FRAME_INDICES]],
    ids=["gap", "uneven"],
)
def test_dropped_and_uneven_frames_keep_the_id(tracker, time_source, frame_indices):
    scene = SyntheticScene(1, frame_size=(720, 180))
    scene.initialize_targets(tracker, (10, 70))
    for frame_index in frame_indices:
        result = tracker.track(
            scene.render_image((10 + 8 * frame_index, 70)),
            **TIME_ARGUMENTS[time_source](frame_index),
        )
    assert get_overlapping_ids(result, scene.object.get_box((10 + 8 * frame_index, 70)), 0.7) == [1]


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_object_that_stops_inside_the_edge_during_a_gap_keeps_its_id(tracker, scene, direction):
    start = create_exit_path(direction)[0] + np.multiply(direction, 10)
    scene.initialize_targets(tracker, start)
    for frame_index in [*range(20), *range(110, 120)]:
        corner = start + np.multiply(direction, min(frame_index, 30))
        result = tracker.track(
            scene.add_sensor_noise(scene.render_image(corner)), frame_id=frame_index
        )
    assert get_overlapping_ids(result, scene.object.get_box(corner), 0.7) == [1]


@pytest.mark.parametrize("frozen_count", [3, 20])
def test_id_survives_repeated_frames_followed_by_a_jump(tracker, frozen_count):
    scene = SyntheticScene(2, frame_size=(640, 180))
    scene.initialize_targets(tracker, (10, 70))
    for frame_index in [
        *range(15),
        *[14] * frozen_count,
        *range(15 + frozen_count, 25 + frozen_count),
    ]:
        result = tracker.track(scene.render_image((10 + 8 * frame_index, 70)))
    assert get_overlapping_ids(result, scene.object.get_box((10 + 8 * frame_index, 70)), 0.7) == [1]


def test_even_frame_ids_and_timestamps_give_the_same_boxes(engine):
    scene, runs = Scene(WIDTH, HEIGHT, 2), []
    for time_source in TIME_ARGUMENTS.values():
        tracker = Tracker(engine=engine)
        tracker.init_targets(scene.render_frame(0), scene.get_boxes(0))
        *_, last = tracker.track_stream(
            Frame(scene.render_frame(frame_index), **time_source(frame_index))
            for frame_index in range(12)
        )
        assert last.timestamp_s == time_source(11).get("timestamp_s")
        runs.append(last.boxes)
    np.testing.assert_allclose(runs[1:], [runs[0]] * 2, atol=0.1)
    with pytest.raises(InvalidInput, match="timestamp_s must be a finite number"):
        tracker.track(scene.render_frame(0), timestamp_s=float("nan"))


def render_camera_view(scene, frame, x=0, y=0, zoom=1):
    """Return a 480x360 view of the center of `scene`, and the boxes in its coordinates."""
    shift = np.array([240, 180]) - np.add((480, 360), (x, y)) * zoom
    matrix = np.column_stack([zoom * np.eye(2), shift + (zoom - 1) / 2])
    boxes = np.float32(scene.get_boxes(frame) * zoom + np.tile(shift, 2))
    return cv2.warpAffine(scene.render_frame(frame), matrix, (480, 360)), boxes


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    "motion", [{"x": 160}, {"x": -130, "y": 60}, {"y": -120}, {"zoom": 1.3}, {"zoom": 1 / 1.3}]
)
def test_ids_survive_an_abrupt_pan_or_zoom(tracker, seed, motion):
    scene = Scene(960, 720, 60, object_size=26, speed=0.01, seed=seed)
    (image, before), (_, after) = (
        render_camera_view(scene, 0),
        render_camera_view(scene, 10, **motion),
    )
    is_in_view = np.all(
        [(boxes > 5) & (boxes < [475, 355] * 2) for boxes in (before, after)], (0, 2)
    )
    tracker.init_targets(image, before[is_in_view])
    for frame in range(11):
        result = tracker.track(render_camera_view(scene, frame, **motion if frame > 5 else {})[0])
    assert is_in_view.sum() > 3 and len(get_tracked_ids(result)) == is_in_view.sum()
    assert (compute_corner_iou(result.boxes, after[is_in_view]) > 0.6).all()


@pytest.mark.parametrize("pan", [-60, 25, 65])
def test_a_target_added_on_an_untracked_frame_during_a_pan_is_tracked_like_the_others(tracker, pan):
    scene = Scene(960, 720, 60, object_size=20, speed=0, seed=2)
    (before, old), (after, new) = render_camera_view(scene, 0), render_camera_view(scene, 0, pan)
    first, second = np.flatnonzero(((old > 70) & (old < [400, 290] * 2)).all(1))[:2]
    tracker.init_targets(before, old[first])
    tracker.track(before)
    tracker.init_targets(after, new[second])
    for step in range(3):
        image, boxes = render_camera_view(scene, 0, pan + 5 * step)
        result = tracker.track(image)
        assert (compute_corner_iou(result.boxes, boxes[[first, second]]) > 0.7).all()


@pytest.mark.parametrize("seed", range(4))
def test_after_a_scene_cut_no_id_moves_to_a_different_object(tracker, seed):
    old, new = (Scene(WIDTH, HEIGHT, 12, seed=value) for value in (seed, seed + 10))
    tracker.init_targets(old.render_frame(0), old.get_boxes(0))
    list(tracker.track_stream(old.render_frames(5)))
    assert not any(
        get_tracked_ids(result) for result in tracker.track_stream(new.render_frames(30))
    )


def test_ids_survive_a_scene_cut_and_its_reverse(tracker):
    old, other = (Scene(WIDTH, HEIGHT, 4, speed=0.01, seed=seed) for seed in (1, 11))
    tracker.init_targets(old.render_frame(0), old.get_boxes(0))
    *_, cut_result = tracker.track_stream([*old.render_frames(5), *other.render_frames(10)])
    *_, return_result = tracker.track_stream(map(old.render_frame, range(15, 40)))
    assert get_tracked_ids(cut_result) == []
    assert [get_overlapping_ids(return_result, box) for box in old.get_boxes(39)] == [
        [1],
        [2],
        [3],
        [4],
    ]


def test_unstable_classes_and_duplicate_detections_give_one_id_with_the_majority_class(
    tracker, scene
):
    rng, box = np.random.default_rng(scene.seed), scene.get_boxes((100, 100))
    for frame in range(60):
        classes = [7 if rng.random() < 0.3 else 2, *[[], [2], [7]][frame % 3]]
        detections = Detections(
            box + rng.normal(0, 0.8, (len(classes), 4)), [0.9, 0.8][: len(classes)], classes
        )
        result = tracker.track(
            scene.add_sensor_noise(scene.render_image((100, 100))),
            detections if frame % 2 else None,
        )
        assert result.ids.tolist() == [1] * (frame > 0)
    assert result.class_ids == [2] and sorted(result.detection_ids) == [-1, 1]


def test_overlapping_objects_of_different_classes_keep_separate_ids(tracker, scene):
    bicycle = SyntheticObject(scene.seed + 3)
    for x in range(60, 140, 2):
        image = scene.object.draw(bicycle.draw(scene.render_image(), (x, 112)), (x, 100))
        boxes = [scene.object.get_box((x, 100)), bicycle.get_box((x, 112))]
        result = tracker.track(
            image, create_detections(boxes, class_ids=[0, 1]) if x % 10 == 0 else None
        )
    assert (get_tracked_ids(result), result.class_ids.tolist()) == ([1, 2], [0, 1])


@pytest.mark.parametrize("fraction", [0.45, 0.6])
def test_box_contained_in_its_detection_is_corrected_and_keeps_its_id(tracker, fraction):
    scene = SyntheticScene(1, size=90)
    full_box = scene.object.get_box((100, 60))
    partial_box = np.r_[
        full_box[:2] + 10, full_box[:2] + 10 + fraction * (full_box[2:] - full_box[:2])
    ]
    tracker.init_targets(scene.render_image((100, 60)), [partial_box])
    tracker.track(scene.add_sensor_noise(scene.render_image((100, 60))))
    result = tracker.track(
        scene.add_sensor_noise(scene.render_image((100, 60))), create_detections([full_box])
    )
    assert result.ids.tolist() == get_overlapping_ids(result, full_box, 0.75) == [1]


@pytest.mark.parametrize("size", [8, 14])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_small_object_that_moves_three_times_its_size_a_frame_has_one_id(tracker, size, seed):
    scene = SyntheticScene(seed, size, (720, 180))
    for frame in range(16):
        corner = (10 + 3 * size * frame, 60 + 3 * frame)
        result = tracker.track(
            scene.render_image(corner), create_detections(scene.get_boxes(corner))
        )
        assert (
            result.ids.tolist() == get_overlapping_ids(result, scene.object.get_box(corner)) == [1]
        )


def test_stationary_object_keeps_its_id_behind_a_slow_occluder(tracker, scene):
    occluder, stationary_box = (
        SyntheticObject(scene.seed + 5, 120),
        scene.object.get_box((150, 100)),
    )
    for frame, x in enumerate(range(-40, 230, 2)):
        occluder_box = occluder.get_box((x, 55))
        boxes = [occluder_box] + [stationary_box] * bool(
            occluder_box[2] < stationary_box[0] + 10 or occluder_box[0] > stationary_box[2] - 10
        )
        image = scene.add_sensor_noise(occluder.draw(scene.render_image((150, 100)), (x, 55)))
        result = tracker.track(image, create_detections(boxes) if frame % 5 == 0 else None)
    assert get_overlapping_ids(result, stationary_box) == [2] and result.ids.tolist() == [1, 2]


def test_visible_object_that_the_detector_misses_keeps_its_id(tracker, scene):
    box = scene.get_boxes((150, 100))
    for frame in range(200):
        detections = create_detections(box[: not 15 <= frame < 190]) if frame % 5 == 0 else None
        result = tracker.track(scene.add_sensor_noise(scene.render_image((150, 100))), detections)
        assert result.ids.tolist() == get_tracked_ids(result) == [1]


@pytest.mark.parametrize("is_caller_defined", [True, False])
def test_visible_target_is_tracked_after_the_detector_misses_twice_and_stops(
    tracker, scene, is_caller_defined
):
    image, box = scene.render_image((150, 100)), scene.get_boxes((150, 100))
    tracker.init_targets(image, box) if is_caller_defined else tracker.track(
        image, create_detections(box)
    )
    for frame in range(20):
        result = tracker.track(
            scene.add_sensor_noise(image), create_detections([]) if frame < 2 else None
        )
    assert get_tracked_ids(result) == [1]


def test_low_confidence_detection_needs_repeated_hits_to_get_an_id(tracker, scene):
    image, box = scene.render_image((150, 100)), scene.get_boxes((150, 100))
    detector_outputs = [
        create_detections(box, 0.6),
        *[create_detections([])] * 3,
        *[create_detections(box, 0.6)] * 3,
    ]
    results = [
        tracker.track(scene.add_sensor_noise(image), detections) for detections in detector_outputs
    ]
    assert [result.ids.tolist() for result in results] == [[]] * 6 + [[1]]
    assert [result.detection_ids.tolist() for result in results[-3:]] == [[-1], [-1], [1]]
    assert not any(len(result.removed_ids) for result in results)


def test_low_score_detections_prevent_retirement(tracker, scene):
    box = scene.get_boxes((150, 100))
    tracker.track(scene.render_image((150, 100)), create_detections(box))
    results = [
        tracker.track(
            scene.add_sensor_noise(scene.render_image((150, 100))), create_detections(box, 0.15)
        )
        for _ in range(60)
    ]
    assert {(*get_tracked_ids(result), *result.detection_ids) for result in results} == {(1, 1)}


@pytest.mark.parametrize("scores", [[95, 3], [0.9, -0.4], [-1, -1]])
def test_out_of_range_scores_set_detections_error_and_the_frame_is_tracked(tracker, scene, scores):
    scene.initialize_targets(tracker, (100, 100))
    result = tracker.track(
        scene.render_image((104, 100)), Detections(scene.get_boxes((5, 5), (200, 50)), scores)
    )
    assert "from 0 to 1" in str(result.detections_error)
    assert (
        get_overlapping_ids(result, scene.object.get_box((104, 100)), 0.8)
        == result.ids.tolist()
        == [1]
    )
    assert result.detection_ids.tolist() == [-1, -1]


@pytest.mark.parametrize("delay", [0, 3])
def test_detection_ids_map_each_detection_to_its_target(tracker, delay):
    scene, order = Scene(WIDTH, HEIGHT, 3, seed=5), [2, 0, 1]
    for frame in range(12):
        detected_frame, detections = frame - delay, None
        if detected_frame >= 0:
            boxes = [
                *scene.get_boxes(detected_frame)[order if detected_frame else [0, 1, 2]],
                [0, 0, 0, 0],
            ]
            detections = create_detections(boxes, frame_id=detected_frame)
        detection_ids = tracker.track(scene.render_frame(frame), detections).detection_ids.tolist()
        assert detection_ids == (
            [] if detected_frame < 0 else [3, 1, 2, -1] if detected_frame else [1, 2, 3, -1]
        )


@settings(max_examples=15)
@given(st.integers(0, 10**6))
@example(1788)  # A detection matches a tentative target that retires at once.
def test_random_input_preserves_row_order_unique_ids_and_valid_scores(engine, seed):
    rng, tracker, scene = (
        np.random.default_rng(seed),
        Tracker(engine=engine),
        Scene(160, 120, 5, speed=0.2),
    )
    current_ids, used_ids, frame = (
        tracker.init_targets(scene.render_frame(0), scene.get_boxes(0)[:2]).tolist(),
        {1, 2},
        0,
    )
    for _ in range(40):
        frame += int(rng.choice([0, 1, 1, 1, 9]))
        image = (
            scene.render_frame(frame)
            if rng.random() < 0.85
            else np.roll(scene.render_frame(0)[::-1], frame, 1)
        )
        detected_frame = max(frame - int(rng.choice([0, 0, 2])), 0)
        boxes = scene.get_boxes(detected_frame)[rng.integers(0, 5, rng.integers(7))] + rng.normal(
            0, 4, 4
        )
        detections = Detections(
            boxes, rng.random(len(boxes)), rng.integers(-1, 2, len(boxes)), detected_frame
        )
        result = tracker.track(image, detections if rng.random() < 0.6 else None, frame)
        remaining_ids = [
            target_id for target_id in current_ids if target_id not in result.removed_ids
        ]
        current_ids = result.ids.tolist()
        assert current_ids[: len(remaining_ids)] == remaining_ids and used_ids.isdisjoint(
            current_ids[len(remaining_ids) :]
        )
        assert set(result.detection_ids) <= {-1, *current_ids} and len(set(current_ids)) == len(
            current_ids
        )
        assert (result.scores[result.states == TargetState.TRACKED] > 0.01).all()
        assert (result.boxes[:, 2:] > result.boxes[:, :2]).all()
        used_ids.update(current_ids)
