"""The feature pyramid with its 1x1 headers (section III-A)."""

from collections.abc import Iterator, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from siamfast_model.modeling.precision import disable_autocast


class FeaturePyramid(nn.Module):
    def __init__(self, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(width, channels, 1) for width in widths)
        self.headers = nn.ModuleList(nn.Conv2d(channels, channels, 1) for _ in widths)

    def forward(self, maps: Sequence[Tensor], level: int) -> Tensor:
        """Return the (N, C, H, W) map of `level`. Finer levels are not computed."""
        *_, merged = self._merge_top_down(maps, level)
        return self.headers[level - 1](merged)

    def compute_all_levels(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """Return the (N, C, H, W) map of every level, the finest first."""
        merged_maps = reversed(list(self._merge_top_down(maps, 1)))
        return [header(merged) for header, merged in zip(self.headers, merged_maps, strict=True)]

    def _merge_top_down(self, maps: Sequence[Tensor], finest_level: int) -> Iterator[Tensor]:
        merged = self.laterals[len(maps) - 1](maps[-1])
        yield merged
        for index in reversed(range(finest_level - 1, len(maps) - 1)):
            size = maps[index].shape[2:]
            # Autocast would upsample in fp32, which doubles the size of the largest tensors.
            with disable_autocast(merged):
                merged = F.interpolate(merged, size, mode="bilinear", align_corners=True)
            merged = merged + self.laterals[index](maps[index])
            yield merged


class SingleLevelPyramid(nn.Module):
    """The interface of `FeaturePyramid` for a backbone with one feature map."""

    def forward(self, maps: Sequence[Tensor], level: int) -> Tensor:
        return maps[-1]
