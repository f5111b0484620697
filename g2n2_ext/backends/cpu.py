"""The float32 and float64 vector kernels of csrc/cpu/pairs. This side allocates the results; see csrc/pairs.h."""

from typing import Any

import torch
from torch import Tensor

from g2n2_ext.backends.contract import NORM_EPS, G2N2Weights, PPGNWeights, TriangleWeights, UpdateWeights
from g2n2_ext.backends.dropout import threshold_and_gain
from g2n2_ext.layout import PairLayout
from g2n2_ext.native import C

_REDUCTIONS = {"sum": 0, "mean": 1, "max": 2}
_BUILDS = {torch.float32: C.float32, torch.float64: C.float64}


def _aligned(rows: int) -> int:
    """The rows of each part of a saved buffer or a workspace."""
    return (rows + 15) // 16 * 16


def _update_shape(rows: Tensor, weights: UpdateWeights, of_pairs: bool) -> tuple[int, ...]:
    outputs, hidden = weights.output.shape
    lifted, node_channels = (0, 0) if weights.lift is None else weights.lift.shape
    has_hadamard, has_product = weights.hadamard_left is not None, weights.product_left is not None
    return rows.shape[1], hidden, outputs, lifted, node_channels, of_pairs, has_hadamard, has_product, lifted > 0


def _g2n2_shape(pairs: Tensor, weights: G2N2Weights) -> tuple[int, ...]:
    outputs, hidden = weights.output.shape
    lifted, node_channels = weights.lift.shape
    node_outputs, node_hidden = weights.node_output.shape
    return pairs.shape[1], hidden, outputs, lifted, node_channels, node_hidden, node_outputs


def _width(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.shape[1]


def _gradient_of(tensor: Tensor | None) -> Any:
    return None if tensor is None else torch.empty_like(tensor)


class CpuKernels:
    """`contract.Kernels`, and those of the CPU-only ops, on a value of `native.INSTRUCTION_SETS`."""

    def __init__(self, isa: int) -> None:
        self.isa = isa

    def _run(self, kernel: str, dtype: torch.dtype, layout: PairLayout, *arguments: Any) -> None:
        ptr, diagonal = layout.ptr, layout.diagonal
        graphs, nodes, pairs = ptr.numel() - 1, diagonal.numel(), layout.source.numel()
        batch = ptr, layout.pair_ptr, diagonal, graphs, nodes, pairs, torch.get_num_threads()
        getattr(_BUILDS[dtype], kernel)(self.isa, batch, *arguments)

    def matmul(self, a: Tensor, b: Tensor, layout: PairLayout, transpose_a: bool, transpose_b: bool) -> Tensor:
        out = torch.empty_like(a)
        self._run("matmul", a.dtype, layout, a, b, out, a.shape[1], transpose_a, transpose_b)
        return out

    def matvec(self, pairs: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
        channels, (nodes, node_channels) = pairs.shape[1], x.shape
        out = x.new_empty(nodes, channels, node_channels)
        self._run("matvec", x.dtype, layout, pairs, x, out, channels, node_channels)
        return out

    def matvec_grad_pairs(self, grad: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
        _, channels, node_channels = grad.shape
        out = grad.new_empty(layout.num_pairs, channels)
        self._run("matvec_grad_pairs", grad.dtype, layout, grad, x, out, channels, node_channels)
        return out

    def matvec_grad_x(self, grad: Tensor, pairs: Tensor, layout: PairLayout) -> Tensor:
        nodes, channels, node_channels = grad.shape
        out = grad.new_empty(nodes, node_channels)
        self._run("matvec_grad_x", grad.dtype, layout, grad, pairs, out, channels, node_channels)
        return out

    def swap_axes(self, blocks: Tensor, layout: PairLayout) -> Tensor:
        """`[B, R, S]` to a contiguous `[B, S, R]`."""
        graphs, rows, columns = blocks.shape
        out = blocks.new_empty(graphs, columns, rows)
        self._run("swap_axes", blocks.dtype, layout, blocks, out, rows, columns)
        return out

    def transpose_pairs(self, pairs: Tensor, layout: PairLayout) -> Tensor:
        out = torch.empty_like(pairs)
        self._run("transpose_pairs", pairs.dtype, layout, pairs, out, pairs.shape[1])
        return out

    def distances(self, pos: Tensor, layout: PairLayout) -> Tensor:
        out = pos.new_empty(layout.num_pairs, 1)
        self._run("distances", pos.dtype, layout, pos, out, pos.shape[1])
        return out

    def distances_backward(self, grad: Tensor, distances: Tensor, pos: Tensor, layout: PairLayout) -> Tensor:
        out = torch.empty_like(pos)
        self._run("distances_backward", pos.dtype, layout, grad, distances, pos, out, pos.shape[1])
        return out

    def activate(self, features: Tensor, grad: Tensor | None, layout: PairLayout) -> Tensor:
        """The GELU, or given its gradient, that of `features`."""
        out = torch.empty_like(features)
        self._run("activate", features.dtype, layout, features, grad, out, features.numel())
        return out

    def pool(self, rows: Tensor, layout: PairLayout, of_pairs: bool, reduce: str) -> Tensor:
        width = rows.shape[1]
        out = rows.new_empty(layout.num_nodes, 2 * width) if of_pairs else rows.new_empty(layout.num_graphs, width)
        self._run("pool", rows.dtype, layout, rows, out, width, of_pairs, _REDUCTIONS[reduce])
        return out

    def pool_backward(
        self, grad: Tensor, rows: Tensor, pooled: Tensor, layout: PairLayout, of_pairs: bool, reduce: str
    ) -> Tensor:
        out, width = torch.empty_like(rows), rows.shape[1]
        self._run("pool_backward", rows.dtype, layout, grad, rows, pooled, out, width, of_pairs, _REDUCTIONS[reduce])
        return out

    def aggregate(self, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout) -> Tensor:
        out = x.new_empty(x.shape[0], weight.shape[2])
        self._run("aggregate", x.dtype, layout, pairs, x, weight, out, *weight.shape)
        return out

    def aggregate_backward(
        self, grad: Tensor, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout
    ) -> tuple[Tensor, Tensor, Tensor]:
        grads, added = (torch.empty_like(pairs), torch.empty_like(x), torch.empty_like(weight)), None
        self._run("aggregate_backward", x.dtype, layout, grad, added, pairs, x, weight, *grads, *weight.shape)
        return grads

    def linear(
        self, first: Tensor, second: Tensor | None, weight: Tensor, bias: Tensor, layout: PairLayout, relu: bool
    ) -> Tensor:
        widths = first.shape[1], _width(second), weight.shape[0]
        out = first.new_empty(first.shape[0], weight.shape[0])
        self._run("linear", first.dtype, layout, first, second, weight, bias, out, *widths, relu)
        return out

    def linear_backward(
        self,
        grad: Tensor,
        first: Tensor,
        second: Tensor | None,
        weight: Tensor,
        activated: Tensor | None,
        layout: PairLayout,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        widths = first.shape[1], _width(second), weight.shape[0]
        grad_bias = weight.new_empty(weight.shape[0])
        grads = torch.empty_like(first), _gradient_of(second), torch.empty_like(weight), grad_bias
        self._run("linear_backward", first.dtype, layout, grad, first, second, weight, activated, *grads, *widths)
        return grads

    def update_saved_size(self, rows: Tensor, x: Tensor | None, weights: UpdateWeights, layout: PairLayout) -> int:
        product = 0 if weights.product_left is None else rows.shape[1]
        return _aligned(rows.shape[0]) * (weights.hidden.shape[0] + 1 + product)

    def update(
        self, rows: Tensor, x: Tensor | None, weights: UpdateWeights, layout: PairLayout, of_pairs: bool, keep: bool
    ) -> tuple[Tensor, Tensor]:
        out, shape = rows.new_empty(rows.shape[0], weights.output.shape[0]), _update_shape(rows, weights, of_pairs)
        saved = rows.new_empty(self.update_saved_size(rows, x, weights, layout) if keep else 0)
        self._run("update", rows.dtype, layout, shape, rows, x, weights, saved if keep else None, out, NORM_EPS)
        return out, saved

    def update_backward(
        self,
        grad: Tensor,
        rows: Tensor,
        x: Tensor | None,
        weights: UpdateWeights,
        saved: Tensor,
        layout: PairLayout,
        of_pairs: bool,
    ) -> tuple[Tensor, Tensor | None, UpdateWeights]:
        grads = torch.empty_like(rows), _gradient_of(x), UpdateWeights(*map(_gradient_of, weights))
        shape = _update_shape(rows, weights, of_pairs)
        self._run("update_backward", rows.dtype, layout, shape, grad, rows, x, weights, saved, *grads)
        return grads

    def g2n2_layer_saved_size(self, x: Tensor, pairs: Tensor, weights: G2N2Weights, layout: PairLayout) -> int:
        """What the two updates save, and the messages between them."""
        (rows, channels), (nodes, node_channels) = pairs.shape, x.shape
        per_pair, per_node = weights.hidden.shape[0] + 1 + channels, weights.node_hidden.shape[0] + 1 + node_channels
        return _aligned(rows) * per_pair + _aligned(nodes) * per_node

    def g2n2_layer(
        self, x: Tensor, pairs: Tensor, weights: G2N2Weights, layout: PairLayout, keep: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        new_x = x.new_empty(x.shape[0], weights.node_output.shape[0])
        new_pairs = pairs.new_empty(pairs.shape[0], weights.output.shape[0])
        saved = pairs.new_empty(self.g2n2_layer_saved_size(x, pairs, weights, layout) if keep else 0)
        kept, workspace = (saved, None) if keep else (None, torch.empty_like(x))
        shape = _g2n2_shape(pairs, weights)
        self._run("g2n2_layer", x.dtype, layout, shape, x, pairs, weights, new_x, new_pairs, kept, workspace, NORM_EPS)
        return new_x, new_pairs, saved

    def g2n2_layer_backward(
        self,
        grad_x: Tensor | None,
        grad_pairs: Tensor | None,
        x: Tensor,
        pairs: Tensor,
        weights: G2N2Weights,
        new_pairs: Tensor,
        saved: Tensor,
        layout: PairLayout,
    ) -> tuple[Tensor, Tensor, G2N2Weights]:
        if grad_x is None:  # the kernel skips the node side if its weights have no gradients to fill
            on_pairs = dict(zip(UpdateWeights._fields, map(_gradient_of, weights.on_pairs), strict=True))
            grad_weights, workspace = G2N2Weights(*map(on_pairs.get, G2N2Weights._fields)), None  # type: ignore[arg-type]
        else:  # the workspace holds the gradients of the new pairs and of the messages
            (rows, outputs), (nodes, node_channels) = new_pairs.shape, x.shape
            grad_weights = G2N2Weights(*map(torch.empty_like, weights))
            workspace = x.new_empty(_aligned(rows) * outputs + _aligned(nodes) * node_channels)
        grads, shape = (torch.empty_like(x), torch.empty_like(pairs), grad_weights), _g2n2_shape(pairs, weights)
        given = grad_x, grad_pairs, x, pairs, weights, new_pairs, saved
        self._run("g2n2_layer_backward", x.dtype, layout, shape, *given, *grads, workspace)
        return grads

    def ppgn_layer_saved_size(self, pairs: Tensor, weights: PPGNWeights, layout: PairLayout) -> int:
        """The hidden values and the result of each MLP, and their product."""
        return 5 * _aligned(pairs.shape[0]) * weights.skip_bias.shape[0]

    def ppgn_layer(self, pairs: Tensor, weights: PPGNWeights, layout: PairLayout, keep: bool) -> tuple[Tensor, Tensor]:
        (rows, channels), outputs = pairs.shape, weights.skip_bias.shape[0]
        out = pairs.new_empty(rows, outputs)
        saved = pairs.new_empty(self.ppgn_layer_saved_size(pairs, weights, layout) if keep else 0)
        kept, workspace = (saved, None) if keep else (None, pairs.new_empty(2 * _aligned(rows) * outputs))
        self._run("ppgn_layer", pairs.dtype, layout, pairs, weights, out, kept, workspace, channels, outputs)
        return out, saved

    def ppgn_layer_backward(
        self, grad: Tensor, pairs: Tensor, weights: PPGNWeights, saved: Tensor, layout: PairLayout
    ) -> tuple[Tensor, PPGNWeights]:
        (rows, channels), outputs = pairs.shape, grad.shape[1]
        grads = torch.empty_like(pairs), PPGNWeights(*map(torch.empty_like, weights))
        workspace = pairs.new_empty(_aligned(rows) * (2 * outputs + max(channels, outputs)))
        given = grad, pairs, weights, saved
        self._run("ppgn_layer_backward", pairs.dtype, layout, *given, *grads, workspace, channels, outputs)
        return grads

    def attention_saved_size(self, query: Tensor, heads: int) -> int:
        """Two statistics of each softmax."""
        return 2 * query.shape[0] * heads

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        left: Tensor,
        right: Tensor,
        seed: Tensor | None,
        layout: PairLayout,
        heads: int,
        dropout: float,
        keep: bool,
    ) -> tuple[Tensor, Tensor]:
        out, saved = torch.empty_like(query), query.new_empty(self.attention_saved_size(query, heads) if keep else 0)
        shape, inputs = (query.shape[1], heads, *threshold_and_gain(dropout)), (query, key, left, right)
        self._run("attention", query.dtype, layout, shape, inputs, seed, out, saved if keep else None)
        return out, saved

    def attention_backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        left: Tensor,
        right: Tensor,
        seed: Tensor | None,
        out: Tensor,
        saved: Tensor,
        layout: PairLayout,
        heads: int,
        dropout: float,
    ) -> tuple[Tensor, ...]:
        shape, inputs = (query.shape[1], heads, *threshold_and_gain(dropout)), (query, key, left, right)
        grads = tuple(map(torch.empty_like, inputs))
        self._run("attention_backward", query.dtype, layout, shape, inputs, seed, grad, out, saved, grads)
        return grads

    def triangle_saved_size(self, pairs: Tensor) -> int:
        """The two factors and their product."""
        return 3 * pairs.numel()

    def triangle(
        self, pairs: Tensor, weights: TriangleWeights, layout: PairLayout, incoming: bool, keep: bool
    ) -> tuple[Tensor, Tensor]:
        out, saved = torch.empty_like(pairs), pairs.new_empty(self.triangle_saved_size(pairs) if keep else 0)
        kept = saved if keep else None
        self._run("triangle", pairs.dtype, layout, pairs, weights, out, kept, pairs.shape[1], incoming, NORM_EPS)
        return out, saved

    def triangle_backward(
        self, grad: Tensor, pairs: Tensor, weights: TriangleWeights, saved: Tensor, layout: PairLayout, incoming: bool
    ) -> tuple[Tensor, TriangleWeights]:
        grads = torch.empty_like(pairs), TriangleWeights(*map(torch.empty_like, weights))
        given = grad, pairs, weights, saved
        self._run("triangle_backward", pairs.dtype, layout, *given, *grads, pairs.shape[1], incoming, NORM_EPS)
        return grads
