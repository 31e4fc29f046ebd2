"""Score a network on real video that training never uses."""

from dataclasses import replace

import torch

from siamfast_model.modeling.network import SiameseNetwork
from siamfast_model.training.data.atlas import AtlasLayout
from siamfast_model.training.data.clips import ClipBatch, ValidationDataset
from siamfast_model.training.data.dataset import TrainingDataset
from siamfast_model.training.engine.gradients import compute_losses
from siamfast_model.training.recipe import Stage

BATCH_COUNT = 4
METRICS = ("overlap", "presence", "identity")
SEED = 0


class Validator:
    """Runs the same rollouts, with the same noise, on every call."""

    def __init__(self, dataset: TrainingDataset, stage: Stage, layout: AtlasLayout) -> None:
        self._layout = layout
        stage = replace(stage, loose_box_fraction=0)
        batches = ValidationDataset(dataset, stage, layout.clip_count, (SEED,))
        self._batches = [batches[index] for index in range(BATCH_COUNT) if dataset.held_out_videos]

    @torch.no_grad()
    def compute_metrics(self, network: SiameseNetwork) -> dict[str, float]:
        """Return the mean of each of METRICS, or an empty dict if no video is held out."""
        device, rows = network.pixel_mean.device, []
        for index, clips in enumerate(self._batches):
            torch.manual_seed(SEED + index)
            clips = ClipBatch._make(column.to(device) for column in clips)
            terms = compute_losses(network, self._layout, clips, outlier_fraction=0)
            rows.append(torch.stack([terms[name] for name in METRICS]))
        if not rows:
            return {}
        means = torch.stack(rows).mean(0).tolist()
        return {f"validation_{name}": mean for name, mean in zip(METRICS, means, strict=True)}
