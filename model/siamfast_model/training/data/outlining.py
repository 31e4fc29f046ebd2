"""Model-labelled outlines: SAM 2.1 segments labeled boxes, so that they can become sprites.

The result is a directory in COCO's format. The instances of one object in a clip share a
`track_id`, so that a synthetic clip can animate them.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from tqdm import trange
from transformers import Sam2Model

from siamfast_core.errors import InvalidInput
from siamfast_core.types import Floats, Pixels
from siamfast_model.modeling.precision import enable_mixed_precision
from siamfast_model.training.data.sources import ANNOTATIONS_FILE, Instance, read_source

SEGMENTATION_MODEL = "facebook/sam2.1-hiera-tiny"
MOSAIC_PX = 1024
CELLS_PER_SIDE = 5
"""Objects are small, so a mosaic of 25 of them is segmented in one forward pass."""
CELL_PX = MOSAIC_PX // CELLS_PER_SIDE
OBJECT_PX = 150
MIN_SIZE_PX = 22
MIN_CONFIDENCE = 0.7
MIN_BOX_AGREEMENT = 0.7
"""The minimum product of the width and height ratios between a mask and its labeled box."""
IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


class _Cell(NamedTuple):
    """A crop centered on one instance. The image's point p is at `p * zoom + shift` in it."""

    instance: Instance
    track_id: int
    zoom: float
    shift: Floats

    @classmethod
    def from_instance(cls, instance: Instance, track_id: int) -> Self:
        low, high = instance.box.reshape(2, 2)
        zoom = OBJECT_PX / float((high - low).max())
        return cls(instance, track_id, zoom, CELL_PX / 2 - (low + high) / 2 * zoom)

    @property
    def box(self) -> Floats:
        return self.instance.box * self.zoom + np.tile(self.shift, 2)

    def crop_image(self) -> np.ndarray:
        image, zoom = self.instance.read_image(), self.zoom
        blurred = cv2.GaussianBlur(image, (0, 0), 0.35 / zoom) if zoom < 0.7 else image
        matrix = np.column_stack([zoom * np.eye(2), self.shift + (zoom - 1) / 2])
        return cv2.warpAffine(blurred, matrix, (CELL_PX, CELL_PX), borderMode=cv2.BORDER_REPLICATE)


def generate_outlines(source_directory: Path, output_directory: Path, device: torch.device) -> int:
    """Segment the objects that have no outline, in stills or in clips that are not held out.

    Args:
        source_directory: A directory of stills in COCO's format, or of clips.
        output_directory: The directory to create, in COCO's format.
        device: The device of the segmentation model.

    Returns:
        The number of instances whose outline was accepted.

    Raises:
        InvalidInput: The source cannot be read, or `output_directory` has annotations.
    """
    annotations_path = output_directory / ANNOTATIONS_FILE
    if annotations_path.exists():
        raise InvalidInput(
            f"{output_directory} already contains outlines: choose another directory"
        )
    cells = [
        _Cell.from_instance(instance, track_id)
        for track_id, track in enumerate(read_source(source_directory).tracks)
        for instance in track
        if not instance.polygons and (instance.box[2:] - instance.box[:2]).prod() >= MIN_SIZE_PX**2
    ]
    model = Sam2Model.from_pretrained(SEGMENTATION_MODEL).to(device)  # type: ignore[arg-type]
    image_directory = output_directory / "images"
    image_directory.mkdir(parents=True, exist_ok=True)
    images: dict[object, dict[str, Any]] = {}
    labels = []
    for start in trange(0, len(cells), CELLS_PER_SIDE**2, unit="mosaic", disable=None):
        batch = cells[start : start + CELLS_PER_SIDE**2]
        masks = _segment_cells(model, batch, device)
        for cell, (mask, confidence) in zip(batch, masks, strict=True):
            if confidence < MIN_CONFIDENCE or not (polygons := _extract_polygons(mask, cell)):
                continue
            instance, box = cell.instance, cell.instance.box
            if instance.image_source not in images:
                images[instance.image_source] = _save_image(instance, len(images), image_directory)
            labels.append(
                {
                    "image_id": images[instance.image_source]["id"],
                    "category_id": instance.category,
                    "track_id": cell.track_id,
                    "bbox": np.r_[box[:2], box[2:] - box[:2]].tolist(),
                    "segmentation": polygons,
                }
            )
    info = {"description": f"Model-labelled by {SEGMENTATION_MODEL}"}
    coco = {"info": info, "images": [*images.values()], "annotations": labels}
    annotations_path.write_text(json.dumps(coco))
    return len(labels)


def _save_image(instance: Instance, image_id: int, directory: Path) -> dict[str, Any]:
    """Return the image's COCO record."""
    if isinstance(source := instance.image_source, Path):
        shutil.copyfile(source, path := directory / f"{image_id}{source.suffix}")
    else:
        cv2.imwrite(str(path := directory / f"{image_id}.jpg"), instance.read_image())
    return {"id": image_id, "file_name": path.name}


@torch.inference_mode()
def _segment_cells(
    model: Sam2Model, cells: list[_Cell], device: torch.device
) -> Iterator[tuple[Pixels, float]]:
    """Yield each cell's mask and the model's estimate of its IoU."""
    mosaic = np.zeros((MOSAIC_PX, MOSAIC_PX, 3), np.uint8)
    positions = (divmod(index, CELLS_PER_SIDE) for index in range(len(cells)))
    origins = [(CELL_PX * column, CELL_PX * row) for row, column in positions]
    for cell, (x, y) in zip(cells, origins, strict=True):
        mosaic[y : y + CELL_PX, x : x + CELL_PX] = cell.crop_image()[..., ::-1]
    pixels = torch.tensor((mosaic - IMAGENET_MEAN) / IMAGENET_STD).permute(2, 0, 1)[None]
    boxes = torch.tensor(np.array([cell.box for cell in cells]) + np.tile(origins, 2))[None]
    with enable_mixed_precision(device):
        outputs = model(
            pixel_values=pixels.to(device, torch.float32),
            input_boxes=boxes.to(device, torch.float32),
            multimask_output=False,
        )
    for logits, confidence, (x, y) in zip(
        outputs.pred_masks[0], outputs.iou_scores[0, :, 0].tolist(), origins, strict=True
    ):
        mask = F.interpolate(logits[None].float(), MOSAIC_PX, mode="bilinear")[0, 0] > 0
        yield mask[y : y + CELL_PX, x : x + CELL_PX].byte().cpu().numpy(), confidence


def _extract_polygons(mask: Pixels, cell: _Cell) -> list[list[float]]:
    """Return the mask's polygons in image pixels, or none if its extent differs from the box."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    min_area = max(0.03 * mask.sum(), 20)
    parts = [cv2.approxPolyDP(c, 0.7, True) for c in contours if cv2.contourArea(c) > min_area]
    if not parts:
        return []
    ratios = np.ptp(np.concatenate(parts)[:, 0], axis=0) / (cell.box[2:] - cell.box[:2])
    if np.minimum(ratios, 1 / ratios.clip(1e-3)).prod() < MIN_BOX_AGREEMENT:
        return []
    return [
        ((part[:, 0] + 0.5 - cell.shift) / cell.zoom).ravel().round(1).tolist() for part in parts
    ]
