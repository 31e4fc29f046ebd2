"""The quality gate: the shipped weights and settings on real footage.

Rounding differs between processors and can change a track, so the minimums include a margin.
"""

from contextlib import nullcontext

import pytest

from siamfast_model import Engine, Tracker
from siamfast_model.evaluation.suite import EvaluationSuite, select_sequences

SUPERVISED_METRICS, IDENTITY_METRICS = (
    ("accuracy", "robustness", "average_overlap"),
    ("hota", "idf1"),
)


@pytest.fixture(scope="module")
def pedestrians(shared_data):
    return EvaluationSuite(select_sequences([shared_data / "eval"], ["MOT20-05"]))


def create_tracker_factory(engine):
    return lambda _: nullcontext(Tracker(engine=engine))


def find_metrics_below(row, names, minimums):
    return {
        name: row[name]
        for name, minimum in zip(names, minimums, strict=True)
        if row[name] < minimum
    }


def test_pedestrians(engine, pedestrians):
    assert not find_metrics_below(
        pedestrians.evaluate_supervised(create_tracker_factory(engine))[-1],
        SUPERVISED_METRICS,
        (69, 90.5, 55.5),
    )


def test_other_object_classes(engine, shared_data):
    *_, mean, _ = EvaluationSuite(select_sequences([shared_data / "kinds"])).evaluate_supervised(
        create_tracker_factory(engine)
    )
    assert not find_metrics_below(mean, SUPERVISED_METRICS, (67, 95, 63))


def test_one_pass_identity(engine, pedestrians):
    assert not find_metrics_below(
        pedestrians.evaluate_one_pass(create_tracker_factory(engine))[-1],
        IDENTITY_METRICS,
        (53.5, 71),
    )


@pytest.mark.parametrize(("every", "minimums"), [(1, (48, 59)), (10, (46.5, 62))])
def test_detections(engine, pedestrians, every, minimums):
    pooled = pedestrians.evaluate_with_detections(create_tracker_factory(engine), every)[-1]
    assert not find_metrics_below(pooled, IDENTITY_METRICS, minimums)


def test_sparse_detections_of_people_who_cross(engine, shared_data):
    suite = EvaluationSuite(select_sequences([shared_data / "eval" / "TUD-Stadtmitte"]))
    assert suite.evaluate_with_detections(create_tracker_factory(engine), every=5)[-1]["hota"] >= 47


def test_siammt(shared_data):
    directories = [shared_data / "eval" / name for name in ("TUD-Stadtmitte", "PETS09-S2L1")]
    pooled = EvaluationSuite(select_sequences(directories)).evaluate_supervised(
        create_tracker_factory(Engine("siammt"))
    )[-1]
    assert not find_metrics_below(pooled, SUPERVISED_METRICS, (52, 79, 32))
