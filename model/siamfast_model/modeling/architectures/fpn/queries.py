"""The packed layout of a region's query, with its position in the pyramid table."""

import numpy as np
from numpy.typing import ArrayLike

from siamfast_core.types import Floats
from siamfast_model.modeling.architectures.fpn.frame_sizes import Size
from siamfast_model.modeling.queries import QUERY_SIZE, Priors
from siamfast_model.structures.crops import CropWindows

PYRAMID_QUERY_COLUMN_WIDTHS = (QUERY_SIZE, 2, 2, 2, 2, 1)
"""Priors, window origin, window step, the frame's input size, its padded size, its table offset.

float32 represents every offset exactly, because a table has fewer than 2^24 cells.
"""
PYRAMID_QUERY_SIZE = sum(PYRAMID_QUERY_COLUMN_WIDTHS)


def pack_frame_queries(priors: Priors, windows: CropWindows, input_sizes: ArrayLike) -> Floats:
    """Return the columns that do not depend on the backend.

    Args:
        priors: In tile coordinates.
        windows: From tile coordinates to the pixels of the resized frames.
        input_sizes: (N, 2) width and height of each region's resized frame.
    """
    return np.concatenate([priors.pack(), *windows, input_sizes], 1, dtype=np.float32)


def append_table_columns(queries: Floats, padded_size: Size, frame_offsets: ArrayLike) -> Floats:
    """Complete the result of `pack_frame_queries` to (N, PYRAMID_QUERY_SIZE)."""
    completed = np.empty((len(queries), PYRAMID_QUERY_SIZE), np.float32)
    completed[:, :-3], completed[:, -3:-1], completed[:, -1] = queries, padded_size, frame_offsets
    return completed


def create_padding_query(tile_size: int) -> Floats:
    """Return a (1, PYRAMID_QUERY_SIZE) query that reads only the first cells of any table."""
    ones = np.ones((1, 2), np.float32)
    priors = Priors.create_centered(1, tile_size)
    return append_table_columns(
        pack_frame_queries(priors, CropWindows(ones, ones), ones), (1, 1), 0
    )
