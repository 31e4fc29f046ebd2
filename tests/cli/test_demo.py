from siamfast_core.video import Video


def test_demo_writes_a_video(run_cli, tmp_path):
    captured = run_cli("demo", "--max-frames", 3, "--output", tmp_path / "demo.mp4")
    assert "tracked 3 frames" in captured.err
    assert len(list(Video(tmp_path / "demo.mp4"))) == 3


def test_boxes_without_a_video_are_rejected(run_cli):
    assert "VIDEO=" in run_cli("demo", "--box", "5,5,50,50", exit_code=2).err


def test_classes_without_a_detector_are_rejected(run_cli):
    arguments = "demo", "clip.mp4", "--box", "5,5,50,50", "--classes", "car"
    assert "--classes needs --detector" in run_cli(*arguments, exit_code=2).err
