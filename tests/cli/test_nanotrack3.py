"""The NanoTrack v3 baseline's cropping and box decoding, on generated ONNX networks."""

import numpy as np
import onnx
import pytest

from benchmarks.peers import NANOTRACK_MIN_SCORE, PerTargetTracker, create_instance_factory
from siamfast_core.errors import InvalidInput
from siamfast_core.types import TargetState

# The real files' names and fixed input sizes. Each feature is a grid cell's mean intensity.
BACKBONE = """
<ir_version: 8, opset_import: ["" : 17]>
backbone (float[1, 3, 255, 255] input) => (float[1, 1, 15, 15] output) {
    gray = ReduceMean<axes = [1]>(input)
    output = AveragePool<kernel_shape = [31, 31], strides = [16, 16]>(gray)
}
"""
# The score increases with intensity. Each side is 31.75 px from its cell, which is half of a square
# target's size in the crop.
HEAD = """
<ir_version: 8, opset_import: ["" : 17]>
head (float[1, 1, 7, 7] input1, float[1, 1, 15, 15] input2)
    => (float[1, 2, 15, 15] logits, float[1, 4, 15, 15] distances)
    <float gain = {0.1}, float threshold = {20}, float distance = {31.75},
     int64[4] shape = {1, 4, 15, 15}, int64[4] cell_shape = {1, 1, 15, 15}> {
    foreground = Mul(input2, gain)
    background = Expand(threshold, cell_shape)
    logits = Concat<axis = 1>(background, foreground)
    distances = Expand(distance, shape)
}
"""


def render_marker(center_x, center_y, side):
    """Return a black frame with a white square of half of the target's `side`."""
    image, radius = np.zeros((480, 640, 3), np.uint8), side // 4
    image[center_y - radius : center_y + radius, center_x - radius : center_x + radius] = 255
    return image


def create_box(center_x, center_y, side):
    return [center_x - side / 2, center_y - side / 2, center_x + side / 2, center_y + side / 2]


@pytest.fixture
def tracker(tmp_path):
    for name, text in (("backbone", BACKBONE), ("head", HEAD)):
        onnx.save(onnx.parser.parse_model(text), tmp_path / f"nanotrack_{name}.onnx")
    create_instance = create_instance_factory("nanotrack3", tmp_path)
    return PerTargetTracker(create_instance, min_score=NANOTRACK_MIN_SCORE)


@pytest.mark.parametrize("side", [32, 64, 128])
def test_box_follows_a_target_that_moves_by_whole_cells(tracker, side):
    center, stride_px = np.array([320, 240]), side // 4
    tracker.init_targets(render_marker(*center, side), [create_box(*center, side)])
    for cell_offset in ([1, 0], [0, -2], [-2, 1], [0, 0]):
        center += stride_px * np.array(cell_offset)
        result = tracker.track(render_marker(*center, side))
        assert result.boxes[0] == pytest.approx(create_box(*center, side), abs=side / 32)
        assert result.states.tolist() == [TargetState.TRACKED]


def test_low_score_is_reported_as_lost(tracker):
    image = render_marker(320, 240, 64)
    tracker.init_targets(image, [create_box(320, 240, 64)])
    assert tracker.track(np.zeros_like(image)).states.tolist() == [TargetState.LOST]


def test_missing_weights_error_names_the_file_and_its_source(tmp_path):
    with pytest.raises(InvalidInput, match=r"nanotrack_backbone\.onnx is missing.*SiamTrackers"):
        create_instance_factory("nanotrack3", tmp_path)
