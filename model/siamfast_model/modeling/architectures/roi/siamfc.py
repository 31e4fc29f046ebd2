"""Conversion of a SiamFC checkpoint in the layout of huanglianghua/siamfc-pytorch to SiamMT.

The checkpoint is a state dict of `backbone.conv1` to `backbone.conv5`. Each has a convolution
(`.0`), and all but the last have a batch norm (`.1`). Its input is RGB in [0, 255].
"""

import pickle
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils import fuse_conv_bn_weights

from siamfast_core.errors import InvalidInput
from siamfast_model.modeling.architectures.roi.config import CorrelationConfig
from siamfast_model.modeling.architectures.roi.network import CorrelationNetwork
from siamfast_model.modeling.backbones.alexnet import AlexNet
from siamfast_model.modeling.dimensions import ALEXNET_LEVEL, ALEXNET_STRIDE_PX
from siamfast_model.structures.pixels import PIXEL_MEAN_BGR, PIXEL_SCALE

LAYER_COUNT = 5
NORM_EPSILON = 1e-6
RESPONSE_GAIN = 1e-3


def read_siamfc(path: Path) -> CorrelationNetwork:
    """Return a frozen network with the checkpoint's weights.

    Raises:
        InvalidInput: `path` is unreadable, or is not a SiamFC checkpoint.
    """
    try:
        state_dict = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, LookupError):
        raise InvalidInput(f"{path} is not a PyTorch checkpoint of plain tensors") from None
    except (OSError, RuntimeError) as error:
        raise InvalidInput(f"cannot read {path} as a PyTorch checkpoint: {error}") from None
    try:
        return _convert_state_dict(state_dict)
    except KeyError as error:
        raise InvalidInput(f"{path} is not a SiamFC checkpoint: missing key {error}") from None
    except (AttributeError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise InvalidInput(f"{path} does not contain SiamFC's AlexNet: {error}") from None


def _convert_state_dict(state_dict: dict[str, Tensor]) -> CorrelationNetwork:
    layers = [_fold_batch_norm(state_dict, index) for index in range(1, LAYER_COUNT + 1)]
    weight, bias = layers[0]
    weight = weight.flip(1)
    mean = torch.tensor(PIXEL_MEAN_BGR)[:, None, None]
    layers[0] = weight / PIXEL_SCALE, bias + (weight * mean).sum((1, 2, 3))

    *widths, channels = (len(weight) for weight, _ in layers)
    config = CorrelationConfig(
        backbone="alexnet",
        backbone_widths=tuple(widths),
        channels=channels,
        levels=(ALEXNET_LEVEL, ALEXNET_LEVEL),
        refine=False,
        bin_px=ALEXNET_STRIDE_PX,  # SiamFC was trained at one feature cell per bin.
    )
    network = CorrelationNetwork(config)
    assert isinstance(network.backbone, AlexNet)
    for convolution, (weight, bias) in zip(network.backbone.convolutions, layers, strict=True):
        convolution.load_state_dict({"weight": weight, "bias": bias})
    response = {"log_gain": torch.tensor(RESPONSE_GAIN).log(), "bias": torch.tensor(0.0)}
    network.similarity.load_state_dict(response, strict=False)
    if not all(tensor.half().isfinite().all() for tensor in network.parameters()):
        raise ValueError("some weights are not finite in fp16")
    return network.requires_grad_(False)


def _fold_batch_norm(state_dict: dict[str, Tensor], layer_index: int) -> tuple[Tensor, Tensor]:
    def get_tensor(name: str) -> Tensor:
        return state_dict[f"backbone.conv{layer_index}.{name}"].float()

    weight, bias = get_tensor("0.weight"), get_tensor("0.bias")
    if layer_index == LAYER_COUNT:
        return weight, bias
    statistics = get_tensor("1.running_mean"), get_tensor("1.running_var")
    return fuse_conv_bn_weights(
        weight, bias, *statistics, NORM_EPSILON, get_tensor("1.weight"), get_tensor("1.bias")
    )
