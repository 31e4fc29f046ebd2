"""Data-dependent initialization of a network's weights."""

import torch
from torch import Tensor, nn

from siamfast_model.modeling.architectures.fpn.network import FpnNetwork
from siamfast_model.modeling.architectures.pixelwise.network import PixelwiseNetwork
from siamfast_model.modeling.backbones.alexnet import AlexNet
from siamfast_model.modeling.backbones.fpn import FeaturePyramid
from siamfast_model.modeling.backbones.resnet import ResNet
from siamfast_model.modeling.dimensions import PYRAMID_GRID_PX
from siamfast_model.modeling.layers import PixelShuffleUpsample
from siamfast_model.modeling.network import SiameseNetwork
from siamfast_model.training.engine import pretrained
from siamfast_model.training.engine.pretrained import sample_rows

SUMMED_LAYERS = ("conv2", "from_", "lateral")
"""Substrings of the names of layers whose outputs are summed with others."""


@torch.no_grad()
def initialize_network(network: SiameseNetwork, hub_name: str, frames: Tensor) -> None:
    """Set all weights, using (V, H, W, 3) `frames`. Only a ResNet backbone loads `hub_name`."""
    side = (frames.shape[1] - 1) // PYRAMID_GRID_PX * PYRAMID_GRID_PX + 1
    images = network.normalize_images(frames[:, :side, :side].contiguous())
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.zeros_(layer.bias)
            nn.init.orthogonal_(layer.weight)
            layer.weight.mul_(0.05 if name.endswith("_out") else 1)
    if isinstance(network, PixelwiseNetwork):
        _scale_weights(network)
    elif isinstance(network.backbone, AlexNet):
        _standardize_activations(network.backbone, images)
    else:
        assert isinstance(network.backbone, ResNet) and isinstance(network.pyramid, FeaturePyramid)
        source = pretrained.load_resnet18(hub_name)
        if source.widths == network.backbone.widths:
            network.backbone.load_state_dict(source.state_dict())
        else:
            pretrained.prune_resnet(source, network.backbone, images)
        _initialize_pyramid(network.pyramid, network.backbone(images))
    if isinstance(network, FpnNetwork):
        _scale_weights(network.refinement)


def _scale_weights(network: PixelwiseNetwork) -> None:
    """Scale weights as in He initialization, with a lower gain for SUMMED_LAYERS."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and not name.endswith("_out"):
            is_summed = isinstance(layer, PixelShuffleUpsample) or any(
                part in name for part in SUMMED_LAYERS
            )
            gain = 0.7 if is_summed else 1.3
            layer.weight.mul_(gain / layer.weight.flatten(1).norm(dim=1).mean())


def _standardize_activations(backbone: AlexNet, x: Tensor) -> None:
    """Give each convolution's outputs zero mean and unit variance, as batch norm would."""
    for layer in backbone.stages:
        if isinstance(layer, nn.Conv2d):
            std, mean = torch.std_mean(layer(x), (0, 2, 3))
            weight = layer.weight / std[:, None, None, None]
            layer.load_state_dict({"weight": weight, "bias": -mean / std})
        x = layer(x)


def _initialize_pyramid(pyramid: FeaturePyramid, maps: list[Tensor]) -> None:
    for lateral, header, features in zip(pyramid.laterals, pyramid.headers, maps, strict=True):
        assert isinstance(lateral, nn.Conv2d) and isinstance(header, nn.Conv2d)
        _whiten_lateral(lateral, features)
        # Equal headers make the levels comparable from the first step.
        nn.init.dirac_(header.weight)


def _whiten_lateral(lateral: nn.Conv2d, features: Tensor) -> None:
    """Set `lateral` to a centered, partly whitened PCA projection, which correlation needs."""
    rows = sample_rows(features)
    variances, directions = torch.linalg.eigh(rows.T.cov())
    count = min(lateral.out_channels, len(variances))
    components = directions[:, -count:] / variances[-count:].clamp_min(1e-6).pow(0.25)
    weight = components @ nn.init.orthogonal_(torch.empty(count, lateral.out_channels))
    weight *= 0.5 / (rows @ weight).var(0).mean().sqrt()
    bias = -rows.mean(0) @ weight
    lateral.load_state_dict({"weight": weight.T[..., None, None], "bias": bias})
