import asyncio
import json

import cv2
import numpy as np

from examples import many_cameras, slow_detector
from examples.count_crossings import count_crossings
from siamfast_client import Detections
from tests.model.synthetic_scene import SyntheticScene
from tests.server.harness import BOXES, IMAGE, SCENE, create_reference_tracker


def write_images(images, directory):
    directory.mkdir()
    for index, image in enumerate(images):
        cv2.imwrite(str(directory / f"{index}.png"), image)
    return str(directory)


def test_other_cameras_are_tracked_when_one_is_missing(server, tmp_path, capsys):
    cameras = [str(tmp_path / "absent.mp4"), "1,1,9,9"]
    for name, box in zip(("door", "yard"), BOXES, strict=True):
        cameras += [write_images(SCENE.render_frames(4), tmp_path / name), ",".join(map(str, box))]
    asyncio.run(many_cameras.main(["--server", server.address, *cameras]))
    lines = capsys.readouterr().out.splitlines()
    assert sum("camera 1 stopped" in line for line in lines) == 1
    for name, expected_box in zip(("camera 2", "camera 3"), SCENE.get_boxes(3), strict=True):
        [last_line] = [line for line in lines if f"{name} 3 " in line]
        np.testing.assert_allclose(
            json.loads(last_line.partition(f"{name} 3 ")[2]), [expected_box], atol=6
        )


def test_the_slow_detector_loop_starts_targets(server, tmp_path, capsys):
    arguments = [write_images([IMAGE] * 14, tmp_path / "video"), "--server", server.address]
    slow_detector.main(arguments, lambda: lambda image: Detections(BOXES, [0.9, 0.9]))
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), lines[0], lines[-1]) == (14, "0 [] ", "13 [1, 2] ")


def test_crossings_are_counted_once_per_direction():
    scene, tracker = SyntheticScene(0), create_reference_tracker()
    y_positions = [*range(20, 104, 4), *[100, 104] * 5, *range(104, 190, 4)]
    positions = [((40, y), (200, 204 - y)) for y in y_positions]
    scene.initialize_targets(tracker, *positions[0])
    results = tracker.track_stream(
        scene.add_sensor_noise(scene.render_image(*pair)) for pair in positions
    )
    assert count_crossings(results, line_y=120) == (1, 1)
