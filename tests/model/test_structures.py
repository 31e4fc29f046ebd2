"""Box arithmetic on both array types, and frame buffers."""

import av
import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from siamfast_core.video.packets import DecodedFrame
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_model.structures import boxes as box_ops
from siamfast_model.structures.crops import CropWindows
from siamfast_model.structures.frames import ScaledImage
from siamfast_model.structures.yuv import create_frame_buffer
from siamfast_testing.scenes import Scene

BOXES = st.tuples(*[st.floats(-50, 50)] * 2, *[st.floats(1, 100)] * 2)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@given(first=BOXES, second=BOXES)
def test_box_functions_invert_each_other_and_match_the_reference_iou(convert, first, second):
    first, second = convert(np.array([first])), convert(np.array([second]))
    corners = box_ops.to_corners(first), box_ops.to_corners(second)
    decoded = box_ops.apply_deltas(first, box_ops.compute_deltas(first, second))
    assert type(decoded) is type(first)
    for actual, expected in [
        (decoded, second),
        (box_ops.from_corners(corners[0]), first),
        (box_ops.compute_size(first)[:, 0] ** 2, box_ops.compute_area(first)),
        (
            box_ops.compute_iou(first, second),
            compute_corner_iou(*(box.numpy() if torch.is_tensor(box) else box for box in corners)),
        ),
    ]:
        np.testing.assert_allclose(actual.tolist(), expected.tolist(), atol=1e-5)


@pytest.mark.parametrize("pixel_format", ["yuv420p", "nv12", "bgr24"])
def test_frame_buffer_converts_to_the_image_that_its_tiles_show(pixel_format):
    image = cv2.blur(Scene(162, 120, 3).render_frame(0), (5, 5))
    frame = av.VideoFrame.from_ndarray(image, "bgr24").reformat(format=pixel_format)
    frame.colorspace = 6  # BT.601
    frame_buffer = create_frame_buffer(DecodedFrame(0.0, frame))
    converted = frame_buffer.to_bgr_image()
    assert (converted.size, converted.pixels.shape) == ((162, 120), image.shape)
    assert np.abs(converted.pixels.astype(int) - image).mean() < 2.5
    tiles = np.empty((1, 64, 64, 3), np.uint8)
    frame_buffer.crop_tiles(CropWindows(np.float32([[40, 20]]), np.float32([[1, 1]])), tiles)
    assert np.abs(converted.pixels[20:84, 40:104].astype(int) - tiles[0]).max() <= 3


def test_downscaled_image_scales_windows_to_its_pixels():
    image = ScaledImage.from_array(np.zeros((100, 200, 3), np.uint8)).downscale(5000).to_bgr_image()
    origins, steps = image.scale_windows(CropWindows(np.float32([[20, 10]]), np.float32([[2, 4]])))
    assert (origins.tolist(), steps.tolist()) == ([[10, 5]], [[1, 2]])
