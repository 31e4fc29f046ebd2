"""List and read the images of a directory."""

import re
from pathlib import Path
from typing import cast

import cv2
import numpy as np

from siamfast_core.errors import InvalidInput
from siamfast_core.types import Pixels

IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


def _get_natural_sort_key(path: Path) -> list[str | int]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def list_images(directory: Path) -> list[Path]:
    """Return the images that are not hidden files, in natural order: 2.jpg before 10.jpg."""
    images = (path for path in directory.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES)
    return sorted(
        (path for path in images if not path.name.startswith(".")), key=_get_natural_sort_key
    )


def read_image(path: Path) -> Pixels:
    # Not imread, which crashes on a name that is not UTF-8.
    try:
        image = cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), cv2.IMREAD_COLOR)
    except (OSError, cv2.error):
        image = None
    if image is None:
        raise InvalidInput(f"cannot read {path} as an image")
    return cast(Pixels, image)
