"""Our layers in plain PyTorch: what a careful user writes without the extension.

They take the published parameter names, so the same weights run here and in our layers.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = dict[str, Tensor]


def heads_for(width: int) -> int:
    """The published 8, or as many of those as divide the width."""
    return math.gcd(8, width)


class Index:
    """Positions of a ragged batch inside its padded form, computed once, outside the timing."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self.graphs, self.width = list(sizes), len(sizes), max(sizes)
        self.ragged = min(sizes) < self.width
        self.node_mask = torch.arange(self.width, device=device) < torch.tensor(sizes, device=device)[:, None]
        self.pair_mask = self.node_mask[:, :, None] & self.node_mask[:, None, :]
        self.nodes = self.node_mask.flatten().nonzero()[:, 0]
        self.pairs = self.pair_mask.flatten().nonzero()[:, 0]
        self.diagonal = (self.pairs % self.width == self.pairs // self.width % self.width).nonzero()[:, 0]

    def pad_pairs(self, pairs: Tensor) -> Tensor:
        return self._pad(pairs, self.pairs, (self.graphs, self.width, self.width))

    def pad_nodes(self, x: Tensor) -> Tensor:
        return self._pad(x, self.nodes, (self.graphs, self.width))

    def unpad_pairs(self, dense: Tensor) -> Tensor:
        rows = dense.reshape(self.graphs * self.width**2, -1)
        return rows[self.pairs] if self.ragged else rows

    def unpad_nodes(self, dense: Tensor) -> Tensor:
        rows = dense.reshape(self.graphs * self.width, -1)
        return rows[self.nodes] if self.ragged else rows

    def _pad(self, rows: Tensor, places: Tensor, shape: tuple[int, ...]) -> Tensor:
        if self.ragged:
            rows = rows.new_zeros(math.prod(shape), rows.shape[1]).index_copy(0, places, rows)
        return rows.reshape(*shape, -1)

    def split_pairs(self, pairs: Tensor) -> list[Tensor]:
        blocks = pairs.split([n * n for n in self.sizes])
        return [block.view(n, n, -1) for block, n in zip(blocks, self.sizes, strict=True)]


def g2n2_dense(w: Weights, index: Index, x: Tensor, pairs: Tensor) -> tuple[Tensor, ...]:
    """Everything padded, PPGN style: x is `[B, n, D]` and pairs is `[B, n, n, C]`."""
    p1, p2, p3, p4 = _projections(w, pairs, 1, 2, 3, 4)
    lifted = torch.diag_embed(F.linear(x, w["L5.weight"]).transpose(1, 2), dim1=1, dim2=2)
    hidden = F.linear(torch.cat([pairs, p1 * p2, lifted, _product(p3, p4)], -1), w["mlp_edge.0.weight"])
    out = _mlp_tail(w, "mlp_edge", hidden) * index.pair_mask[..., None]
    mixed = torch.einsum("bijk,bjd->bikd", out, x).flatten(2)
    return _node_update(w, mixed) * index.node_mask[..., None], out


def pair_mlp(w: Weights, pairs: Tensor, product: Tensor, x: Tensor, diagonal: Tensor) -> Tensor:
    """The part of G²N²'s pair update that works row by row."""
    c, first = pairs.shape[1], w["mlp_edge.0.weight"]
    joined = torch.cat([pairs, F.linear(pairs, w["L1.weight"]) * F.linear(pairs, w["L2.weight"]), product], 1)
    hidden = F.linear(joined, torch.cat([first[:, : 2 * c], first[:, -c:]], 1))
    lifted = F.linear(F.linear(x, w["L5.weight"]), first[:, 2 * c : -c])
    return _mlp_tail(w, "mlp_edge", hidden.index_add(0, diagonal, lifted))


def g2n2_packed(w: Weights, index: Index, x: Tensor, pairs: Tensor, mlp: Callable = pair_mlp) -> tuple[Tensor, ...]:
    """Per-pair work on the real pairs only; padding only for the two matrix products."""
    left, right = _projections(w, pairs, 3, 4)
    out = mlp(w, pairs, product_padded(left, right, index), x, index.diagonal)
    return _node_update(w, matvec_padded(out, x, index)), out


def g2n2_looped(w: Weights, index: Index, x: Tensor, pairs: Tensor, mlp: Callable = pair_mlp) -> tuple[Tensor, ...]:
    """No padding at all: the two matrix products run graph by graph."""
    left, right = _projections(w, pairs, 3, 4)
    out = mlp(w, pairs, product_looped(left, right, index), x, index.diagonal)
    return _node_update(w, matvec_looped(out, x, index)), out


def ppgn_dense(w: Weights, index: Index, dense: Tensor) -> tuple[Tensor, ...]:
    """One PPGN block on `[B, C, n, n]`, masked only if sizes differ."""

    def convolve(name: str, tensor: Tensor) -> Tensor:
        return F.conv2d(tensor, w[f"{name}.weight"], w[f"{name}.bias"])

    def mask(tensor: Tensor) -> Tensor:
        return tensor * index.pair_mask[:, None] if index.ragged else tensor

    left, right = map(mask, _routes(w, dense, convolve))
    return (mask(convolve("skip.conv", torch.cat([dense, left @ right], 1))),)


def ppgn_packed(w: Weights, index: Index, pairs: Tensor) -> tuple[Tensor, ...]:
    return _ppgn_on_rows(w, index, pairs, product_padded)


def ppgn_looped(w: Weights, index: Index, pairs: Tensor) -> tuple[Tensor, ...]:
    return _ppgn_on_rows(w, index, pairs, product_looped)


def attention_dense(w: Weights, index: Index, dense: Tensor) -> tuple[Tensor, ...]:
    """The Edge Transformer's attention on `[B, n, n, C]`."""
    return (_attend(w, dense, index.node_mask if index.ragged else None),)


def attention_looped(w: Weights, index: Index, pairs: Tensor) -> tuple[Tensor, ...]:
    return (torch.cat([_attend(w, block[None], None).flatten(0, 2) for block in index.split_pairs(pairs)]),)


def triangle_dense(w: Weights, index: Index, dense: Tensor) -> tuple[Tensor, ...]:
    """The outgoing triangle multiplication on `[B, n, n, C]`."""

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        a, b = (side * index.pair_mask[..., None] if index.ragged else side for side in (a, b))
        return _product(a, b.transpose(1, 2))

    return (_triangle(w, dense, multiply),)


def triangle_packed(w: Weights, index: Index, pairs: Tensor) -> tuple[Tensor, ...]:
    def multiply(a: Tensor, b: Tensor) -> Tensor:
        return index.unpad_pairs(_product(index.pad_pairs(a), index.pad_pairs(b).transpose(1, 2)))

    return (_triangle(w, pairs, multiply),)


def triangle_looped(w: Weights, index: Index, pairs: Tensor) -> tuple[Tensor, ...]:
    return (_triangle(w, pairs, lambda a, b: product_looped(a, b, index, transpose_b=True)),)


def _attend(w: Weights, dense: Tensor, node_mask: Tensor | None) -> Tensor:
    heads = heads_for(dense.shape[3])
    query, key, left, right = (F.linear(dense, w[f"linears.{k}.weight"]).unflatten(3, (heads, -1)) for k in range(4))
    if torch.compiler.is_compiling():  # the compiler fuses this form, and eager mode is faster with the other
        scores = (query[:, :, :, None] * key[:, None]).sum(5)
    else:
        scores = torch.einsum("bilhd,bljhd->biljh", query, key)
    scores = scores * query.shape[4] ** -0.5
    if node_mask is not None:
        scores = scores.masked_fill(~node_mask[:, None, :, None, None], -torch.inf)
    mixed = (scores.softmax(2)[..., None] * left[:, :, :, None] * right[:, None]).sum(2)
    return F.linear(mixed.flatten(3), w["linears.4.weight"])


def _triangle(w: Weights, pairs: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    def norm(name: str, rows: Tensor) -> Tensor:
        return F.layer_norm(rows, rows.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    def gated(side: str, rows: Tensor) -> Tensor:
        return F.linear(rows, w[f"p_{side}.weight"]) * F.linear(normed, w[f"g_{side}.weight"]).sigmoid()

    normed = norm("norm_in", pairs)
    return gated("out", norm("norm_out", multiply(*gated("in", normed).chunk(2, -1))))


def product_padded(a: Tensor, b: Tensor, index: Index) -> Tensor:
    return index.unpad_pairs(_product(index.pad_pairs(a), index.pad_pairs(b)))


def product_looped(a: Tensor, b: Tensor, index: Index, transpose_b: bool = False) -> Tensor:
    lefts, rights = ([block.permute(2, 0, 1).contiguous() for block in index.split_pairs(side)] for side in (a, b))
    rights = [right.mT for right in rights] if transpose_b else rights
    return torch.cat([(left @ right).flatten(1).T for left, right in zip(lefts, rights, strict=True)])


def matvec_padded(pairs: Tensor, x: Tensor, index: Index) -> Tensor:
    """`[N, C·D]`."""
    return index.unpad_nodes(torch.einsum("bijk,bjd->bikd", index.pad_pairs(pairs), index.pad_nodes(x)))


def matvec_looped(pairs: Tensor, x: Tensor, index: Index) -> Tensor:
    graphs = zip(index.split_pairs(pairs), x.split(index.sizes), strict=True)
    return torch.cat([(block.transpose(1, 2) @ nodes).flatten(1) for block, nodes in graphs])


def _ppgn_on_rows(w: Weights, index: Index, pairs: Tensor, multiply: Callable) -> tuple[Tensor, ...]:
    def linear(name: str, rows: Tensor) -> Tensor:
        return F.linear(rows, w[f"{name}.weight"].flatten(1), w[f"{name}.bias"])

    return (linear("skip.conv", torch.cat([pairs, multiply(*_routes(w, pairs, linear), index)], 1)),)


def _routes(w: Weights, pairs: Tensor, apply: Callable[[str, Tensor], Tensor]) -> list[Tensor]:
    """The results of a PPGN block's two MLPs."""
    routes = []
    for name in ("mlp1", "mlp2"):
        route = pairs
        for depth in range(sum(key.startswith(name) for key in w) // 2):
            route = apply(f"{name}.convs.{depth}", route).relu_()
        routes.append(route)
    return routes


def _projections(w: Weights, pairs: Tensor, *numbers: int) -> list[Tensor]:
    return [F.linear(pairs, w[f"L{k}.weight"]) for k in numbers]


def _mlp_tail(w: Weights, name: str, hidden: Tensor) -> Tensor:
    hidden = F.layer_norm(hidden, hidden.shape[-1:], w[f"{name}.1.weight"], w[f"{name}.1.bias"])
    return F.linear(F.gelu(hidden), w[f"{name}.3.weight"])


def _product(a: Tensor, b: Tensor) -> Tensor:
    return (a.permute(0, 3, 1, 2) @ b.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _node_update(w: Weights, mixed: Tensor) -> Tensor:
    return _mlp_tail(w, "mlp_node", F.linear(mixed @ w["agg.weight"].flatten(0, 1), w["mlp_node.0.weight"]))
