"""The per-graph products and reductions in plain PyTorch, which autograd and `torch.func` can differentiate."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from g2n2_ext.backends.dropout import factors
from g2n2_ext.indexing import sum_rows
from g2n2_ext.layout import PairLayout

PADDING_ALLOWED = 3  # padded pairs per real pair, before graphs are grouped by size


def matmul(a: Tensor, b: Tensor, layout: PairLayout, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    formula = f"{'gkic' if transpose_a else 'gikc'},{'gjkc' if transpose_b else 'gkjc'}->gijc"
    return _per_graph(formula, a, b, a.shape[1:], layout, ("pairs", "pairs", "pairs"))


def matvec(pairs: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
    return _per_graph("gijc,gjd->gicd", pairs, x, (pairs.shape[1], x.shape[1]), layout, ("pairs", "nodes", "nodes"))


def matvec_grad_pairs(grad: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
    return _per_graph("gicd,gjd->gijc", grad, x, grad.shape[1:2], layout, ("nodes", "nodes", "pairs"))


def matvec_grad_x(grad: Tensor, pairs: Tensor, layout: PairLayout) -> Tensor:
    # Two short sums round better than one over all (i, c).
    terms = _per_graph("gicd,gijc->gjid", grad, pairs, grad.shape[2:], layout, ("nodes", "pairs", "pairs"))
    real = torch.arange(layout.num_pairs, device=layout.device) < layout.pair_ptr[-1]
    return _reduce(terms, layout.source.long(), real, layout.num_nodes, "sum")


def attention(
    query: Tensor,
    key: Tensor,
    left: Tensor,
    right: Tensor,
    seed: Tensor | None,
    layout: PairLayout,
    heads: int,
    dropout: float,
) -> Tensor:
    """It holds n³ numbers for each channel. Half types are computed in float32."""
    dtype, channels = torch.promote_types(query.dtype, torch.float32), query.shape[1]
    inputs = [F.pad(pairs.to(dtype), (0, 0, 0, 1)) for pairs in (query, key, left, right)]
    out = torch.zeros_like(inputs[0])
    for places in _padded_groups(layout):
        rows = places["pairs"]
        q, k, of_left, of_right = (
            pairs.index_select(0, rows.flatten()).view(*rows.shape, heads, channels // heads) for pairs in inputs
        )
        scores = (q[:, :, :, None] * k[:, None]).sum(5) * (channels // heads) ** -0.5  # [G, i, l, j, heads]
        is_padding = (places["nodes"] == layout.num_nodes)[:, None, :, None, None]
        weights = scores.masked_fill(is_padding, torch.finfo(dtype).min).softmax(2)
        if seed is not None:
            weights = weights * factors(rows, heads, dropout, seed.to(dtype))
        mixed = (weights[..., None] * of_left[:, :, :, None] * of_right[:, None]).sum(2)
        out = out.index_copy(0, rows.flatten(), mixed.reshape(rows.numel(), channels))
    return out[:-1].to(query.dtype)


def pool(rows: Tensor, layout: PairLayout, of_pairs: bool, reduce: str) -> Tensor:
    row = torch.arange(rows.shape[0], device=rows.device)
    if not of_pairs:
        return _reduce(rows, layout.batch, row < layout.ptr[-1], layout.num_graphs, reduce)
    source = layout.source.long()
    off_diagonal = (row != layout.diagonal[source]) & (row < layout.pair_ptr[-1])
    diagonal = layout.mask_nodes(rows.index_select(0, layout.diagonal))
    return torch.cat([diagonal, _reduce(rows, source, off_diagonal, layout.num_nodes, reduce)], 1)


def _reduce(rows: Tensor, segment: Tensor, included: Tensor, segments: int, reduce: str) -> Tensor:
    segment = torch.where(included, segment, segments)  # one more segment takes what is left out
    wide = torch.where(included[:, None], rows, 0).to(torch.promote_types(rows.dtype, torch.float32))
    count = sum_rows(torch.ones_like(segment), segment, segments + 1)[:, None]
    if reduce == "max":
        lowest = wide.new_full((segments + 1, rows.shape[1]), -torch.inf)
        out = torch.where(count > 0, lowest.scatter_reduce(0, segment[:, None].expand_as(wide), wide, "amax"), 0)
    else:
        out = sum_rows(wide, segment, segments + 1) / (count.clamp(min=1) if reduce == "mean" else 1)
    return out[:-1].to(rows.dtype)


def _per_graph(
    formula: str, left: Tensor, right: Tensor, width: tuple[int, ...], layout: PairLayout, units: tuple[str, str, str]
) -> Tensor:
    """An einsum over padded graphs. `units` says whether left, right and the result have a row per node or pair."""
    count = layout.num_pairs if units[2] == "pairs" else layout.num_nodes
    left, right = (F.pad(t, (0, 0) * (t.dim() - 1) + (0, 1)) for t in (left, right))
    out = left.new_zeros(count + 1, *width)
    for places in _padded_groups(layout):
        blocks = [
            t.index_select(0, places[unit].flatten()).view(*places[unit].shape, *t.shape[1:])
            for t, unit in ((left, units[0]), (right, units[1]))
        ]
        rows = places[units[2]].flatten()
        out = out.index_copy(0, rows, torch.einsum(formula, blocks).reshape(len(rows), *width).to(out.dtype))
    return out[:-1]


def _padded_groups(layout: PairLayout) -> Iterator[dict[str, Tensor]]:
    """For graphs of like size, their nodes `[G, n]` and pairs `[G, n, n]`. Padding points one past the last row."""
    sizes = layout.sizes
    groups: list[tuple[Tensor | slice, int]] = [(slice(None), layout.max_size)]
    wasteful = layout.num_graphs * layout.max_size**2 > PADDING_ALLOWED * layout.num_pairs
    if wasteful and not (sizes.is_cuda and torch.cuda.is_current_stream_capturing()):
        size_class = (2 * sizes.clamp(min=1).log2()).ceil()
        groups = [(member := size_class == value, int(sizes[member].max())) for value in size_class.unique()]
    for graphs, size in groups:
        local = torch.arange(size, device=layout.device)
        n = sizes[graphs][:, None]
        real = local < n
        pairs = (layout.pair_ptr[:-1][graphs][:, None] + local * n)[:, :, None] + local
        yield {
            "nodes": torch.where(real, layout.ptr[:-1][graphs][:, None] + local, layout.num_nodes),
            "pairs": torch.where(real[:, :, None] & real[:, None, :], pairs, layout.num_pairs),
        }
