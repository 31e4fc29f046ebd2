"""Training data on disk: COCO-format stills, and clips in MOTChallenge's or GOT-10k's layout."""

import json
import math
import re
import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, cast

import cv2
import numpy as np

from siamfast_core.errors import InvalidInput
from siamfast_core.sequences import Sequence, find_sequences
from siamfast_core.types import Floats, Pixels
from siamfast_core.video.image_directory import list_images, read_image

ANNOTATIONS_FILE = "annotations.json"
MIN_SIDE_PX = 4
MIN_INSTANCE_PX = 20
"""The minimum geometric mean side of an object in a still."""
MIN_VISIBILITY = 0.5
HELD_OUT_MODULUS = 5
"""One in this many clips is held out."""


@dataclass(frozen=True, eq=False)
class Instance:
    """One labeled object in a still, or in a frame of a clip."""

    image_source: Path | tuple[Sequence, int]
    """The still's path, or the clip and the frame index."""
    box: Floats
    """Corners."""
    polygons: list[Floats]
    """The outline. Empty if the object has only a box."""
    category: int = 0

    @property
    def aspect_bin(self) -> int:
        """The quantized logarithm of height over width."""
        width, height = self.box[2:] - self.box[:2]
        return round(1.5 * math.log(height / width))

    def read_image(self) -> Pixels:
        if isinstance(self.image_source, Path):
            return read_image(self.image_source)
        return read_frame(*self.image_source)


type Track = list[Instance]
"""The instances of one object in frame order. An object in a still has one."""


class DataSource(NamedTuple):
    """The contents of one data directory."""

    image_paths: list[Path]
    """The stills. Empty for a directory of clips."""
    tracks: list[Track]


def read_source(directory: Path) -> DataSource:
    """Read the labels of a directory of stills, or of the clips that are not held out.

    Raises:
        InvalidInput: The directory is missing, or has no usable labels.
    """
    if not directory.is_dir():
        hint = ": create it with `siamfast outline`" if directory.parent.name == "outlines" else ""
        raise InvalidInput(f"the data directory {directory} does not exist{hint}")
    is_coco = (directory / ANNOTATIONS_FILE).exists()
    return _read_coco(directory) if is_coco else _read_clips(directory)


def _read_coco(directory: Path) -> DataSource:
    """File names are relative to `images/`. Annotations with one `track_id` are one object."""
    tracks, annotations_path = defaultdict(list), directory / ANNOTATIONS_FILE
    try:
        coco = json.loads(annotations_path.read_bytes())
        paths = {image["id"]: directory / "images" / image["file_name"] for image in coco["images"]}
        for index, label in enumerate(coco["annotations"]):
            x, y, w, h = label["bbox"]
            if label.get("iscrowd") or min(w, h) < MIN_SIDE_PX or w * h < MIN_INSTANCE_PX**2:
                continue
            outline = label.get("segmentation")
            outline = outline if isinstance(outline, list) else []
            polygons: list[Floats] = [
                np.array(points, np.float32).reshape(-1, 2) for points in outline
            ]
            box = np.array([x, y, x + w, y + h], np.float32)
            instance = Instance(paths[label["image_id"]], box, polygons, label["category_id"])
            tracks[label.get("track_id", (index,))].append(instance)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"cannot read {annotations_path} as COCO: {error!r}") from None
    return DataSource(list(paths.values()), list(tracks.values()))


def is_held_out(clip: Sequence) -> bool:
    """Split by a hash of the name. Parts of one video (car16_1, car16_2) get the same result."""
    video_name = re.sub(r"_\d$", "", clip.name)
    return zlib.crc32(video_name.encode()) % HELD_OUT_MODULUS == 0


def _read_clips(directory: Path) -> DataSource:
    clips = [clip for clip in find_sequences(directory) if not is_held_out(clip)]
    if not clips:
        raise InvalidInput(f"every clip in {directory} is held out for validation: add more clips")
    tracks = defaultdict(list)
    for clip in clips:
        labels = clip.labels
        is_large = (labels.boxes[:, 2:] - labels.boxes[:, :2]).min(1) >= MIN_SIDE_PX
        labels = labels[labels.evaluated_mask & is_large & (labels.visibility >= MIN_VISIBILITY)]
        for row in np.argsort(labels.frames, kind="stable"):
            instance = Instance((clip, int(labels.frames[row])), labels.boxes[row], [])
            tracks[clip, labels.ids[row]].append(instance)
    return DataSource([], list(tracks.values()))


@lru_cache(maxsize=256)
def _load_encoded_frames(clip: Sequence) -> list[Path] | list[Pixels]:
    """Return image files, or a video's frames as JPEG, since seeking in a video is slow."""
    if paths := list_images(clip.path / "img1" if (clip.path / "img1").is_dir() else clip.path):
        return paths
    quality = [cv2.IMWRITE_JPEG_QUALITY, 92]
    return [cv2.imencode(".jpg", frame, quality)[1] for frame in clip.read_frames()]


def read_frame(clip: Sequence, index: int) -> Pixels:
    frames = _load_encoded_frames(clip)
    if index >= len(frames):
        raise InvalidInput(f"{clip.path} labels frame {index + 1} but has only {len(frames)}")
    encoded = frames[index]
    if isinstance(encoded, Path):
        return read_image(encoded)
    return cast(Pixels, cv2.imdecode(encoded, cv2.IMREAD_COLOR))
