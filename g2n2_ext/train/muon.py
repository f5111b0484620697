"""Muon (Jordan et al., 2024): momentum, made roughly orthogonal before it is applied."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

MOMENTUM = 0.9
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 3
# Smaller entries become 0: a dead unit's momentum would decay into subnormal numbers, which many CPUs crawl on.
NEGLIGIBLE = 1e-7


class BatchedMuon(torch.optim.Optimizer):
    """For weight matrices, with updates of AdamW's typical size.

    Unlike `torch.optim.Muon` it stacks matrices of one shape, and keeps their dtype: many CPUs emulate bfloat16.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        by_shape = groupby(sorted(matrices, key=Tensor.size), key=Tensor.size)
        super().__init__([{"params": list(group)} for _, group in by_shape], {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = group["params"]
            gradient = torch.stack([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
            momentum = self.state[weights[0]].setdefault("momentum", torch.zeros_like(gradient))
            momentum.copy_(hardshrink(momentum.lerp(gradient, 1 - MOMENTUM), NEGLIGIBLE**2))
            update = orthogonalise(gradient.lerp_(momentum, MOMENTUM))
            rate = group["lr"] * 0.2 * max(update.shape[1:]) ** 0.5
            for weight, change in zip(weights, update, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(change, alpha=rate)


def orthogonalise(matrices: Tensor) -> Tensor:
    """`[B, R, S]` with the same singular vectors, and singular values pushed towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    x = hardshrink(matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-9), NEGLIGIBLE)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
