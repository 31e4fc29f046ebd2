import json

import pytest

from siamfast_testing.scenes import Scene


def test_identity_scores_include_the_unweighted_mean(run_cli, write_sequence, tmp_path):
    write_sequence(Scene(160, 120, 1, object_size=32), 3, "short")
    directory = write_sequence(Scene(160, 120, 2, object_size=32), 6, "long")
    run_cli("eval", directory.parent, "--detections", "--json", tmp_path / "scores.json")
    rows = json.loads((tmp_path / "scores.json").read_text())["rows"]
    hota = {row["sequence"]: row["hota"] for row in rows}
    assert list(hota) == ["long", "short", "mean", "pooled"]
    assert hota["mean"] == pytest.approx((hota["long"] + hota["short"]) / 2)
