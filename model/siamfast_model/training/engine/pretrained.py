"""Initialize a backbone from ImageNet's ResNet-18, pruned to the architecture's widths.

Each layer keeps the channels that best span its activations on sample frames, and is then refitted
by least squares to give the original's values on them. That takes seconds, and needs no labels.
"""

from collections.abc import Iterator

import scipy.linalg
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from siamfast_model.modeling.backbones.resnet import BasicBlock, ResNet
from siamfast_model.structures.pixels import PIXEL_SCALE

RESNET18_WIDTHS = (64, 128, 256)
IMAGENET_STD_BGR = (57.375, 57.12, 58.395)
MAX_ROWS = 40_000


def load_resnet18(hub_name: str) -> ResNet:
    """Return the full-width BGR backbone with folded batch norm. An empty name gives random."""
    backbone = ResNet(RESNET18_WIDTHS, RESNET18_WIDTHS[0]).requires_grad_(False)
    if not hub_name:
        return backbone
    source = load_file(hf_hub_download(hub_name, "model.safetensors"))

    def fold_batch_norm(conv: nn.Module, conv_name: str, norm: str) -> None:
        mean, variance, gain, bias = (
            source[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        )
        weight = source[f"{conv_name}.weight"]
        folded = fuse_conv_bn_weights(weight, None, mean, variance, 1e-5, gain, bias)
        conv.load_state_dict({"weight": folded[0], "bias": folded[1]})

    fold_batch_norm(backbone.stem, "conv1", "bn1")
    rescale = 1 / (torch.tensor(IMAGENET_STD_BGR) * PIXEL_SCALE)
    backbone.stem.weight.copy_(backbone.stem.weight.flip(1) * rescale[:, None, None])
    for index, block in enumerate(_get_blocks(backbone)):
        name = f"layer{index // 2 + 1}.{index % 2}"
        fold_batch_norm(block.conv1, f"{name}.conv1", f"{name}.bn1")
        fold_batch_norm(block.conv2, f"{name}.conv2", f"{name}.bn2")
        if isinstance(block.shortcut, nn.Conv2d):
            fold_batch_norm(block.shortcut, f"{name}.downsample.0", f"{name}.downsample.1")
    return backbone


def prune_resnet(source: ResNet, pruned: ResNet, images: Tensor) -> None:
    """Set the weights of `pruned` to approximate `source` on the normalized `images`."""
    maps = source(images)
    # The stem and the first stage are joined by shortcuts, so they keep the same channels.
    channels = _select_channels(maps[:2], pruned.widths[0])
    pruned.stem.load_state_dict({k: v[channels] for k, v in source.stem.state_dict().items()})
    source_features = F.max_pool2d(maps[0], 3, 2, 1)
    pruned_features = source_features[:, channels]
    block_pairs = zip(_get_blocks(source), _get_blocks(pruned), strict=False)
    for index, (source_block, block) in enumerate(block_pairs):
        width = block.conv1.out_channels
        hidden = source_block.conv1(source_features)
        if isinstance(block.shortcut, nn.Conv2d):
            channels = _select_channels(
                [source_block(source_features), maps[index // 2 + 1]], width
            )
            _refit_conv(
                block.shortcut, pruned_features, source_block.shortcut(source_features)[:, channels]
            )
        _refit_conv(
            block.conv1, pruned_features, hidden[:, _select_channels([hidden.relu()], width)]
        )
        total = source_block.conv2(hidden.relu()) + source_block.shortcut(source_features)
        _refit_conv(
            block.conv2,
            block.conv1(pruned_features).relu(),
            total[:, channels] - block.shortcut(pruned_features),
        )
        source_features, pruned_features = total.relu(), block(pruned_features)


def _get_blocks(backbone: ResNet) -> Iterator[BasicBlock]:
    return (module for module in backbone.modules() if isinstance(module, BasicBlock))


def sample_rows(features: Tensor) -> Tensor:
    """(V, C, ...) to at most MAX_ROWS evenly spaced (cells, C) rows."""
    rows = features.flatten(2).mT.flatten(0, 1)
    return rows[:: -(-len(rows) // MAX_ROWS)]


def _select_channels(maps: list[Tensor], count: int) -> Tensor:
    rows = torch.cat([sample_rows(features) for features in maps])
    _, order = scipy.linalg.qr((rows - rows.mean(0)).numpy(), mode="r", pivoting=True)
    return torch.from_numpy(order[:count]).long().sort().values


def _refit_conv(conv: nn.Conv2d, inputs: Tensor, outputs: Tensor) -> None:
    size = conv.kernel_size[0]
    x = sample_rows(F.unfold(inputs, size, padding=size // 2, stride=conv.stride[0]))
    y = sample_rows(outputs)
    centered = x - x.mean(0)
    gram = (centered.T @ centered).double()
    gram += 1e-2 * gram.diagonal().mean() * torch.eye(len(gram))
    weight = torch.linalg.solve(gram, (centered.T @ y).double()).float()
    bias = y.mean(0) - x.mean(0) @ weight
    conv.load_state_dict({"weight": weight.T.reshape(conv.weight.shape), "bias": bias})
