"""MOTChallenge rows: `frame, id, left, top, width, height[, score[, class[, visibility]]]`.

Frames and pixels count from 1 in the files, and from 0 in everything read from them.
"""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from siamfast_core.checks import MAX_ID
from siamfast_core.errors import InvalidInput
from siamfast_core.sequences.tables import Table, read_table
from siamfast_core.types import NO_CLASS, Detections, Floats, Ids, TargetState, TrackResult

COLUMNS = "frame, id, left, top, width, height"
_HEADER_NAMES = [
    r"frame.*",
    r"(track|object|target)?id",
    r"(bb|bbox)?(left|x|x1|xmin)",
    r"(bb|bbox)?(top|y|y1|ymin)",
    r"(bb|bbox)?(width|w)",
    r"(bb|bbox)?(height|h)",
    r"conf.*|score",
]
_OTHER_BOX_FORMATS = r"(bb|bbox)?(right|bottom|[xy](2|max|c|cent(er|re))|(c|cent(er|re))[xy])"


@dataclass(frozen=True, eq=False)
class Labels:
    """Ground truth, detections or results as parallel arrays, one row per box."""

    frames: Ids
    ids: Ids
    boxes: Floats
    """(N, 4) as x0, y0, x1, y1."""
    scores: Floats
    """The seventh column, or 1."""
    class_ids: Ids
    visibility: Floats
    """From 0 to 1; 1 if the file has no such column."""

    @property
    def evaluated_mask(self) -> NDArray[np.bool_]:
        """Ground truth marks the rows to ignore with a seventh column of 0."""
        return self.scores != 0

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: NDArray[np.bool_] | Ids) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def group_by_frame(self) -> dict[int, Self]:
        """Return the rows of each frame that has any, in file order."""
        order = np.argsort(self.frames, kind="stable")
        frames, starts = np.unique(self.frames[order], return_index=True)
        groups = np.split(order, starts)[1:]
        return {int(frame): self[rows] for frame, rows in zip(frames, groups, strict=True)}

    def to_detections(self, frame_id: int | None = None) -> Detections:
        """A score of -1 means that the detector has no scores, and becomes 1."""
        scores = np.where(self.scores == -1, 1, self.scores)
        return Detections(self.boxes, scores, self.class_ids, frame_id)


def convert_xywh_to_xyxy(boxes_xywh: NDArray[np.floating]) -> Floats:
    origin, size = boxes_xywh[:, :2], boxes_xywh[:, 2:]
    return np.hstack([origin, origin + size]).astype(np.float32)


def _check_header(path: Path, header: list[str]) -> None:
    """Columns are read by position, so reject a header that names other columns."""
    for position, name in enumerate(header[:6] if len(header) >= 6 else []):
        normalized_name = re.sub(r"[\W_]", "", name.lower())
        matching_positions = [
            i for i, pattern in enumerate(_HEADER_NAMES) if re.fullmatch(pattern, normalized_name)
        ]
        if (matching_positions and position not in matching_positions) or re.fullmatch(
            _OTHER_BOX_FORMATS, normalized_name
        ):
            raise InvalidInput(
                f"{path}: column {position + 1} is {name!r}, but the columns must be {COLUMNS}"
            )


def _parse_integer_column(
    path: Path, table: Table, column: int, name: str, min_value: int = -MAX_ID
) -> Ids:
    for row, line in zip(table.rows, table.line_numbers, strict=True):
        value = row[column]
        if not min_value <= value <= MAX_ID or value != int(value):
            rule = "an integer" + (f" >= {min_value}" if min_value > -MAX_ID else "")
            raise InvalidInput(f"{path}, line {line}: the {name} must be {rule}, got {value}")
    return np.array([int(row[column]) for row in table.rows], np.int64)


def read_mot(path: Path) -> Labels:
    table = read_table(path, COLUMNS)
    _check_header(path, table.header)
    row_count = len(table.rows)
    values = np.array(table.rows, np.float64) if row_count else np.empty((0, 6))
    column_count = values.shape[1]
    class_ids, visibility = np.full(row_count, NO_CLASS, np.int64), np.ones(row_count, np.float32)
    # Ten-column files (MOT15) hold world coordinates where later ones hold class and visibility.
    if column_count in (8, 9) or (column_count == 10 and (values[:, 8:] == -1).all()):
        class_ids = _parse_integer_column(path, table, 7, "class")
    if column_count == 9:
        visibility = np.where(values[:, 8] < 0, 1, values[:, 8]).astype(np.float32)
    return Labels(
        frames=_parse_integer_column(path, table, 0, "frame", min_value=1) - 1,
        ids=_parse_integer_column(path, table, 1, "id"),
        boxes=convert_xywh_to_xyxy(values[:, 2:6] - (1, 1, 0, 0)),
        scores=values[:, 6].astype(np.float32)
        if column_count > 6
        else np.ones(row_count, np.float32),
        class_ids=class_ids,
        visibility=visibility,
    )


def format_mot(result: TrackResult) -> str:
    """Return one line per tracked target. The format cannot mark a lost target's box.

    The class is omitted, because TrackEval rejects a file with a class id above 1.
    """
    lines = []
    for row in np.flatnonzero(result.states == TargetState.TRACKED):
        x0, y0, x1, y1 = result.boxes[row].tolist()
        lines.append(
            f"{result.frame_id + 1},{result.ids[row]},{x0 + 1:.2f},{y0 + 1:.2f},{x1 - x0:.2f},"
            f"{y1 - y0:.2f},{result.scores[row]:.3f},-1,-1,-1\n"
        )
    return "".join(lines)
