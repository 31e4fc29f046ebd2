"""The track table: one row per track of a session or a batch, with named columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from siamfast_core.types import Floats, Ids

type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]

EMBEDDING_SIZE = 32
NO_ROW = -1


class _Column:
    """A descriptor for an (N,) or (N, `width`) view. Columns are laid out in declaration order."""

    total_width = 0
    """The width of all columns of a subclass."""

    def __init__(self, width: int | None = None) -> None:
        start = type(self).total_width
        self._index = np.s_[:, start] if width is None else np.s_[:, start : start + width]
        type(self).total_width += width or 1


class _FloatColumn(_Column):
    def __get__(self, tracks: "TrackTable", _: object) -> Floats:
        return tracks._floats[self._index]

    def __set__(self, tracks: "TrackTable", values: Any) -> None:
        tracks._floats[self._index] = values


class _IntColumn(_Column):
    def __get__(self, tracks: "TrackTable", _: object) -> Ids:
        return tracks._ints[self._index]

    def __set__(self, tracks: "TrackTable", values: Any) -> None:
        tracks._ints[self._index] = values


class TrackTable:
    """Columns are views of two arrays, so that selecting rows takes two NumPy calls.

    Assigning to a column writes in place. Snapshots store the columns by name, so adding or
    renaming one needs a new snapshot format version.
    """

    __slots__ = ("_floats", "_ints")

    boxes = _FloatColumn(4)
    # Four independent Kalman filters: x, y, log size and log aspect ratio. The variances of x and
    # y are in units of the squared box size.
    velocity = _FloatColumn(4)
    variance = _FloatColumn(4)
    covariance = _FloatColumn(4)
    velocity_variance = _FloatColumn(4)
    innovation_variance = _FloatColumn(1)
    """The moving average of the squared position innovation."""
    scores = _FloatColumn()
    age = _FloatColumn()
    """The time since the track was initialized."""
    time_since_update = _FloatColumn()
    """The time since the last accepted measurement."""
    reid_evidence = _FloatColumn()
    """The accumulated logit margin of a lost track's candidate, or 0 without a candidate."""
    reentry_depth = _FloatColumn()
    """The fraction of a departed track's candidate that must be inside the frame, or 0."""
    missed_detection_time = _FloatColumn()
    """The weighted time of consecutive missed detections."""
    class_vote_margin = _FloatColumn()
    """The votes for the track's class minus those for other classes."""
    embeddings = _FloatColumn(EMBEDDING_SIZE)

    ids = _IntColumn()
    keys = _IntColumn()
    """Unique in the session, also for a tentative track or a reinitialized id."""
    class_ids = _IntColumn()
    status = _IntColumn()
    is_caller_defined = _IntColumn()
    """1 if the caller initialized the track, and 0 if a detection did."""
    hit_count = _IntColumn()
    """The number of detector runs with a matching detection."""
    miss_count = _IntColumn()
    """The number of consecutive detector runs without one."""
    exit_edges = _IntColumn()
    """The frame edge that a departed track crossed: 0 to 3 for left, top, right and bottom."""
    template_slots = _IntColumn(2)
    """The slots of the initial template and of the recent template, a moving average."""

    def __init__(self, floats: Floats, ints: Ids) -> None:
        self._floats, self._ints = floats, ints

    @staticmethod
    def zeros(row_count: int) -> "TrackTable":
        floats = np.zeros((row_count, _FloatColumn.total_width), np.float32)
        return TrackTable(floats, np.zeros((row_count, _IntColumn.total_width), np.int64))

    @staticmethod
    def concatenate(tables: Sequence["TrackTable"]) -> "TrackTable":
        """Return a new table with the rows of all `tables`, which may be empty."""
        if not tables:
            return TrackTable.zeros(0)
        floats = np.concatenate([table._floats for table in tables])
        return TrackTable(floats, np.concatenate([table._ints for table in tables]))

    def __len__(self) -> int:
        return len(self._ints)

    def __getitem__(self, rows: Indices | Mask | slice) -> "TrackTable":
        """Return a view for a slice, and otherwise a copy."""
        return TrackTable(self._floats[rows], self._ints[rows])

    def __setitem__(self, rows: Indices | Mask, other: "TrackTable") -> None:
        self._floats[rows], self._ints[rows] = other._floats, other._ints

    def copy(self) -> "TrackTable":
        return TrackTable(self._floats.copy(), self._ints.copy())

    def get_columns(self) -> dict[str, np.ndarray]:
        """Return a writable view of every column, by name."""
        attributes = vars(TrackTable).items()
        return {name: getattr(self, name) for name, item in attributes if isinstance(item, _Column)}


def find_rows(values: Ids, column: Ids) -> Indices:
    """Return the index in `column` of each of `values`, or `NO_ROW`."""
    row_by_value = {value: row for row, value in enumerate(column.tolist())}
    return np.array([row_by_value.get(value, NO_ROW) for value in values.tolist()], np.intp)
