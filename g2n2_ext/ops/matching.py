"""GNOME's distance between sets of node embeddings, fused from embeddings to distance."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from g2n2_ext.backends import assignment as backend
from g2n2_ext.backends.assignment import MAX_SIZE
from g2n2_ext.layout import PairLayout

Graphs = PairLayout | Tensor | Sequence[int]


def matching_distance(h1: Tensor, ptr1: Graphs, h2: Tensor, ptr2: Graphs, p: int = 2) -> Tensor:
    """`[B]`, the cost of the cheapest way to turn graph b of one side into graph b of the other.

    Replacing node i by node j costs ‖h1[i] − h2[j]‖ₚ, and deleting a spare node of the larger graph costs its norm.
    A pair whose embeddings are not finite gets a distance that is not finite.

    Args:
        h1, h2: `[N1, D]` and `[N2, D]`, node embeddings, graph after graph. Half types give float32 distances.
        ptr1, ptr2: `[B + 1]`, each graph's first node. With a `PairLayout` instead, nothing waits for a GPU.
        p: 1 or 2.
    """
    return _distances(h1, ptr1, h2, ptr2, p, all_pairs=False)


def matching_cdist(h1: Tensor, ptr1: Graphs, h2: Tensor, ptr2: Graphs, p: int = 2) -> Tensor:
    """`[B1, B2]`, the `matching_distance` from every graph of one side to every graph of the other.

    No cost matrix is kept. Where a gradient is needed, each node's partner is: two bytes per node and opposite graph.
    """
    return _distances(h1, ptr1, h2, ptr2, p, all_pairs=True)


def _offsets(side: int, h: Tensor, graphs: Graphs) -> tuple[Tensor, int]:
    """One side's `ptr` on the embeddings' device, and its largest size."""
    if not isinstance(h, Tensor) or not h.is_floating_point():
        raise TypeError(f"h{side} must be a tensor of floats, not {h.dtype if isinstance(h, Tensor) else type(h)}")
    if isinstance(graphs, PairLayout):
        graphs.check_nodes(f"h{side}", h)
        return graphs.ptr, graphs.max_size
    if h.dim() != 2:
        raise ValueError(f"h{side} must have shape [nodes, channels], not {list(h.shape)}")
    ptr = torch.as_tensor(graphs)
    if ptr.dim() != 1 or not len(ptr) or ptr.is_floating_point() or ptr.is_complex():
        raise ValueError(f"ptr{side} must hold integers in shape [graphs + 1], not {ptr.dtype} in {list(ptr.shape)}")
    host = ptr.to("cpu", torch.int64)
    smallest, largest = map(int, host.diff().aminmax()) if len(host) > 1 else (0, 0)
    if host[0] != 0 or host[-1] != len(h) or smallest < 0:
        raise ValueError(f"ptr{side} must start at 0, never decrease, and end at the {len(h)} rows of h{side}")
    if largest > MAX_SIZE:
        raise ValueError(f"ptr{side}: a graph has {largest:,} nodes; the limit is {MAX_SIZE:,}")
    return ptr.to(h.device, torch.int64), largest


def _distances(h1: Tensor, graphs1: Graphs, h2: Tensor, graphs2: Graphs, p: int, all_pairs: bool) -> Tensor:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p!r}")
    (ptr1, size1), (ptr2, size2) = _offsets(1, h1, graphs1), _offsets(2, h2, graphs2)
    if h1.shape[1] != h2.shape[1]:
        raise ValueError(f"h1 has {h1.shape[1]} channels, but h2 has {h2.shape[1]}")
    if h1.device != h2.device:
        raise ValueError(f"h1 is on {h1.device}, but h2 is on {h2.device}")
    if not all_pairs and ptr1.shape[0] != ptr2.shape[0]:
        raise ValueError(
            f"ptr1 has {len(ptr1) - 1} graphs, but ptr2 has {len(ptr2) - 1}; matching_cdist takes all pairs"
        )
    dtype = torch.float64 if torch.float64 in (h1.dtype, h2.dtype) else torch.float32
    keep = torch.is_grad_enabled() and (h1.requires_grad or h2.requires_grad)
    return _match_op(h1.to(dtype), ptr1, size1, h2.to(dtype), ptr2, size2, int(p), all_pairs, keep)[0]


def _empty_results(
    h1: Tensor, ptr1: Tensor, size1: int, h2: Tensor, ptr2: Tensor, size2: int, p: int, all_pairs: bool, keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Distances, and with `keep` each side's partners `[N, graphs met]`: a node of the other graph, or -1."""
    count1, count2 = ptr1.shape[0] - 1, ptr2.shape[0] - 1
    met1, met2 = (0, 0) if not keep else (count2, count1) if all_pairs else (1, 1)
    return (
        h1.new_empty((count1, count2) if all_pairs else (count1,)),
        h1.new_full((h1.shape[0], met1), -1, dtype=torch.int16),
        h2.new_full((h2.shape[0], met2), -1, dtype=torch.int16),
    )


def _match(
    h1: Tensor, ptr1: Tensor, size1: int, h2: Tensor, ptr2: Tensor, size2: int, p: int, all_pairs: bool, keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    distances, partners1, partners2 = _empty_results(h1, ptr1, size1, h2, ptr2, size2, p, all_pairs, keep)
    left, right = (h1, ptr1, size1, partners1 if keep else None), (h2, ptr2, size2, partners2 if keep else None)
    backend.match(left, right, p, distances)
    return distances, partners1, partners2


def _gradient(
    upstream: Tensor, h: Tensor, ptr: Tensor, partners: Tensor, others: Tensor, other_ptr: Tensor, p: int
) -> Tensor:
    return backend.match_gradient(upstream, (h, ptr, MAX_SIZE, partners), (others, other_ptr, MAX_SIZE, None), p)


def _reference_gradient(
    upstream: Tensor, h: Tensor, ptr: Tensor, partners: Tensor, others: Tensor, other_ptr: Tensor, p: int
) -> Tensor:
    """`_gradient` in plain PyTorch, which can be differentiated again."""
    graph = torch.searchsorted(ptr[1:], torch.arange(h.shape[0], device=h.device), right=True)  # B for spare nodes
    if upstream.dim() == 1:
        upstream, first = upstream[:, None], other_ptr[graph, None]
    else:
        first = other_ptr[:-1]
    weight = torch.nn.functional.pad(upstream, (0, 0, 0, 1))[graph, :, None]  # [N, graphs met, 1]
    targets = torch.nn.functional.pad(others, (0, 0, 0, 1))[torch.where(partners < 0, -1, first + partners)]
    difference = torch.where((graph < ptr.shape[0] - 1)[:, None, None], h[:, None] - targets, 0)
    if p == 1:
        return (weight * difference.sign()).sum(1)
    squares = difference.square().sum(-1, keepdim=True)
    return (weight * difference * torch.where(squares == 0, torch.inf, squares).rsqrt()).sum(1)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
    h1, ptr1, _, h2, ptr2, _, ctx.p, _, keep = inputs
    if not keep:
        raise ValueError("a gradient needs the partners: pass keep=True")
    ctx.save_for_backward(h1, ptr1, output[1], h2, ptr2, output[2])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    h1, ptr1, partners1, h2, ptr2, partners2 = ctx.saved_tensors
    gradient = _reference_gradient if torch.is_grad_enabled() else _gradient_op
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if upstream is not None and ctx.needs_input_grad[0]:
        grads[0] = gradient(upstream, h1, ptr1, partners1, h2, ptr2, ctx.p)
    if upstream is not None and ctx.needs_input_grad[3]:
        grads[3] = gradient(upstream.t(), h2, ptr2, partners2, h1, ptr1, ctx.p)
    return tuple(grads)


_library = torch.library.Library("g2n2_ext", "FRAGMENT")
_library.define(
    "matching(Tensor h1, Tensor ptr1, SymInt size1, Tensor h2, Tensor ptr2, SymInt size2, int p, bool all_pairs,"
    " bool keep) -> (Tensor, Tensor, Tensor)"
)
_library.define(
    "matching_gradient(Tensor upstream, Tensor h, Tensor ptr, Tensor partners, Tensor others, Tensor other_ptr, int p)"
    " -> Tensor"
)
_library.impl("matching", _match, "CompositeExplicitAutograd")
_library.impl("matching_gradient", _gradient, "CompositeExplicitAutograd")
torch.library.register_fake("g2n2_ext::matching", _empty_results, lib=_library)
torch.library.register_fake("g2n2_ext::matching_gradient", lambda _, h, *rest: h.new_empty(h.shape), lib=_library)
torch.library.register_autograd("g2n2_ext::matching", _backward, setup_context=_save, lib=_library)
_match_op = torch.ops.g2n2_ext.matching.default
_gradient_op = torch.ops.g2n2_ext.matching_gradient.default
