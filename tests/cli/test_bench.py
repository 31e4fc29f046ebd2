import json
import time
from itertools import islice, repeat

import cv2
import numpy as np
import pytest

from benchmarks.gpu_check import check_agreement
from siamfast_cli.benchmarking.load import Load, send_at_fixed_rate
from siamfast_cli.benchmarking.workload import Case, cycle_ping_pong
from siamfast_core.errors import InvalidInput
from siamfast_core.types import TrackResult
from siamfast_model import Engine


def test_both_paths_output_a_table_json_and_a_plot(run_cli, tmp_path):
    json_path, plot_path = tmp_path / "bench.json", tmp_path / "bench.png"
    case = "--sizes", "160x120", "--targets", 2, "--streams", 2, "--seconds", 0.3, "--fps", 10
    captured = run_cli("bench", *case, "--json", json_path, "--plot", plot_path)
    engine_row, grpc_row = json.loads(json_path.read_text())["rows"]
    assert (engine_row["path"], grpc_row["path"], grpc_row["rejected"]) == (
        "engine",
        "grpc jpeg",
        0,
    )
    assert 2 <= grpc_row["frames"] <= 8
    assert set(grpc_row["stage_ms"]) == {"queue", "decode", "model"}
    for row in (engine_row, grpc_row):
        assert 0 < row["p50_ms"] <= row["p99_ms"]
        assert row["memory_mb"] > 0
        assert sum(row["stage_ms"].values()) > 0
    assert captured.out.count("160x120") == 2
    assert cv2.imread(str(plot_path)).std() > 0


def test_latency_includes_queueing_delay(monkeypatch):
    now = [0.0]

    class SlowSession:
        def track_stream(self, images):
            for _ in images:
                now[0] += 0.25
                yield TrackResult(0)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    times = send_at_fixed_rate(SlowSession(), repeat(b""), Load(seconds=1, fps=10), delay_s=0)
    assert times.latencies_s == pytest.approx([0.25, 0.4, 0.55, 0.7])


def test_ping_pong_order_is_continuous():
    assert list(islice(cycle_ping_pong([0, 1, 2]), 7)) == [1, 2, 1, 0, 1, 2, 1]


def test_footage_is_resized_with_its_boxes(scene, sequence):
    clip = Case((160, 96), 2, footage=sequence).load_clip()
    assert clip.frames[0].shape == (96, 160, 3)
    np.testing.assert_allclose(clip.boxes, scene.get_boxes(0) / 2)
    with pytest.raises(InvalidInput, match="starts with 2 targets, fewer than 3"):
        Case((160, 96), 3, footage=sequence).load_clip()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_batch_at_default_precision_matches_cpu_fp32(device):
    engine, reference = Engine(device=device), Engine(device="cpu", precision="fp32")
    case = Case((160, 120), 2, object_size=32)
    assert check_agreement(engine, reference, case, batch_size=2)["passed"]
