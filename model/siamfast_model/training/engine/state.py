"""The training state: the network, its optimizers and moving average, and their checkpoint."""

import copy
import pickle
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from siamfast_core.errors import InvalidInput
from siamfast_core.outputs import atomic_write
from siamfast_model.modeling.network import SiameseNetwork
from siamfast_model.modeling.precision import enable_mixed_precision
from siamfast_model.modeling.registry import build_network, parse_config, serialize_config
from siamfast_model.training.engine.muon import Muon
from siamfast_model.training.recipe import Recipe
from siamfast_model.weights.migration import FORMAT_VERSION, migrate_checkpoint

WARM_UP_STEPS = 40
MAX_AVERAGE_STEPS = 500
ADAM_RATE_RATIO = 0.15
MAX_GRADIENT_NORM = 10.0


class TrainingState:
    def __init__(self, network: SiameseNetwork, device: torch.device, total_steps: int) -> None:
        self.device = device
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if dist.is_initialized():
            # Data-dependent initialization can differ between hosts in its last bits.
            for weight in network.state_dict().values():
                dist.broadcast(shared := weight.contiguous(), 0)
                weight.copy_(shared)
        self.average = copy.deepcopy(network).requires_grad_(False)
        """An exponential moving average of the network's weights."""
        self.steps = 0
        self.progress = 0.0
        """In the recipe's steps. It exceeds `steps` under a time budget."""
        self._average_steps = min(max(total_steps / 30, 1), MAX_AVERAGE_STEPS)

        def get_groups(are_matrices: bool) -> list[dict[str, Any]]:
            by_is_backbone: dict[bool, list[Tensor]] = {True: [], False: []}
            for name, weight in network.named_parameters():
                if (weight.ndim > 1 and "_out." not in name) == are_matrices:
                    by_is_backbone[name.startswith("backbone")].append(weight)
            return [{"params": params, "backbone": key} for key, params in by_is_backbone.items()]

        self._muon = Muon(get_groups(are_matrices=True))
        self._adam = torch.optim.Adam(get_groups(are_matrices=False), betas=(0.9, 0.99))

    @torch.no_grad()
    def apply_gradients(self, rate: float, backbone_rate: float) -> None:
        """Update the network and its average, without synchronizing with the device."""
        weights = list(self.network.parameters())
        # If any gradient is not finite, clipping makes all of them NaN or 0.
        clip_grad_norm_(weights, MAX_GRADIENT_NORM)
        for weight in weights:
            if weight.grad is not None:
                weight.grad.nan_to_num_(0, 0, 0)
        self.steps += 1
        rate *= min(1, self.steps / WARM_UP_STEPS)
        for optimizer, ratio in ((self._muon, 1), (self._adam, ADAM_RATE_RATIO)):
            for group in optimizer.param_groups:
                group["lr"] = rate * ratio * (backbone_rate if group["backbone"] else 1)
            with enable_mixed_precision(self.device):
                optimizer.step()
        average_steps = min(self._average_steps, 1 + self.steps / 10)
        torch._foreach_lerp_(list(self.average.parameters()), weights, 1 / average_steps)

    def advance_progress(self, elapsed_s: float, steps_per_s: float) -> None:
        """Count one step, or as many as a time budget of `steps_per_s` gives `elapsed_s`."""
        increment = max(1.0, elapsed_s * steps_per_s)
        if dist.is_initialized():
            shared = torch.tensor(increment, device=self.device)
            dist.broadcast(shared, 0)
            increment = shared.item()
        self.progress += increment

    def _get_components(self) -> dict[str, Any]:
        return {
            "network": self.network,
            "average": self.average,
            "muon": self._muon,
            "adam": self._adam,
        }

    def save_checkpoint(self, path: Path) -> None:
        checkpoint = {
            name: component.state_dict() for name, component in self._get_components().items()
        }
        checkpoint |= {"version": FORMAT_VERSION, "steps": self.steps, "progress": self.progress}
        checkpoint["architecture"] = serialize_config(self.network.config)
        with atomic_write(path) as temporary_path:
            torch.save(checkpoint, temporary_path)

    @staticmethod
    def load_checkpoint(path: Path, recipe: Recipe, device: torch.device) -> "TrainingState":
        """Load a checkpoint of any version. Its architecture takes precedence over the recipe's."""
        try:
            checkpoint = torch.load(path, "cpu", weights_only=True)
            checkpoint = migrate_checkpoint(checkpoint, serialize_config(recipe.architecture))
            network = build_network(parse_config(checkpoint["architecture"]))
            state = TrainingState(network, device, recipe.steps)
            for name, component in state._get_components().items():
                component.load_state_dict(checkpoint[name])
            state.steps, state.progress = checkpoint["steps"], checkpoint["progress"]
        except (OSError, EOFError, KeyError, ValueError, RuntimeError, pickle.PickleError) as error:
            raise InvalidInput(f"cannot resume from {path}: {error}") from None
        return state
