"""Draw boxes, recent trajectories and labels on frames."""

import colorsys
from collections import deque
from collections.abc import Mapping

import cv2
import numpy as np

from siamfast_core.types import Pixels, TargetState, TrackResult

TRAJECTORY_FRAMES = 20
LOST_DISPLAY_FRAMES = 25
_HUE_STEP = 0.618034
_LOST_COLOR = (170, 170, 170)
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def _get_target_color(target_id: int) -> tuple[int, ...]:
    """Return a BGR color. Steps of the inverse golden ratio separate consecutive ids' hues."""
    rgb = colorsys.hsv_to_rgb(target_id % 1000 * _HUE_STEP % 1, 0.75, 1)
    return tuple(round(255 * channel) for channel in reversed(rgb))


class Annotator:
    """Annotates the frames of one video, which must be passed in order."""

    def __init__(self, class_names: Mapping[int, str]) -> None:
        self._class_names = class_names
        self._trajectories: dict[int, deque[tuple[int, int]]] = {}
        self._lost_frame_counts: dict[int, int] = {}

    def draw_result(self, image: Pixels, result: TrackResult) -> Pixels:
        """Return an annotated copy. Lost targets are gray for `LOST_DISPLAY_FRAMES` frames."""
        canvas, line_width = image.copy(), max(1, round(min(image.shape[:2]) / 540))
        ids, boxes = result.ids.tolist(), np.rint(result.boxes).astype(int).tolist()
        lost_mask = (result.states == TargetState.LOST).tolist()
        self._lost_frame_counts = {
            target_id: self._lost_frame_counts.get(target_id, 0) + 1
            for target_id, is_lost in zip(ids, lost_mask, strict=True)
            if is_lost
        }
        self._trajectories = {
            target_id: self._trajectories.get(target_id, deque(maxlen=TRAJECTORY_FRAMES))
            for target_id in ids
            if target_id not in self._lost_frame_counts
        }
        for target_id, box, class_id in zip(ids, boxes, result.class_ids.tolist(), strict=True):
            x0, y0, x1, y1 = box
            if target_id in self._lost_frame_counts:
                if self._lost_frame_counts[target_id] <= LOST_DISPLAY_FRAMES:
                    cv2.rectangle(canvas, (x0, y0), (x1, y1), _LOST_COLOR, 1)
                continue
            color, trajectory = _get_target_color(target_id), self._trajectories[target_id]
            trajectory.append(((x0 + x1) // 2, y1))
            cv2.polylines(
                canvas, [np.array(trajectory, np.int32)], False, color, line_width, cv2.LINE_AA
            )
            thickness = line_width + (min(x1 - x0, y1 - y0) > 30 * line_width)
            cv2.rectangle(canvas, (x0 - 1, y0 - 1), (x1, y1), color, thickness)
            _draw_label(canvas, box, target_id, self._class_names.get(class_id), line_width)
        return canvas


def _draw_label(
    canvas: Pixels, box: list[int], target_id: int, class_name: str | None, line_width: int
) -> None:
    """Draw outlined text outside the box. Omit the class if the text is twice the box's width."""
    x0, y0, x1, y1 = box
    font_scale, text = (
        0.25 + 0.15 * line_width,
        f"{target_id} {class_name}" if class_name else str(target_id),
    )
    (width, height), _ = cv2.getTextSize(text, _FONT, font_scale, 1)
    text = text if width < 2 * (x1 - x0) else str(target_id)
    origin = (
        max(x0, 0),
        y0 - 3 * line_width if y0 > height + 3 * line_width else y1 + height + 3 * line_width,
    )
    for x, y in ((-1, -1), (1, -1), (-1, 1), (1, 1)):
        cv2.putText(
            canvas,
            text,
            (origin[0] + x, origin[1] + y),
            _FONT,
            font_scale,
            (0, 0, 0),
            1,
            cv2.LINE_AA,
        )
    cv2.putText(
        canvas, text, origin, _FONT, font_scale, _get_target_color(target_id), 1, cv2.LINE_AA
    )
