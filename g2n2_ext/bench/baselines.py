"""Plain-PyTorch G²N² and PPGN layers: what a careful user writes without the extension.

They take the published parameter names, so the same weights run here and in our layers.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = dict[str, Tensor]


class Index:
    """Positions of a ragged batch inside its padded form, computed once, outside the timing."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self.graphs, self.width = list(sizes), len(sizes), max(sizes)
        self.node_mask = torch.arange(self.width, device=device) < torch.tensor(sizes, device=device)[:, None]
        self.pair_mask = self.node_mask[:, :, None] & self.node_mask[:, None, :]
        self.nodes = self.node_mask.flatten().nonzero()[:, 0]
        self.pairs = self.pair_mask.flatten().nonzero()[:, 0]
        self.diagonal = (self.pairs % self.width == self.pairs // self.width % self.width).nonzero()[:, 0]

    def pad_pairs(self, pairs: Tensor) -> Tensor:
        out = pairs.new_zeros(self.graphs * self.width**2, pairs.shape[1])
        return out.index_copy(0, self.pairs, pairs).view(self.graphs, self.width, self.width, -1)

    def pad_nodes(self, x: Tensor) -> Tensor:
        out = x.new_zeros(self.graphs * self.width, x.shape[1])
        return out.index_copy(0, self.nodes, x).view(self.graphs, self.width, -1)

    def unpad_pairs(self, dense: Tensor) -> Tensor:
        return dense.reshape(self.graphs * self.width**2, -1)[self.pairs]

    def unpad_nodes(self, dense: Tensor) -> Tensor:
        return dense.reshape(self.graphs * self.width, -1)[self.nodes]

    def split_pairs(self, pairs: Tensor) -> list[Tensor]:
        blocks = pairs.split([n * n for n in self.sizes])
        return [block.view(n, n, -1) for block, n in zip(blocks, self.sizes, strict=True)]


def g2n2_dense(w: Weights, index: Index, x: Tensor, pairs: Tensor) -> tuple[Tensor, ...]:
    """Everything padded, PPGN style: x is `[B, n, D]` and pairs is `[B, n, n, C]`."""
    p1, p2, p3, p4 = _projections(w, pairs)
    lifted = torch.diag_embed(F.linear(x, w["L5.weight"]).transpose(1, 2), dim1=1, dim2=2)
    hidden = F.linear(torch.cat([pairs, p1 * p2, lifted, _product(p3, p4)], -1), w["mlp_edge.0.weight"])
    out = _mlp_tail(w, "mlp_edge", hidden) * index.pair_mask[..., None]
    mixed = torch.einsum("bijk,bjd->bikd", out, x).flatten(2)
    return _node_update(w, mixed) * index.node_mask[..., None], out


def g2n2_packed(w: Weights, index: Index, x: Tensor, pairs: Tensor) -> tuple[Tensor, ...]:
    """Per-pair work on the real pairs only; padding only for the two matrix products."""
    out = _pair_update(w, index, x, pairs, _product_padded)
    mixed = torch.einsum("bijk,bjd->bikd", index.pad_pairs(out), index.pad_nodes(x))
    return _node_update(w, index.unpad_nodes(mixed)), out


def g2n2_looped(w: Weights, index: Index, x: Tensor, pairs: Tensor) -> tuple[Tensor, ...]:
    """No padding at all: the two matrix products run graph by graph."""
    out = _pair_update(w, index, x, pairs, _product_looped)
    graphs = zip(index.split_pairs(out), x.split(index.sizes), strict=True)
    return _node_update(w, torch.cat([(block.transpose(1, 2) @ nodes).flatten(1) for block, nodes in graphs])), out


def ppgn_dense(w: Weights, index: Index, dense: Tensor) -> tuple[Tensor, ...]:
    """One PPGN block on `[B, C, n, n]`, masked only if sizes differ."""

    def convolve(name: str, tensor: Tensor) -> Tensor:
        return F.conv2d(tensor, w[f"{name}.weight"], w[f"{name}.bias"])

    def mask(tensor: Tensor) -> Tensor:
        return tensor if min(index.sizes) == index.width else tensor * index.pair_mask[:, None]

    routes = []
    for name in ("mlp1", "mlp2"):
        route = dense
        for depth in range(sum(key.startswith(name) for key in w) // 2):
            route = F.relu(convolve(f"{name}.convs.{depth}", route))
        routes.append(mask(route))
    return (mask(convolve("skip.conv", torch.cat([dense, routes[0] @ routes[1]], 1))),)


def _projections(w: Weights, pairs: Tensor) -> list[Tensor]:
    return [F.linear(pairs, w[f"L{k}.weight"]) for k in (1, 2, 3, 4)]


def _mlp_tail(w: Weights, name: str, hidden: Tensor) -> Tensor:
    hidden = F.layer_norm(hidden, hidden.shape[-1:], w[f"{name}.1.weight"], w[f"{name}.1.bias"])
    return F.linear(F.gelu(hidden), w[f"{name}.3.weight"])


def _product(a: Tensor, b: Tensor) -> Tensor:
    return (a.permute(0, 3, 1, 2) @ b.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _product_padded(a: Tensor, b: Tensor, index: Index) -> Tensor:
    return index.unpad_pairs(_product(index.pad_pairs(a), index.pad_pairs(b)))


def _product_looped(a: Tensor, b: Tensor, index: Index) -> Tensor:
    lefts, rights = ([block.permute(2, 0, 1).contiguous() for block in index.split_pairs(side)] for side in (a, b))
    return torch.cat([(left @ right).flatten(1).T for left, right in zip(lefts, rights, strict=True)])


def _pair_update(
    w: Weights, index: Index, x: Tensor, pairs: Tensor, multiply: Callable[[Tensor, Tensor, Index], Tensor]
) -> Tensor:
    c, first = pairs.shape[1], w["mlp_edge.0.weight"]
    p1, p2, p3, p4 = _projections(w, pairs)
    joined = torch.cat([pairs, p1 * p2, multiply(p3, p4, index)], 1)
    hidden = F.linear(joined, torch.cat([first[:, : 2 * c], first[:, -c:]], 1))
    lifted = F.linear(F.linear(x, w["L5.weight"]), first[:, 2 * c : -c])
    return _mlp_tail(w, "mlp_edge", hidden.index_add(0, index.diagonal, lifted))


def _node_update(w: Weights, mixed: Tensor) -> Tensor:
    return _mlp_tail(w, "mlp_node", F.linear(mixed @ w["agg.weight"].flatten(0, 1), w["mlp_node.0.weight"]))
