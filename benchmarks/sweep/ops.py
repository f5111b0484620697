"""The pair ops and the layout, beside plain PyTorch on the same unpadded inputs. The peers' indices are not timed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import g2n2_ext as ours
from benchmarks.sweep.cells import Cell, Feature
from benchmarks.sweep.tensors import Inputs, function_form
from g2n2_ext.bench import Case, baselines

FEATURES: list[Feature] = []
Setup = Callable[[Inputs], tuple[Sequence[Tensor], dict[str, Callable[..., Any]]]]


def op(setup: Setup, non_smooth: bool = False, **options: Any) -> None:
    """Register the op that `setup` is named after. It gives the inputs, then ours and the peers."""

    def case(cell: Cell) -> Case:
        inputs, functions = setup(given := Inputs(cell))
        return given.case(inputs, {name: function_form(function) for name, function in functions.items()}, non_smooth)

    FEATURES.append(Feature(setup.__name__, "op", case, **options))


non_smooth_op = functools.partial(op, non_smooth=True)


def with_products(given: Inputs, function: Callable[..., Tensor]) -> dict[str, Callable[..., Tensor]]:
    """`function(matmul, matvec, *inputs)` with the padded and with the looped products."""
    products = {
        "padded": (baselines.product_padded, baselines.matvec_padded),
        "looped": (baselines.product_looped, baselines.matvec_looped),
    }
    return {
        name: functools.partial(function, *(functools.partial(product, index=given.index) for product in both))
        for name, both in products.items()
    }


def reduce_segments(rows: Tensor, segment: Tensor, count: int, reduce: str) -> Tensor:
    from torch_geometric.utils import scatter

    return scatter(rows, segment, dim_size=count, reduce=reduce)


def mlp(joined: Tensor, hidden: Tensor, scale: Tensor, shift: Tensor, output: Tensor) -> Tensor:
    return F.linear(F.gelu(F.layer_norm(F.linear(joined, hidden), scale.shape, scale, shift)), output)


def mlp_weights(given: Inputs, joined: int, width: int) -> list[Tensor]:
    return [given.weight(*shape) for shape in ((4 * width, joined), (4 * width,), (4 * width,), (width, 4 * width))]


@op
def pair_matmul(given: Inputs) -> Any:
    peers = with_products(given, lambda matmul, _, a, b: matmul(a, b))
    return [given.pairs(), given.pairs()], {"ours": lambda a, b: ours.pair_matmul(a, b, given.layout)} | peers


@op
def pair_matvec(given: Inputs) -> Any:
    peers = with_products(given, lambda _, matvec, pairs, x: matvec(pairs, x).unflatten(1, (given.C, given.D)))
    return [given.pairs(), given.nodes()], {"ours": lambda pairs, x: ours.pair_matvec(pairs, x, given.layout)} | peers


@op
def pair_aggregate(given: Inputs) -> Any:
    peers = with_products(given, lambda _, matvec, pairs, x, weight: matvec(pairs, x) @ weight.flatten(0, 1))
    inputs = [given.pairs(), given.nodes(), given.weight(given.C, given.D, given.D)]
    return inputs, {"ours": lambda *inputs: ours.pair_aggregate(*inputs, given.layout)} | peers


@op
def pair_update(given: Inputs) -> Any:
    """With the Hadamard and product terms. The layers' cells have the third."""

    def fused(pairs: Tensor, *w: Tensor) -> Tensor:
        return ours.pair_update(pairs, given.layout, *w[4:], hadamard=w[:2], product=w[2:4])

    def plain(matmul: Callable, _: Callable, pairs: Tensor, *w: Tensor) -> Tensor:
        p1, p2, p3, p4 = (F.linear(pairs, weight) for weight in w[:4])
        return mlp(torch.cat([pairs, p1 * p2, matmul(p3, p4)], 1), *w[4:])

    weights = [given.weight(given.C, given.C) for _ in range(4)] + mlp_weights(given, 3 * given.C, given.C)
    return [given.pairs(), *weights], {"ours": fused} | with_products(given, plain)


@op
def node_update(given: Inputs) -> Any:
    forms = {"ours": lambda x, *weights: ours.node_update(x, given.layout, *weights), "plain": mlp}
    return [given.nodes(), *mlp_weights(given, given.D, given.D)], forms


@non_smooth_op
def pair_linear(given: Inputs) -> Any:
    forms = {
        "ours": lambda pairs, *weights: ours.pair_linear(pairs, given.layout, *weights, relu=True),
        "plain": lambda *inputs: F.linear(*inputs).relu_(),
    }
    return [given.pairs(), given.weight(given.D, given.C), given.weight(given.D)], forms


@op
def pair_pool(given: Inputs) -> Any:
    layout, index, reduce = given.layout, given.index, ("sum", "mean", "max")[given.cell.seed % 3]
    source, target = layout.pair_nodes()
    segment, count = 2 * layout.batch[source] + (source != target), 2 * layout.num_graphs

    def padded(pairs: Tensor) -> Tensor:
        on = pairs[index.diagonal]
        on, everything = index.pad_nodes(on).sum(1), index.pad_pairs(pairs).sum((1, 2))
        return torch.cat([on, everything - on], 1)

    forms = {
        "ours": lambda pairs: ours.pair_pool(pairs, layout, reduce=reduce),
        "scatter": lambda pairs: reduce_segments(pairs, segment, count, reduce).view(layout.num_graphs, -1),
    }
    return [given.pairs()], forms | ({"padded": padded} if reduce == "sum" else {})


@op
def node_pool(given: Inputs) -> Any:
    layout, reduce = given.layout, ("sum", "mean", "max")[given.cell.seed % 3]
    return [given.nodes()], {
        "ours": lambda x: ours.node_pool(x, layout, reduce),
        "scatter": lambda x: reduce_segments(x, layout.batch, layout.num_graphs, reduce),
    }


def standardised(rows: Tensor, segment: Tensor, count: int) -> Tensor:
    centred = rows - reduce_segments(rows, segment, count, "mean")[segment]
    return centred * (reduce_segments(centred.square(), segment, count, "mean") + 1e-5).rsqrt()[segment]


@op
def pair_norm(given: Inputs) -> Any:
    layout, graph = given.layout, given.layout.batch[given.layout.pair_nodes()[0]]
    return [given.pairs()], {
        "ours": lambda pairs: ours.pair_norm(pairs, layout),
        "scatter": lambda pairs: standardised(pairs, graph, layout.num_graphs),
    }


@op
def node_norm(given: Inputs) -> Any:
    layout = given.layout
    return [given.nodes()], {
        "ours": lambda x: ours.node_norm(x, layout),
        "scatter": lambda x: standardised(x, layout.batch, layout.num_graphs),
    }


@op
def pair_diag(given: Inputs) -> Any:
    def plain(x: Tensor) -> Tensor:
        return x.new_zeros(given.layout.num_pairs, given.C).index_copy_(0, given.index.diagonal, x)

    return [given.nodes(given.C)], {"ours": lambda x: ours.pair_diag(x, given.layout), "plain": plain}


@op
def pair_transpose(given: Inputs) -> Any:
    index = given.index
    return [given.pairs()], {
        "ours": lambda pairs: ours.pair_transpose(pairs, given.layout),
        "padded": lambda pairs: index.unpad_pairs(index.pad_pairs(pairs).transpose(1, 2)).contiguous(),
        "looped": lambda pairs: torch.cat([block.transpose(0, 1).flatten(0, 1) for block in index.split_pairs(pairs)]),
    }


@functools.partial(op, has_widths=False)
def pair_distances(given: Inputs) -> Any:
    def between(pos: Tensor) -> Tensor:
        return torch.cdist(pos, pos, compute_mode="donot_use_mm_for_euclid_dist")  # the other form is not exact

    index = given.index
    return [given.nodes(3)], {
        "ours": lambda pos: ours.pair_distances(pos, given.layout),
        "padded": lambda pos: index.unpad_pairs(between(index.pad_nodes(pos))),
        "looped": lambda pos: torch.cat([between(nodes).view(-1, 1) for nodes in pos.split(index.sizes)]),
    }


@op
def to_pairs(given: Inputs) -> Any:
    """From a PyG batch, so the layout is built in the call, and the peer's padded result is left padded."""
    from torch_geometric.utils import to_dense_adj

    edges, batch, index = given.edge_index(), given.layout.batch, given.index
    source, target = edges

    def dense(attributes: Tensor) -> Tensor:
        adjacency = to_dense_adj(edges, batch, F.pad(attributes, (1, 0), value=1), batch_size=index.graphs)
        identity = torch.eye(index.width, dtype=attributes.dtype).expand(index.graphs, -1, -1)
        return index.unpad_pairs(torch.cat([identity[..., None], adjacency], 3))

    def indexed(attributes: Tensor) -> Tensor:
        sizes = batch.bincount()
        local = torch.arange(len(batch)) - (sizes.cumsum(0) - sizes)[batch]
        diagonal = (sizes.square().cumsum(0) - sizes.square())[batch] + local * (sizes[batch] + 1)
        pairs = attributes.new_zeros(int(sizes.square().sum()), 2 + given.C)
        pairs[diagonal, 0] = 1
        return pairs.index_add_(
            0, diagonal[source] + target - source, F.pad(F.pad(attributes, (1, 0), value=1), (1, 0))
        )

    def checked(attributes: Tensor) -> Tensor:
        return ours.to_pairs(edges, ours.PairLayout.from_batch(batch), attributes)

    return [torch.randn(edges.shape[1], given.C)], {"ours": checked, "unchecked indexing": indexed, "padded": dense}


@functools.partial(op, shapes=("tiny", "usual", "10×usual", "5 nodes", "4096 tiny", "wide", "2000 nodes"))
def to_and_from_dense(given: Inputs) -> Any:
    layout, index = given.layout, given.index
    return [given.pairs()], {
        "ours": lambda pairs: layout.from_dense(2 * layout.to_dense(pairs), channels_last=False),
        "padded": lambda pairs: index.unpad_pairs(2 * index.pad_pairs(pairs)),
    }
