import json

import pytest


@pytest.fixture
def run_eval(run_cli, sequence, tmp_path):
    def run_eval(*flags):
        captured = run_cli("eval", sequence.parent, *flags, "--json", tmp_path / "scores.json")
        rows = json.loads((tmp_path / "scores.json").read_text())["rows"]
        assert captured.out.count("| pooled") == len(rows) // 2
        return rows

    return run_eval


def test_offline_and_real_time_rows_per_sequence(run_eval):
    rows = run_eval("--realtime", "--max-frames", 5)
    assert [(row["mode"], row["sequence"]) for row in rows] == [
        (mode, name)
        for mode in ("offline", "VOT-RT 20 fps", "VOT-RT 25 fps")
        for name in ("scene", "pooled")
    ]
    assert rows[1]["target_frames"] == 8
    assert rows[1]["average_overlap"] > 60


def test_server_accuracy_matches_in_process_accuracy(run_eval, server_address):
    local, remote = run_eval()[-1], run_eval("--server", server_address)[-1]
    assert remote["accuracy"] == pytest.approx(local["accuracy"], abs=1)


def test_detections_mode_reports_hota_and_idf1(run_eval):
    pooled_row = run_eval("--detections", "--every", 4)[-1]
    assert pooled_row["hota"] > 60
    assert pooled_row["idf1"] > 90


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--class", "3"], "no labelled box of class 3"),
        (["--exclude", "typo"], "no sequence named typo"),
        (["--json", "gt.txt"], "must end in .json"),
    ],
)
def test_invalid_flag_error_names_the_cause(run_cli, sequence, flags, expected_message):
    assert expected_message in run_cli("eval", sequence, *flags, exit_code=2).err
