from itertools import repeat

import numpy as np
import pytest
from trackeval.datasets import MotChallenge2DBox

from benchmarks.box_trackers import BoxTracker
from siamfast_core.sequences import Sequence, find_sequences
from siamfast_core.sequences.mot import format_mot
from siamfast_core.types import TargetState, TrackResult
from siamfast_model.evaluation.identity import (
    evaluate_with_detections,
    pool_identity_counts,
    score_identity,
)
from siamfast_testing.scenes import Scene

TRACKED, LOST = TargetState.TRACKED, TargetState.LOST


@pytest.mark.parametrize(
    ("late_id", "late_state", "hota", "idf1"),
    [(7, TRACKED, 100, 100), (8, TRACKED, 100 * 0.5**0.5, 50), (7, LOST, 50, 200 / 3)],
    ids=["perfect", "id switch", "lost boxes do not count"],
)
def test_metrics_when_the_id_or_state_changes_halfway(
    write_sequence, late_id, late_state, hota, idf1
):
    scene = Scene(96, 64, 1)
    ids_and_states = [(7, TRACKED)] * 2 + [(late_id, late_state)] * 2
    results = [
        TrackResult(
            frame, np.array([target_id]), scene.get_boxes(frame), np.ones(1), np.array([state])
        )
        for frame, (target_id, state) in enumerate(ids_and_states)
    ]
    metrics = score_identity(Sequence(write_sequence(scene, 4)).labels, results).compute_metrics()
    assert (metrics["hota"], metrics["idf1"]) == pytest.approx((hota, idf1))


def test_bytetrack_gets_its_reference_metrics(shared_data):
    counts = [
        evaluate_with_detections(
            BoxTracker("bytetrack", 1), sequence, repeat(None, sequence.labels.frames.max() + 1)
        )[0]
        for sequence in find_sequences(shared_data / "eval")
        if sequence.detections is not None
    ]
    metrics = pool_identity_counts(counts).compute_metrics()
    assert (metrics["hota"], metrics["idf1"]) == pytest.approx((45.5, 56.4), abs=0.05)


def test_trackeval_loads_mot_output_of_any_class(write_sequence, tmp_path):
    scene, ones = Scene(96, 64, 1), np.ones(1, np.uint8)
    sequence_directory = write_sequence(scene, 3)
    results_path = tmp_path / "trackers" / "ours" / "data" / "scene.txt"
    results_path.parent.mkdir(parents=True)
    results = (TrackResult(n, ones, scene.get_boxes(n), ones, ones, 7 * ones) for n in range(3))
    results_path.write_text("".join(map(format_mot, results)))
    directories = {
        "GT_FOLDER": str(sequence_directory.parent),
        "TRACKERS_FOLDER": str(tmp_path / "trackers"),
    }
    dataset = MotChallenge2DBox({**directories, "SKIP_SPLIT_FOL": True, "SEQ_INFO": {"scene": 3}})
    data = dataset.get_preprocessed_seq_data(
        dataset.get_raw_seq_data("ours", "scene"), "pedestrian"
    )
    assert data["num_tracker_dets"] == data["num_gt_dets"] == 3
