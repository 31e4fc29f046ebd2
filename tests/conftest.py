from pathlib import Path

import pytest
from hypothesis import settings

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# The same examples on every run, and no deadline that a busy machine could miss.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real footage, with labelled sequences under eval/."""
    if not (SHARED_DATA / "eval").is_dir():
        pytest.skip(f"needs the labelled footage in {SHARED_DATA}, which is not in the repository")
    return SHARED_DATA


@pytest.fixture
def write_sequence(tmp_path):
    """A function that saves a generated scene in MOTChallenge's layout, with perfect detections."""
    import cv2

    def write_scene(scene, frame_count, name="scene"):
        directory = tmp_path / "sequences" / name
        for subdirectory in ("img1", "gt", "det"):
            (directory / subdirectory).mkdir(parents=True)
        ground_truth_rows, detection_rows = [], []
        for frame_index in range(frame_count):
            cv2.imwrite(
                str(directory / "img1" / f"{frame_index + 1}.png"), scene.render_frame(frame_index)
            )
            for target_id, (x0, y0, x1, y1) in enumerate(scene.get_boxes(frame_index), 1):
                box = f"{x0 + 1},{y0 + 1},{x1 - x0},{y1 - y0}"
                ground_truth_rows.append(f"{frame_index + 1},{target_id},{box},1,1,1\n")
                detection_rows.append(f"{frame_index + 1},-1,{box},0.9\n")
        (directory / "gt" / "gt.txt").write_text("".join(ground_truth_rows))
        (directory / "det" / "det.txt").write_text("".join(detection_rows))
        return directory

    return write_scene
