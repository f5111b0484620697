"""GNOME's distance between sets of node embeddings, fused from embeddings to distance."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from g2n2_ext.backends import assignment as backend
from g2n2_ext.backends.assignment import MAX_SIZE, Side
from g2n2_ext.forks import use_one_thread_if_forked
from g2n2_ext.layout import PairLayout
from g2n2_ext.native import are_ordinary
from g2n2_ext.torch_internals import is_transformed

Offsets = PairLayout | Tensor | Sequence[int]
Matched = tuple[Tensor, Tensor, Tensor]  # the distances, and each side's partners


def matching_distance(h1: Tensor, ptr1: Offsets, h2: Tensor, ptr2: Offsets, p: int = 2) -> Tensor:
    """`[B]`, the cost of the cheapest way to turn graph b of one side into graph b of the other.

    Replacing node i by node j costs ‖h1[i] − h2[j]‖ₚ, and deleting a spare node of the larger graph costs its norm.
    A pair whose embeddings are not finite gets a distance that is not finite.

    Args:
        h1, h2: `[N1, D]` and `[N2, D]`, node embeddings, graph after graph. Half types give float32 distances.
        ptr1, ptr2: `[B + 1]`, each graph's first node. With a `PairLayout` instead, nothing waits for a GPU.
        p: 1 or 2.
    """
    return _distances(h1, ptr1, h2, ptr2, p, all_pairs=False)


def matching_cdist(h1: Tensor, ptr1: Offsets, h2: Tensor, ptr2: Offsets, p: int = 2) -> Tensor:
    """`[B1, B2]`, the `matching_distance` from every graph of one side to every graph of the other.

    No cost matrix is kept. Where a gradient is needed, each node's partner is: two bytes per node and opposite graph.
    """
    return _distances(h1, ptr1, h2, ptr2, p, all_pairs=True)


def _distances(h1: Tensor, offsets1: Offsets, h2: Tensor, offsets2: Offsets, p: int, all_pairs: bool) -> Tensor:
    use_one_thread_if_forked()
    _check_p(p)
    (ptr1, size1), (ptr2, size2) = _ptr_and_size(1, h1, offsets1), _ptr_and_size(2, h2, offsets2)
    dtype = torch.float64 if torch.float64 in (h1.dtype, h2.dtype) else torch.float32
    h1, h2, p = h1.to(dtype), h2.to(dtype), int(p)
    if is_transformed():
        # The kernel gives the value and the matching. The same sum in plain PyTorch adds zero, and every derivative.
        distances, partners1, partners2 = _match_op(
            h1.detach(), ptr1, size1, h2.detach(), ptr2, size2, p, all_pairs, keep=True
        )
        cost = _cost_of_matching(Side(h1, ptr1, size1, partners1), Side(h2, ptr2, size2, partners2), p, all_pairs)
        return distances + (cost - cost.detach())
    keep = torch.is_grad_enabled() and (h1.requires_grad or h2.requires_grad)
    match = _match if not keep and not h1.is_meta and are_ordinary((h1, ptr1, h2, ptr2)) else _match_op
    distances, _, _ = match(h1, ptr1, size1, h2, ptr2, size2, p, all_pairs, keep)
    return distances


def _ptr_and_size(side: int, h: Tensor, offsets: Offsets) -> tuple[Tensor, int]:
    """One side's `ptr` on the embeddings' device, and the size of its largest graph."""
    if not isinstance(h, Tensor) or not h.is_floating_point():
        raise TypeError(f"h{side} must be a tensor of floats, not {h.dtype if isinstance(h, Tensor) else type(h)}")
    if isinstance(offsets, PairLayout):
        offsets.check_nodes(f"h{side}", h)
        return offsets.ptr, offsets.max_size
    _check_embeddings(side, h)
    ptr = torch.as_tensor(offsets)
    if ptr.dim() != 1 or not len(ptr) or ptr.is_floating_point() or ptr.is_complex():
        raise ValueError(f"ptr{side} must hold integers in shape [graphs + 1], not {ptr.dtype} in {list(ptr.shape)}")
    host = ptr.to("cpu", torch.int64)
    smallest, largest = map(int, host.diff().aminmax()) if len(host) > 1 else (0, 0)
    if host[0] != 0 or host[-1] != len(h) or smallest < 0:
        raise ValueError(f"ptr{side} must start at 0, never decrease, and end at the {len(h)} rows of h{side}")
    return ptr.to(h.device, torch.int64), largest


def _check_p(p: int) -> None:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p!r}")


def _check_embeddings(side: int, h: Tensor) -> None:
    if h.dim() != 2:
        raise ValueError(f"h{side} must have shape [nodes, channels], not {list(h.shape)}")


def _check_sides(left: Side, right: Side, p: int, all_pairs: bool) -> None:
    """All that the kernels rely on, but for the values in `ptr` and `partners`, which they check themselves."""
    _check_p(p)
    h1, h2 = left.nodes, right.nodes
    for number, side in (1, left), (2, right):
        _check_embeddings(number, side.nodes)
        if side.ptr.dim() != 1 or side.ptr.shape[0] < 1 or side.ptr.dtype != torch.int64:
            raise ValueError(f"ptr{number} must hold int64 in shape [graphs + 1]")
        if side.ptr.device != side.nodes.device:
            raise ValueError(f"h{number} is on {side.nodes.device}, but ptr{number} is on {side.ptr.device}")
        if not 0 <= side.max_size <= MAX_SIZE:
            raise ValueError(f"ptr{number}: a graph has {side.max_size:,} nodes; the limit is {MAX_SIZE:,}")
    if h1.dtype != h2.dtype or h1.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"h1 and h2 must both be float32 or float64, not {h1.dtype} and {h2.dtype}")
    if h1.shape[1] != h2.shape[1]:
        raise ValueError(f"h1 has {h1.shape[1]} channels, but h2 has {h2.shape[1]}")
    if h1.device != h2.device:
        raise ValueError(f"h1 is on {h1.device}, but h2 is on {h2.device}")
    if not all_pairs and left.num_graphs != right.num_graphs:
        raise ValueError(
            f"ptr1 has {left.num_graphs} graphs, but ptr2 has {right.num_graphs}; matching_cdist takes all pairs"
        )


def _empty_results(
    h1: Tensor, ptr1: Tensor, size1: int, h2: Tensor, ptr2: Tensor, size2: int, p: int, all_pairs: bool, keep: bool
) -> Matched:
    """Checks the arguments. Without `keep`, the partners have no columns."""
    left, right = Side(h1, ptr1, size1), Side(h2, ptr2, size2)
    _check_sides(left, right, p, all_pairs)
    met1, met2 = (0, 0) if not keep else (right.num_graphs, left.num_graphs) if all_pairs else (1, 1)
    return (
        h1.new_empty((left.num_graphs, right.num_graphs) if all_pairs else (left.num_graphs,)),
        h1.new_full((h1.shape[0], met1), -1, dtype=torch.int16),
        h2.new_full((h2.shape[0], met2), -1, dtype=torch.int16),
    )


def _match(
    h1: Tensor, ptr1: Tensor, size1: int, h2: Tensor, ptr2: Tensor, size2: int, p: int, all_pairs: bool, keep: bool
) -> Matched:
    distances, partners1, partners2 = _empty_results(h1, ptr1, size1, h2, ptr2, size2, p, all_pairs, keep)
    left, right = Side(h1, ptr1, size1, partners1 if keep else None), Side(h2, ptr2, size2, partners2 if keep else None)
    backend.match(left, right, p, distances)
    return distances, partners1, partners2


def _match_each(info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Matched, tuple[int, int, int]]:
    """The rule for `vmap`: one call for each of its samples."""
    samples = [
        _match_op(*(x if dim is None else x.select(dim, index) for x, dim in zip(arguments, in_dims, strict=True)))
        for index in range(info.batch_size)
    ]
    distances, partners1, partners2 = map(torch.stack, zip(*samples, strict=True))
    return (distances, partners1, partners2), (0, 0, 0)


def _check_gradient_arguments(upstream: Tensor, left: Side, right: Side, p: int) -> None:
    h1, all_pairs = left.nodes, upstream.dim() == 2
    _check_sides(left, right, p, all_pairs)
    assert left.partners is not None
    for name, tensor, dtype, shape in (
        ("upstream", upstream, h1.dtype, (left.num_graphs, right.num_graphs) if all_pairs else (left.num_graphs,)),
        ("partners1", left.partners, torch.int16, (h1.shape[0], right.num_graphs if all_pairs else 1)),
    ):
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device != h1.device:
            raise ValueError(
                f"{name} must be {dtype} on {h1.device} in shape {list(shape)}, "
                f"not {tensor.dtype} on {tensor.device} in {list(tensor.shape)}"
            )


def _empty_gradient(
    upstream: Tensor, h1: Tensor, ptr1: Tensor, partners1: Tensor, h2: Tensor, ptr2: Tensor, p: int
) -> Tensor:
    _check_gradient_arguments(upstream, Side(h1, ptr1, partners=partners1), Side(h2, ptr2), p)
    return h1.new_empty(h1.shape)


def _gradient(
    upstream: Tensor, h1: Tensor, ptr1: Tensor, partners1: Tensor, h2: Tensor, ptr2: Tensor, p: int
) -> Tensor:
    """The gradient of `h1`. Swapping the sides, and transposing `upstream`, gives that of `h2`."""
    left, right = Side(h1, ptr1, partners=partners1), Side(h2, ptr2)
    _check_gradient_arguments(upstream, left, right, p)
    return backend.match_gradient(upstream, left, right, p)


def _graph_of_nodes(side: Side) -> Tensor:
    """`[N]`. The padding nodes of a fixed-capacity layout get B, one past the last graph."""
    return torch.searchsorted(side.ptr[1:], torch.arange(side.nodes.shape[0], device=side.ptr.device), right=True)


def _differences(side: Side, graph: Tensor, other: Side, all_pairs: bool) -> Tensor:
    """`[N, graphs met, D]`: each node less its partner, the node itself if it is deleted, and zero for padding."""
    assert side.partners is not None
    first = other.ptr[:-1] if all_pairs else other.ptr[graph, None]
    targets = F.pad(other.nodes, (0, 0, 0, 1))[torch.where(side.partners < 0, -1, first + side.partners)]
    return torch.where((graph < side.num_graphs)[:, None, None], side.nodes[:, None] - targets, 0)


def _norms(vectors: Tensor, p: int) -> Tensor:
    """Along the last axis. Every derivative is 0 at a vector of zeros, where torch's own second derivative is NaN."""
    if p == 1:
        return vectors.abs().sum(-1)
    squares = vectors.square().sum(-1)
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())


def _cost_of_matching(left: Side, right: Side, p: int, all_pairs: bool) -> Tensor:
    """The distances in plain PyTorch, given the partners."""

    def per_graph(side: Side, graph: Tensor, costs: Tensor) -> Tensor:
        return costs.new_zeros(side.num_graphs + 1, costs.shape[1]).index_put((graph,), costs, accumulate=True)[:-1]

    assert right.partners is not None
    graph1, graph2 = _graph_of_nodes(left), _graph_of_nodes(right)
    of_left = per_graph(left, graph1, _norms(_differences(left, graph1, right, all_pairs), p))
    real_nodes = torch.where((graph2 < right.num_graphs)[:, None], right.nodes, 0)
    deletions = per_graph(right, graph2, torch.where(right.partners < 0, _norms(real_nodes, p)[:, None], 0))
    return of_left + deletions.T if all_pairs else (of_left + deletions).squeeze(1)


def _reference_gradient(
    upstream: Tensor, h1: Tensor, ptr1: Tensor, partners1: Tensor, h2: Tensor, ptr2: Tensor, p: int
) -> Tensor:
    """`_gradient` in plain PyTorch, which can be differentiated again."""
    left, all_pairs = Side(h1, ptr1, partners=partners1), upstream.dim() == 2
    graph = _graph_of_nodes(left)
    differences = _differences(left, graph, Side(h2, ptr2), all_pairs)
    weights = F.pad(upstream if all_pairs else upstream.unsqueeze(1), (0, 0, 0, 1))[graph].unsqueeze(2)
    if p == 1:
        return (weights * differences.sign()).sum(1)
    norms = _norms(differences, p).unsqueeze(2)
    return (weights * differences / torch.where(norms == 0, torch.inf, norms)).sum(1)


def _save(ctx: Any, inputs: tuple, output: Matched) -> None:
    h1, ptr1, ctx.size1, h2, ptr2, ctx.size2, ctx.p, ctx.all_pairs, ctx.has_partners = inputs
    _, partners1, partners2 = output
    ctx.save_for_backward(h1, ptr1, partners1, h2, ptr2, partners2)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, _partners1: None, _partners2: None) -> tuple[Tensor | None, ...]:
    h1, ptr1, partners1, h2, ptr2, partners2 = ctx.saved_tensors
    needs_h1, _, _, needs_h2, *_ = ctx.needs_input_grad
    if not ctx.has_partners:  # the call was traced where no gradient was needed
        _, partners1, partners2 = _match_op(
            h1.detach(), ptr1, ctx.size1, h2.detach(), ptr2, ctx.size2, ctx.p, ctx.all_pairs, keep=True
        )
    gradient = _reference_gradient if torch.is_grad_enabled() or is_transformed() else _gradient_op
    grad_h1 = grad_h2 = None
    if upstream is not None and needs_h1:
        grad_h1 = gradient(upstream, h1, ptr1, partners1, h2, ptr2, ctx.p)
    if upstream is not None and needs_h2:
        grad_h2 = gradient(upstream.t(), h2, ptr2, partners2, h1, ptr1, ctx.p)
    return grad_h1, None, None, grad_h2, None, None, None, None, None


_library = torch.library.Library("g2n2_ext", "FRAGMENT")
_library.define(
    "matching(Tensor h1, Tensor ptr1, SymInt size1, Tensor h2, Tensor ptr2, SymInt size2, int p, bool all_pairs,"
    " bool keep) -> (Tensor distances, Tensor partners1, Tensor partners2)"
)
_library.impl("matching", _match, "CompositeExplicitAutograd")
_match_op = torch.ops.g2n2_ext.matching.default
torch.library.register_fake(_match_op, _empty_results, lib=_library)
torch.library.register_vmap(_match_op, _match_each, lib=_library)
torch.library.register_autograd(_match_op, _backward, setup_context=_save, lib=_library)

_library.define(
    "matching_gradient(Tensor upstream, Tensor h1, Tensor ptr1, Tensor partners1, Tensor h2, Tensor ptr2, int p)"
    " -> Tensor"
)
_library.impl("matching_gradient", _gradient, "CompositeExplicitAutograd")
_gradient_op = torch.ops.g2n2_ext.matching_gradient.default
torch.library.register_fake(_gradient_op, _empty_gradient, lib=_library)
