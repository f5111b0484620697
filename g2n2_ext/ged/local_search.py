"""IPFP and swaps, from many starts at once.

Both minimise f(X) = ⟨C, X⟩ − ½⟨X, Q(X)⟩ over permutation matrices, where Q(X) = Σ_k left_k X right_k is the saving
on kept edges (see `EditProblems`). M counts starts, and each start carries its own copy of its problem.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from g2n2_ext.ops.assignment import linear_assignment

TOLERANCE = 1e-3  # costs arrive in units of the cheapest edit
MAX_SWAPS = 64  # each costs a matrix product, and a start that needs more is a poor one


class Objective(NamedTuple):
    node: Tensor  # [M, n, n]
    left: Tensor  # [M, n, n, K]
    right: Tensor  # [M, n, K, n]

    def select(self, index: Tensor) -> "Objective":
        return Objective(*(tensor.index_select(0, index) for tensor in self))

    def gradient(self, images: Tensor) -> Tensor:
        """C − Q(X), from `images` = X · right, `[M, n, K, n]`."""
        return torch.baddbmm(self.node, self.left.flatten(2), images.flatten(1, 2), alpha=-1)

    def rows_of_right(self, permutation: Tensor) -> Tensor:
        """X · right, for a permutation `[M, n]`."""
        count, size = permutation.shape
        rows = permutation + torch.arange(0, count * size, size, device=permutation.device)[:, None]
        return self.right.flatten(0, 1).index_select(0, rows.flatten()).view_as(self.right)


def _along(matrix: Tensor, permutation: Tensor) -> Tensor:
    """⟨matrix, X⟩ for a permutation."""
    return matrix.gather(2, permutation[..., None]).sum((1, 2))


def ipfp(objective: Objective, start: Tensor, steps: int) -> Tensor:
    """Frank–Wolfe steps with exact line search from doubly stochastic matrices. Returns the best permutations met.

    Q is linear, so the gradient and two inner products stand for X, which is never updated.
    """
    gradient = objective.gradient(torch.bmm(start, objective.right.flatten(2)).view_as(objective.right))
    linear = (objective.node * start).sum((1, 2))  # ⟨C, X⟩
    quadratic = linear - (gradient * start).sum((1, 2))  # ⟨X, Q(X)⟩
    best = torch.empty(start.shape[:2], dtype=torch.long, device=start.device)
    best_value, active = torch.full_like(linear, torch.inf), torch.arange(len(start), device=start.device)
    for step in range(steps):
        corner = linear_assignment(gradient, check=False).columns
        corner_gradient = objective.gradient(objective.rows_of_right(corner))
        corner_linear = _along(objective.node, corner)
        corner_quadratic = corner_linear - _along(corner_gradient, corner)
        value = corner_linear - corner_quadratic / 2
        better = (value < best_value).nonzero()[:, 0]
        best.index_copy_(0, active[better], corner.index_select(0, better))
        best_value = torch.minimum(best_value, value)
        if step == steps - 1:
            break

        mixed = corner_linear - _along(gradient, corner)  # ⟨corner, Q(X)⟩
        slope = corner_linear - linear - mixed + quadratic
        curvature = 2 * mixed - corner_quadratic - quadratic
        moving = slope < -TOLERANCE
        t = torch.where(curvature > -slope, -slope / curvature, 1).where(moving, 0)
        gradient.lerp_(corner_gradient, t[:, None, None])
        linear = linear.lerp(corner_linear, t)
        quadratic = (1 - t) ** 2 * quadratic + 2 * t * (1 - t) * mixed + t**2 * corner_quadratic

        keep = moving.nonzero()[:, 0]
        if not len(keep):
            break
        if len(keep) < 0.75 * len(active):  # dropping copies everything, so wait until it pays
            objective = objective.select(keep)
            state = (gradient, linear, quadratic, best_value, active)
            gradient, linear, quadratic, best_value, active = (tensor.index_select(0, keep) for tensor in state)
    return best


def swap_descent(objective: Objective, permutation: Tensor, directed: bool) -> tuple[Tensor, Tensor]:
    """Exchange the images of the two nodes that gain most, until none gain. Returns permutations and their f."""
    count, size = permutation.shape
    result, value = permutation.clone(), objective.node.new_empty(count)
    active = torch.arange(count, device=permutation.device)
    for _ in range(MAX_SWAPS):
        columns = permutation[:, None].expand(-1, size, -1)
        images = objective.rows_of_right(permutation)
        moved = objective._replace(node=objective.node.gather(2, columns))
        images = images.gather(3, columns[:, :, None].expand_as(images))
        gradient = moved.gradient(images)  # [i, j]: of sending i to the image of j
        staying = gradient.diagonal(dim1=1, dim2=2)
        result.index_copy_(0, active, permutation)
        value.index_copy_(0, active, (staying + moved.node.diagonal(dim1=1, dim2=2)).sum(1) / 2)

        half = gradient - staying[:, :, None]
        if directed:  # the swap reverses that edge, so its savings in both directions count
            images = (images + images.transpose(1, 3)) / 2
        for label in range(images.shape[2]):  # an edge between the two nodes stays, which the gradient misses
            half.addcmul_(objective.left[..., label], images[:, :, label], value=-1)
        change = (half + half.transpose(1, 2)).flatten(1)
        keep = (change.amin(1) < -TOLERANCE).nonzero()[:, 0]
        if not len(keep):
            break
        where = change.index_select(0, keep).argmin(1)
        nodes = torch.stack([where // size, where % size], dim=1)
        objective, active, permutation = objective.select(keep), active[keep], permutation.index_select(0, keep)
        permutation.scatter_(1, nodes, permutation.gather(1, nodes.flip(1)))
    return result, value
