"""Muon: momentum that is orthogonalized before it is applied.

torch's own version takes only 2-D weights and computes in bf16, which many CPUs emulate slowly.
This implementation uses the autocast dtype.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.92
WEIGHT_DECAY = 0.04


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of (B, M, N) matrices towards 1, by quintic Newton-Schulz steps."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = _normalize_matrices(matrices.mT if is_tall else matrices)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x.mT if is_tall else x


def _normalize_matrices(matrices: Tensor) -> Tensor:
    return matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)


class Muon(torch.optim.Optimizer):
    """The rate is relative: a step's norm is `lr` times that of the layer's initial weights.

    Folded batch norm leaves layers on very different scales, and this equalizes them.
    """

    def __init__(self, groups: Iterable[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update_weights(weights, group["lr"])

    def _update_weights(self, weights: list[Any], rate: float) -> None:
        """Weights of one shape are updated together, which launches far fewer kernels."""
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update(momentum=torch.zeros_like(weight), norm=weight.norm())
        gradients, momenta = [w.grad for w in weights], [state["momentum"] for state in states]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        directions = torch.stack(torch._foreach_lerp(gradients, momenta, MOMENTUM)).flatten(2)
        norms = torch.stack([state["norm"] for state in states])[:, None, None]
        updates = _normalize_matrices(orthogonalize_matrices(directions).float()) * (rate * norms)
        torch._foreach_mul_(weights, 1 - rate * WEIGHT_DECAY)
        torch._foreach_sub_(weights, updates.reshape(-1, *weights[0].shape).unbind())
