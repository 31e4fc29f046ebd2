import json

import cv2
import pytest

from siamfast_model import Engine, Tracker
from siamfast_testing.scenes import Scene


@pytest.fixture(scope="session")
def engine():
    return Engine()


@pytest.fixture
def tracker(engine):
    return Tracker(engine=engine)


@pytest.fixture
def data_directory(tmp_path, write_sequence):
    """A directory with a synthetic COCO dataset, `stills`, and one clip in `sequences`."""
    (tmp_path / "stills" / "images").mkdir(parents=True)
    images, labels = [], []
    for index in range(3):
        scene = Scene(200, 160, 2, object_size=45, seed=index)
        cv2.imwrite(str(tmp_path / "stills" / "images" / f"{index}.png"), scene.render_frame(0))
        images.append({"id": index, "file_name": f"{index}.png"})
        for x0, y0, x1, y1 in scene.get_boxes(0).tolist():
            box, outline = [x0, y0, x1 - x0, y1 - y0], [[x0, y0, x1, y0, x1, y1, x0, y1]]
            labels.append(
                {"image_id": index, "category_id": 1, "bbox": box, "segmentation": outline}
            )
    coco = {"images": images, "annotations": labels}
    (tmp_path / "stills" / "annotations.json").write_text(json.dumps(coco))
    write_sequence(Scene(160, 120, 2, object_size=30), 4, "clip")
    return tmp_path
