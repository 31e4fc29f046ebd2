"""SiamMT's operators, its SiamFC importer, and its shipped weights."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from siamfast_cli.main import main
from siamfast_core.errors import InvalidInput
from siamfast_core.types import TargetState
from siamfast_model import Engine, Tracker
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_model.modeling.architectures.roi.siamfc import read_siamfc
from siamfast_model.modeling.backbones.alexnet import AlexNet
from siamfast_model.modeling.dimensions import ALEXNET_STRIDE_PX, compute_alexnet_effective_size
from siamfast_model.modeling.heads.multiscale import MultiScaleCorrelation
from siamfast_model.modeling.poolers import compute_bin_centers, roi_align
from siamfast_testing.scenes import Scene


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def siammt():
    return Engine("siammt", "cpu", "fp32")


@given(st.integers(87, 300))
def test_the_effective_size_spans_the_backbones_cells(side):
    [features] = AlexNet((2, 2, 2, 2), 2)(torch.zeros(1, 3, 87, side))
    assert compute_alexnet_effective_size(side) == (features.shape[3] - 1) * ALEXNET_STRIDE_PX + 1


@pytest.mark.parametrize(("left", "top"), [(0, 0), (64, 24), (112, 104)])
def test_a_crop_of_the_features_equals_the_features_of_the_cropped_image(siammt, left, top):
    network, image = (
        siammt.runner.network,
        torch.from_numpy(Scene(239, 239, 5).render_frame(0))[None],
    )
    center, bin_px = torch.tensor([[left + 63.5, top + 63.5]]), torch.tensor([[8.0]])
    [expected] = network.extract_features(image[:, top : top + 127, left : left + 127].contiguous())
    cropped = network.pool_features(network.extract_features(image), center, bin_px, 6)
    torch.testing.assert_close(cropped, expected, atol=1e-3, rtol=1e-3)


def create_random_search(target_count):
    maps = torch.randn(target_count, 157, 157, 16)

    def crop(bins, scale_factor=1.0, offset=(0, 0)):
        centers = 78 + 3 * scale_factor * torch.tensor([offset] * target_count)
        return roi_align(
            maps,
            compute_bin_centers(centers, torch.full([target_count, 1], 3.0 * scale_factor), bins),
        )

    return (
        MultiScaleCorrelation(16, 1.1).requires_grad_(False),
        crop,
        torch.full([target_count, 2], 7.5),
    )


def test_pairwise_correlation_is_per_target_and_scale():
    head, crop, sides = create_random_search(3)
    kernels = torch.randn(3, 16, 6, 6)
    logits = head(crop, kernels, sides, 23).logits
    assert logits.shape == (3, 3, 17, 17)
    for scale, scale_factor in enumerate([1 / 1.1, 1, 1.1]):
        areas = crop(22, scale_factor).permute(0, 3, 1, 2)
        for target in range(3):
            single_response = F.conv2d(areas[target], kernels[target, None])[0]
            expected = single_response * head.log_gain.exp() + head.bias
            torch.testing.assert_close(logits[target, scale], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("scale_factor", [1 / 1.1, 1, 1.1])
def test_scale_search_finds_a_known_offset_and_size(scale_factor):
    head, crop, sides = create_random_search(1)
    head.log_sharpness.fill_(4)
    logits, boxes = head(
        crop, head.extract_kernels(lambda bins: crop(bins, scale_factor, (3, -2))), sides, 23
    )
    best_box = boxes[0, logits.amax(1).argmax()]
    torch.testing.assert_close(
        best_box, torch.tensor([3, -2, 7.5, 7.5]) * scale_factor, atol=0.03, rtol=0
    )


def test_shipped_weights_track_a_scene_and_report_lost_on_black_frames(siammt):
    tracker, scene = Tracker(engine=siammt), Scene(320, 240, 3, object_size=44, seed=1)
    tracker.init_targets(scene.render_frame(0), scene.get_boxes(0))
    for frame in range(1, 20):
        result = tracker.track(scene.render_frame(frame))
    assert (compute_corner_iou(result.boxes, scene.get_boxes(19)) > 0.6).all()
    assert (result.states == TargetState.TRACKED).all()
    for _ in range(10):
        result = tracker.track(np.zeros_like(scene.render_frame(0)))
    assert (result.states == TargetState.LOST).all()


@pytest.fixture
def siamfc():
    """SiamFC's full-size network, with random weights and the tensor names of siamfc-pytorch."""
    shapes = [(3, 96, 11, 2, 1), (96, 256, 5, 1, 2), (256, 384, 3, 1, 1), (384, 384, 3, 1, 2)]
    backbone = nn.Sequential()
    for layer_index, (*shape, groups) in enumerate(shapes, 1):
        norm = nn.BatchNorm2d(shape[1], 1e-6, momentum=1.0)
        nn.init.normal_(norm.weight)
        nn.init.normal_(norm.bias, std=0.3)
        pool = [nn.MaxPool2d(3, 2)] * (layer_index <= 2)
        layer = nn.Sequential(nn.Conv2d(*shape, groups=groups), norm, nn.ReLU(), *pool)
        backbone.add_module(f"conv{layer_index}", layer)
    backbone.add_module("conv5", nn.Sequential(nn.Conv2d(384, 256, 3, groups=2)))
    backbone(torch.rand(2, 3, 127, 127) * 255)
    return nn.ModuleDict({"backbone": backbone}).eval().requires_grad_(False)


def test_an_imported_checkpoint_gives_siamfcs_own_response(siamfc, tmp_path):
    torch.save(siamfc.state_dict(), tmp_path / "siamfc.pth")
    assert (
        main(["import-siamfc", str(tmp_path / "siamfc.pth"), str(tmp_path / "w.safetensors")]) == 0
    )
    engine = Engine(tmp_path / "w.safetensors", "cpu", "fp32")
    network, bgr = engine.runner.network, torch.from_numpy(Scene(255, 255, 4).render_frame(0))[None]
    rgb = bgr.flip(3).permute(0, 3, 1, 2).float()
    expected = F.conv2d(siamfc.backbone(rgb), siamfc.backbone(rgb[..., 64:191, 64:191])) / 1000

    features, center = network.extract_features(bgr), torch.tensor([[127.5, 127.5]])

    def crop(bins, scale_factor=1):
        return network.pool_features(features, center, torch.tensor([[8.0 * scale_factor]]), bins)

    logits = network.similarity(crop, network.similarity.extract_kernels(crop), center, 23).logits
    torch.testing.assert_close(logits[:, 1:2], expected, atol=0, rtol=0.01)
    assert Tracker(engine=engine).init_targets(bgr[0].numpy(), [100, 100, 150, 150]) == [1]


class CodeExecutingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_invalid_checkpoints_are_rejected_and_run_no_code(siamfc, tmp_path):
    state_dict = siamfc.state_dict()
    (tmp_path / "code").write_bytes(pickle.dumps(CodeExecutingPickle(tmp_path / "ran")))
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("junk\n")
    torch.save({"weight": torch.ones(1)}, tmp_path / "other")
    torch.save(
        state_dict | {"backbone.conv5.0.weight": torch.ones(256, 384, 3, 3)}, tmp_path / "shape"
    )
    for name, message in [
        ("code", "plain tensors"),
        ("empty", "not a PyTorch checkpoint"),
        ("text", "not a PyTorch checkpoint"),
        ("missing", "cannot read"),
        ("other", "missing key 'backbone.conv1.0.weight'"),
        ("shape", "size mismatch"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            read_siamfc(tmp_path / name)
    assert not (tmp_path / "ran").exists()
