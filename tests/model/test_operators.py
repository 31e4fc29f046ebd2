"""Each batched operator against a naive reference implementation."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from siamfast_model.modeling import penalties
from siamfast_model.modeling.architectures.fpn.pooler import PyramidRegions, pool_regions
from siamfast_model.modeling.architectures.roi.config import RpnConfig, compute_bin_size
from siamfast_model.modeling.dimensions import ALIGNMENT_BOX_CELLS
from siamfast_model.modeling.heads.alignment import AlignmentHead
from siamfast_model.modeling.heads.box_coder import decode_boxes
from siamfast_model.modeling.heads.rpn import ANCHOR_RATIOS, PairwiseRpn
from siamfast_model.modeling.heads.similarity import correlate_grouped, correlate_pairwise
from siamfast_model.modeling.network import Proposals, SearchPrior, aggregate_proposals
from siamfast_model.modeling.poolers import compute_bin_centers, roi_align
from siamfast_model.modeling.registry import build_network
from siamfast_model.modeling.transforms import BoxTransform


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def test_pairwise_correlation_is_per_target_and_channel():
    searches, kernels = torch.randn(3, 9, 9, 4), torch.randn(3, 5, 5, 4)
    fused = correlate_pairwise(searches, kernels)
    for n, y, x, c in itertools.product(*map(range, fused.shape)):
        expected = (searches[n, y : y + 5, x : x + 5, c] * kernels[n, ..., c]).sum().item()
        assert fused[n, y, x, c].item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("count", [1, 3, 512])
def test_grouped_correlation_equals_pairwise_correlation(device, count):
    channels, side, dtype = (64, 29, torch.half) if device == "cuda" else (4, 9, torch.float)
    searches, kernels = torch.randn(count, side, side, channels), torch.randn(count, 5, 5, channels)
    actual = correlate_grouped(searches.to(device, dtype), kernels.to(device, dtype))
    tolerance = 0.1 if device == "cuda" else 1e-4
    expected = correlate_pairwise(searches, kernels)
    torch.testing.assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=0)


def pool_with_grid_sample(levels, bounds, center, bin_size, bin_count):
    """Pool one region from (C, H, W) `levels`. All arguments are in frame pixels."""
    level = min(max(math.floor(math.log2(bin_size.prod().sqrt())), 1), 4)
    feature_map = levels[level - 1]
    offsets = torch.arange(bin_count) - (bin_count - 1) / 2
    points = center + torch.cartesian_prod(offsets, offsets).flip(1) * bin_size
    last_cell = torch.tensor(feature_map.shape[:0:-1]) - 1
    grid = (points - 0.5) / 2**level / last_cell * 2 - 1
    samples = F.grid_sample(
        feature_map[None], grid[None, None], padding_mode="border", align_corners=True
    )
    is_inside = ((points >= 0) & (points <= bounds)).all(1)
    return (samples[0, :, 0] * is_inside).T.reshape(bin_count, bin_count, -1)


@given(st.integers(0, 2**32), st.integers(1, 3), st.sampled_from([1, 4, 7]))
def test_pyramid_pooling_equals_grid_sample_on_each_regions_level(seed, frame_count, bin_count):
    torch.manual_seed(seed)
    frame_sizes = torch.randint(1, 7, (frame_count, 2)) * 16 + 1
    pyramids = [
        [torch.randn(3, height // stride + 1, width // stride + 1) for stride in (2, 4, 8, 16)]
        for width, height in frame_sizes.tolist()
    ]
    tables = [torch.cat([level.flatten(1).T for level in levels]) for levels in pyramids]
    offsets = torch.tensor([0, *map(len, tables)]).cumsum(0)
    frames = torch.randint(frame_count, (6,))
    bounds = frame_sizes[frames] - torch.randint(16, (6, 2))
    transform = BoxTransform(torch.randn(6, 2) * 20, 2 ** torch.randn(6, 2))
    centers, bin_sizes = (torch.rand(6, 2) * 1.4 - 0.2) * bounds, 2 ** (torch.rand(6, 2) * 7 - 1)
    corners = F.pad(bounds.float(), (2, 0))
    actual = pool_regions(
        PyramidRegions(torch.cat(tables), offsets[frames], frame_sizes[frames], corners, transform),
        (centers - transform.origins) / transform.scales,
        bin_sizes / transform.scales,
        bin_count,
    )
    expected = [
        pool_with_grid_sample(pyramids[frame], *values, bin_count)
        for frame, *values in zip(frames, bounds, centers, bin_sizes, strict=True)
    ]
    torch.testing.assert_close(actual, torch.stack(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("value", [math.nan, math.inf, 0.0, -1.0])
def test_pyramid_pooling_of_a_degenerate_box_stays_inside_the_table(value):
    """On a GPU, an index out of range would end the CUDA context of all sessions."""
    ones, sizes = torch.ones(2, 2), torch.full((2, 2), 17)
    corners, offsets = F.pad(sizes.float(), (2, 0)), torch.zeros(2).long()
    table = torch.ones(9**2 + 5**2 + 3**2 + 2**2, 1)
    regions = PyramidRegions(table, offsets, sizes, corners, BoxTransform(ones, ones))
    values = torch.tensor([[value, 1], [4, 4]])
    assert pool_regions(regions, values, values, 3)[1].eq(1).all()


def create_coordinate_map(side, level):
    """A map whose two channels hold the x and y of each cell's center, in pixels."""
    centers = torch.arange(0, side, 2**level) + 0.5
    return torch.stack(torch.meshgrid(centers, centers, indexing="xy"), 2)[None]


@pytest.mark.parametrize("level", [1, 2, 3, 4])
def test_crops_sample_known_pixel_positions(level):
    network = build_network(RpnConfig(backbone_widths=(4, 4, 4), channels=4, bin_px=2**level))
    crop = network.pool_features(
        [create_coordinate_map(257, level)],
        torch.tensor([[120.3, 99.6]]),
        torch.tensor([[4.5, 2.0]]),
        7,
    )[0]
    for y, x in itertools.product(range(7), repeat=2):
        expected = [120.3 + (x - 3) * 4.5, 99.6 + (y - 3) * 2.0]
        assert crop[y, x].tolist() == pytest.approx(expected, abs=1e-3)


def test_crops_are_zero_outside_the_map():
    points = compute_bin_centers(torch.tensor([[8.0, 0.0]]), torch.tensor([[1.0]]), 3)
    assert roi_align(torch.ones(1, 9, 9, 1), points)[0, ..., 0].tolist() == [
        [0, 0, 0],
        [1, 1, 0],
        [1, 1, 0],
    ]


@pytest.mark.parametrize("level", [1, 2, 3, 4])
def test_every_level_is_centered_on_the_pixel_that_crops_assume(level):
    network = (
        build_network(RpnConfig(backbone_widths=(4, 4, 4), channels=4))
        .double()
        .requires_grad_(False)
    )
    for weight in network.parameters():
        weight.fill_(0.02 if weight.ndim > 1 else 0)
    image = torch.zeros(1, 3, 321, 321, dtype=torch.float64)
    image[..., 128, 176] = 1
    response = network.pyramid(network.backbone(image), level)[0, 0, ..., None]
    center = (create_coordinate_map(321, level)[0] * response).sum((0, 1)) / response.sum()
    assert center.tolist() == pytest.approx([176.5, 128.5], abs=0.01)


@given(st.floats(2, 2000), st.floats(2, 2000))
def test_a_bin_follows_equation_4(w, h):
    exemplar_side = math.sqrt((w + (w + h) / 2) * (h + (w + h) / 2))
    assert compute_bin_size(torch.tensor([[w, h]], dtype=torch.float64)).item() == pytest.approx(
        exemplar_side / 15
    )


@pytest.mark.parametrize("anchor", range(5))
def test_the_rpn_has_the_papers_shapes_and_anchors(anchor):
    rpn, crop_sides = PairwiseRpn(32, 24, 8).requires_grad_(False), []
    rpn.score_out.bias[anchor] = 100
    for weight in rpn.box_out.parameters():
        weight.zero_()

    def crop(bins, zoom=1):
        crop_sides.append(bins)
        return torch.randn(2, bins, bins, 32)

    logits, boxes = rpn(crop, rpn.extract_kernels(crop), torch.full([2, 2], 8.0), 31)
    assert crop_sides == [7, 31] and logits.shape == (2, 5, 25, 25)
    ratio = ANCHOR_RATIOS[anchor]
    assert boxes[1, 20 * 25 + 3].tolist() == pytest.approx([-9, 8, 8 * ratio**0.5, 8 / ratio**0.5])


def test_only_proposals_near_the_best_one_are_aggregated():
    boxes = torch.tensor([[[30.0, 30, 20, 20], [30.2, 30, 22, 20], [52, 30, 40, 40]]])
    scores = torch.tensor([[1.0, 0.999, 0.99]])
    proposals = Proposals(scores, boxes[..., :2], boxes, torch.zeros(1, 3, 4), scores)
    estimate = aggregate_proposals(proposals, scores, SearchPrior(boxes[:, 0], None, None))
    assert estimate.boxes[0].tolist() == pytest.approx([30.1, 30, 21, 20], abs=0.01)


def test_huge_half_precision_deltas_decode_to_finite_fp32_boxes():
    box = torch.tensor([3001.25, 2000.5, 100, 100])
    decoded = decode_boxes(box, torch.tensor([0, 0, 6e4, -6e4]).half())
    assert decoded.isfinite().all() and decoded[:2].tolist() == [3001.25, 2000.5]


def test_erosion_is_the_minimum_of_each_neighborhood():
    scores = torch.randn(2, 5, 6, 6)
    eroded = penalties.erode_scores(scores)
    for n, a, y, x in itertools.product(*map(range, scores.shape)):
        assert (
            eroded[n, a, y, x] == scores[n, a, max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2].min()
        )


def test_distractor_map_follows_equations_2_and_3():
    steps, radius = torch.arange(-6.0, 7), 0.4
    neighbor_boxes = torch.tensor([[[1.0, -2, 8, 12], [-3, 3, 10, 6]]])
    penalty = penalties.compute_distractor_penalty(steps, neighbor_boxes, radius)[0]
    for (row, y), (column, x) in itertools.product(enumerate(steps.tolist()), repeat=2):
        window = 1.0
        for cx, cy, w, h in neighbor_boxes[0].tolist():
            u, v = (x - cx) / (2 * radius * w) + 0.5, (y - cy) / (2 * radius * h) + 0.5
            if 0 <= u <= 1 and 0 <= v <= 1:
                window = min(window, 1 - (math.sin(math.pi * u) * math.sin(math.pi * v)) ** 2)
        assert penalty[row, column].item() == pytest.approx(1 - window, abs=1e-5)


def test_displacement_and_shape_penalties_grow_from_zero():
    displacements = penalties.compute_displacement_penalty(
        torch.tensor([[0.0, 0], [1, 0], [0, -1], [2, 0]])
    )
    assert displacements[0] == 0 and displacements[1] == displacements[2] < displacements[3]
    sides = torch.tensor([[10.0, 20], [20, 40], [20, 10]])
    changes = penalties.compute_shape_penalty(sides, sides[0])
    assert changes.tolist() == pytest.approx([0, math.log(2), math.log(4)], abs=1e-6)


def test_alignment_fit_recovers_translation_and_scale_from_half_the_cells():
    aligner = AlignmentHead(8)
    positions = aligner.box_grid[None]
    displacements = torch.tensor([0.8, -0.4]) + torch.tensor([0.1, -0.2]) * positions
    is_occluded = positions[..., :1] > 0
    fit = aligner.fit_deltas(
        displacements.where(~is_occluded, 9), (~is_occluded * 100.0).expand(-1, -1, 2)
    )
    expected = [0.8 / ALIGNMENT_BOX_CELLS, -0.4 / ALIGNMENT_BOX_CELLS, math.log(1.1), math.log(0.8)]
    assert fit[0].tolist() == pytest.approx(expected, abs=1e-3)
