"""The forward and backward pass of one step. On CUDA it is captured as one graph."""

import torch
import torch.distributed as dist
from torch import Tensor

from siamfast_model.modeling.network import SiameseNetwork
from siamfast_model.modeling.precision import enable_mixed_precision
from siamfast_model.training.data.atlas import AtlasLayout
from siamfast_model.training.data.clips import ClipBatch
from siamfast_model.training.objectives.losses import compute_total_loss
from siamfast_model.training.objectives.rollout import Rollout

WARM_UP_PASSES = 2
"""Eager passes before capture, in which cuDNN and cuBLAS allocate their workspaces."""


def compute_losses(
    network: SiameseNetwork, layout: AtlasLayout, clips: ClipBatch, outlier_fraction: float
) -> dict[str, Tensor]:
    """Each loss and metric of one rollout, and their weighted sum as `total`."""
    batch = layout.render(clips, network.pixel_mean)
    with enable_mixed_precision(network.pixel_mean.device):
        terms = Rollout(network, batch, outlier_fraction).compute_losses()
    return terms | {"total": compute_total_loss(terms)}


class GradientComputer:
    """Sets a network's gradients, averaged over all ranks, for batches of one shape."""

    def __init__(
        self, network: SiameseNetwork, layout: AtlasLayout, outlier_fraction: float
    ) -> None:
        self._network, self._layout, self._outlier_fraction = network, layout, outlier_fraction
        self._captured: tuple[torch.cuda.CUDAGraph, ClipBatch, dict[str, Tensor]] | None = None

    def compute_gradients(self, clips: ClipBatch) -> dict[str, Tensor]:
        """Returns the losses, which are valid until the next call."""
        if clips.images.is_cuda:
            self._captured = self._captured or self._capture_graph(clips)
            graph, inputs, terms = self._captured
            for static, column in zip(inputs, clips, strict=True):
                static.copy_(column)
            graph.replay()
        else:
            terms = self._run_eagerly(clips)
        if dist.is_initialized():
            self._average_over_ranks()
        return terms

    def _run_eagerly(self, clips: ClipBatch) -> dict[str, Tensor]:
        self._network.zero_grad()
        terms = compute_losses(self._network, self._layout, clips, self._outlier_fraction)
        terms["total"].backward()
        return {name: value.detach() for name, value in terms.items()}

    def _capture_graph(
        self, clips: ClipBatch
    ) -> tuple[torch.cuda.CUDAGraph, ClipBatch, dict[str, Tensor]]:
        inputs = ClipBatch._make(column.clone() for column in clips)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_PASSES):
                self._run_eagerly(inputs)
        # The data loader's thread pins memory during the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            terms = self._run_eagerly(inputs)
        return graph, inputs, terms

    def _average_over_ranks(self) -> None:
        gradients = [w.grad for w in self._network.parameters() if w.grad is not None]
        flat_gradients = (
            torch.cat([gradient.flatten() for gradient in gradients]) / dist.get_world_size()
        )
        dist.all_reduce(flat_gradients)
        for gradient, mean in zip(
            gradients, flat_gradients.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(mean.view(gradient.shape))
