import numpy as np
import pytest

from siamfast_cli.backend import ModelChoice
from siamfast_cli.local_server import run_local_server
from siamfast_core.sequences.mot import read_mot
from siamfast_core.video import Video
from siamfast_model.evaluation.overlap import compute_corner_iou


def test_initial_boxes_are_tracked_to_video_and_mot_outputs(
    run_cli, scene, sequence, box_flags, tmp_path
):
    video, rows = tmp_path / "new" / "out.mp4", tmp_path / "out.txt"
    run_cli("track", sequence / "img1", *box_flags, "--output", video, "--mot", rows)
    by_frame = read_mot(rows).group_by_frame()
    assert list(by_frame) == list(range(12))
    assert compute_corner_iou(by_frame[11].boxes, scene.get_boxes(11)).min() > 0.5
    assert [image.shape for image in Video(video)] == [(192, 320, 3)] * 12


def test_server_rows_match_in_process_rows(run_cli, sequence, box_flags, server_address):
    command = "track", sequence / "img1", *box_flags, "--max-frames", 4
    local, remote = (
        np.loadtxt(run_cli(*command, *flags).out.splitlines(), delimiter=",")
        for flags in ([], ["--server", server_address])
    )
    assert local.shape == (8, 10)
    np.testing.assert_allclose(remote, local, atol=0.5)


def test_sparse_late_detections_produce_stable_ids(run_cli, sequence, tmp_path):
    flags = "--detections", sequence / "det/det.txt", "--every", 5, "--delay", 2
    run_cli("track", sequence / "img1", *flags, "--mot", tmp_path / "out.txt")
    rows = read_mot(tmp_path / "out.txt")
    assert rows.frames.tolist() == sorted([*range(2, 12)] * 2)
    assert len(set(rows.ids)) == 2


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ([], "give --detector, --box or --detections"),
        (["--box", "1,2,3"], "expected x0,y0,x1,y1"),
        (["--box", "50,50,20,20"], "x0 < x1"),
        (["--box", "900,900,950,950"], "outside the 320x192 frame"),
        (["--box", "5,5,50,50", "--every", "5"], "needs --detections"),
        (["--box", "5,5,50,50", "--output", "out.gif"], "must end in"),
        (["--box", "5,5,50,50", "--output", "existing.txt"], "already an output"),
        (["--box", "5,5,50,50", "--output", "img1/1.png"], "already an input"),
        (["--box", "5,5,50,50", "--server", "localhost:1", "--device", "cpu"], "server chooses"),
        (["--detections", "existing.txt"], "already an input"),
    ],
)
def test_rejected_run_names_the_cause_and_changes_no_file(
    run_cli, sequence, monkeypatch, flags, expected_message
):
    def read_files():
        return {path: path.read_bytes() for path in sequence.rglob("*") if path.is_file()}

    monkeypatch.chdir(sequence)
    (sequence / "existing.txt").write_text("1,1,5,5,9,9\n")
    before = read_files()
    assert (
        expected_message
        in run_cli("track", "img1", *flags, "--mot", "existing.txt", exit_code=2).err
    )
    assert read_files() == before


def test_siammt_is_served_and_run_in_process_by_name(run_cli, scene, sequence, box_flags):
    command = "track", sequence / "img1", *box_flags
    with run_local_server(ModelChoice("siammt")) as server:
        remote, local, default = (
            np.loadtxt(run_cli(*command, *flags).out.splitlines(), delimiter=",")
            for flags in (["--server", server.address], ["--weights", "siammt"], [])
        )
    np.testing.assert_allclose(remote, local, atol=0.5)
    assert not np.array_equal(local, default)
    np.testing.assert_allclose(remote[-2:, 2:4] - 1, scene.get_boxes(11)[:, :2], atol=8)
