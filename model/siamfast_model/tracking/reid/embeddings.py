"""Appearance embeddings. A track without one has a row of zeros."""

import numpy as np

from siamfast_core.types import Floats


def normalize_embeddings(embeddings: Floats) -> Floats:
    """Scale (N, E) rows to unit length. Rows of zeros are unchanged."""
    return embeddings / np.sqrt(np.square(embeddings).sum(1, keepdims=True) + 1e-6)
