"""Evaluation of any tracker on labelled sequences. docs/cli.md defines the protocols."""

from siamfast_model.evaluation.record import Counts, Record, pool
from siamfast_model.evaluation.supervised import evaluate_sequence

__all__ = ["Counts", "Record", "evaluate_sequence", "pool"]
