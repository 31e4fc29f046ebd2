import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from siamfast_cli.annotator import Annotator
from siamfast_core.types import TargetState, TrackResult
from siamfast_testing.scenes import Scene


@settings(max_examples=30)
@given(st.integers(16, 200), st.integers(16, 200), st.floats(1, 300), st.integers(0, 999))
def test_ground_truth_box_equals_the_rendered_extent(width, height, object_size, frame_index):
    scene = Scene(width, height, 1, object_size=object_size)
    rows, columns = np.nonzero(
        (scene.render_frame(frame_index) != Scene(width, height, 0).render_frame(0)).any(2)
    )
    rendered_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert scene.get_boxes(frame_index).tolist() == [rendered_box]


def test_seed_determines_the_scene():
    first, repeated, other = (Scene(96, 64, 3, seed=seed).render_frame(5) for seed in (1, 1, 2))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_annotator_colors_only_tracked_targets_and_copies_the_frame():
    image = np.zeros((100, 200, 3), np.uint8)
    boxes = np.array([[10, 30, 50, 80], [120, 30, 160, 80]], np.float32)
    states = np.array([TargetState.TRACKED, TargetState.LOST], np.uint8)
    result = TrackResult(0, np.array([2**62, 1]), boxes, np.ones(2), states, np.array([-1, -1]))
    canvas = Annotator({}).draw_result(image, result)
    assert not image.any()
    assert np.ptp(canvas[60, 10]) > 100
    assert canvas[60, 120].any()
    assert np.ptp(canvas[60, 120]) == 0


def test_annotator_draws_the_label_outside_the_box_and_the_trajectory():
    annotator, image = Annotator({2: "motorcycle"}), np.zeros((100, 200, 3), np.uint8)
    for x in range(20, 100, 5):
        box, ones = np.float32([[x, 40, x + 10, 50]]), np.ones(1, np.uint8)
        canvas = annotator.draw_result(image, TrackResult(0, ones, box, ones, ones, 2 * ones))
    assert not canvas[42:48, 97:103].any()
    assert canvas[50, 60].any()
