"""The built-in detector, mostly on a tiny local model whose biases determine its one detection."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from transformers import YolosConfig, YolosForObjectDetection

from siamfast_core.errors import InvalidInput
from siamfast_detect import DEFAULT_MODEL, Detector
from tests.video_files import SCENE, encode_video


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory, (x0, y0, x1, y1) = tmp_path_factory.mktemp("model"), SCENE.get_boxes(0)[0].tolist()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = YolosConfig(
        **sizes, num_attention_heads=1, num_detection_tokens=1, id2label={0: "cat", 1: "Dog"}
    )
    network = YolosForObjectDetection(config).requires_grad_(False)
    box = torch.tensor([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]) / torch.tensor(
        [256, 144] * 2
    )
    for head, bias in (
        (network.class_labels_classifier, torch.tensor([0.0, 9, 0])),
        (network.bbox_predictor, box.logit()),
    ):
        head.layers[-1].weight.zero_()
        head.layers[-1].bias.copy_(bias)
    network.save_pretrained(directory)
    size = {"shortest_edge": 64, "longest_edge": 128}
    processor = {"image_processor_type": "YolosImageProcessor", "size": size}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


@pytest.fixture
def clip(tmp_path):
    return encode_video(tmp_path / "clip.mp4", SCENE.render_frames(9))


def test_boxes_are_in_frame_pixels_and_classes_are_filtered_by_name(model):
    detections = Detector(model, ["dog"])(SCENE.render_frame(0))
    assert detections.boxes == pytest.approx(
        SCENE.get_boxes(0)[:1], abs=0.1
    ) and detections.class_ids == [1]
    assert not len(Detector(model, ["cat"])(SCENE.render_frame(0)).boxes)


def test_detector_starts_targets_with_class_names(run_cli, model, clip):
    last_row = json.loads(
        run_cli("track", clip, "--detector", model, "--jsonl", "-").out.splitlines()[-1]
    )
    assert (last_row["frame"], last_row["id"], last_row["class"]) == (8, 1, "Dog")
    assert last_row["box"] == pytest.approx(SCENE.get_boxes(8)[0], abs=4)


def test_unknown_class_and_directory_without_a_model_are_rejected(run_cli, model, clip):
    assert (
        "it has cat, dog"
        in run_cli("track", clip, "--detector", model, "--classes", "car", exit_code=2).err
    )
    assert (
        "cannot load the detector"
        in run_cli("track", clip, "--detector", clip.parent, exit_code=2).err
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_checkpoint_runs_silently(model, tmp_path, capfd, dtype):
    shutil.copy(model / "preprocessor_config.json", tmp_path)
    YolosForObjectDetection.from_pretrained(model).to(dtype).save_pretrained(tmp_path)
    capfd.readouterr()
    detections = Detector(tmp_path)(SCENE.render_frame(0))
    assert detections.boxes == pytest.approx(SCENE.get_boxes(0)[:1], abs=1)
    assert capfd.readouterr() == ("", "")


def test_checkpoint_with_missing_parameters_is_rejected(model, tmp_path):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    tensors = load_file(model / "model.safetensors")
    del tensors["bbox_predictor.layers.0.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InvalidInput, match="lacks 1 parameters, such as bbox_predictor"):
        Detector(tmp_path)


def test_default_detector_finds_people_and_prints_nothing(shared_data):
    try:
        for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
            hf_hub_download(DEFAULT_MODEL, name)
    except OSError as error:
        pytest.skip(f"cannot download {DEFAULT_MODEL}: {error}")
    video = shared_data / "eval/TUD-Stadtmitte/video.mp4"
    command = [sys.executable, "-m", "siamfast_cli", "track", video, "--detector"]
    command += ["--classes", "person", "--max-frames", "1", "--jsonl", "-"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stderr == f"{video}: tracked 1 frames.\n"
    classes = [json.loads(line)["class"] for line in process.stdout.splitlines()]
    assert len(classes) >= 5 and set(classes) == {"person"}
