"""The float32 and float64 vector kernels of csrc/cpu/pairs. This side allocates the results and passes addresses."""

import torch
from torch import Tensor

from g2n2_ext.backends.buffers import new_result
from g2n2_ext.backends.contract import NORM_EPS, UpdateWeights
from g2n2_ext.backends.from_parts import Saved
from g2n2_ext.layout import PairLayout
from g2n2_ext.native import C, addresses

_REDUCTIONS = {"sum": 0, "mean": 1, "max": 2}
_BUILDS = {torch.float32: C.float32, torch.float64: C.float64}


def _batch(layout: PairLayout) -> tuple[int, ...]:
    indices = addresses(torch.int64, layout.ptr, layout.pair_ptr, layout.diagonal)
    return *indices, layout.ptr.numel() - 1, layout.batch.numel(), layout.source.numel(), torch.get_num_threads()


def _update_shape(rows: Tensor, weights: UpdateWeights, of_pairs: bool) -> tuple[int, ...]:
    outputs, hidden = weights.output.shape
    lift = (0, 0) if weights.lift is None else weights.lift.shape
    terms = (weights.hadamard_left is not None, weights.product_left is not None, weights.lift is not None)
    return rows.shape[1], hidden, outputs, *lift, of_pairs, *terms


def _width(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.shape[1]


class CpuKernels:
    """`contract.Kernels`, and those of the CPU-only ops, on a value of `native.INSTRUCTION_SETS`."""

    def __init__(self, isa: int) -> None:
        self.isa = isa

    def _run(self, kernel: str, layout: PairLayout, tensors: tuple, *options: int) -> None:
        """Call a kernel that takes tensors of one dtype, then numbers."""
        dtype = tensors[0].dtype
        getattr(_BUILDS[dtype], kernel)(self.isa, _batch(layout), *addresses(dtype, *tensors), *options)

    def matmul(self, a: Tensor, b: Tensor, layout: PairLayout, transpose_a: bool, transpose_b: bool) -> Tensor:
        out = new_result(a, *a.shape)
        self._run("matmul", layout, (a, b, out), a.shape[1], transpose_a, transpose_b)
        return out

    def matvec(self, pairs: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
        out = new_result(x, x.shape[0], pairs.shape[1], x.shape[1])
        self._run("matvec", layout, (pairs, x, out), *out.shape[1:])
        return out

    def matvec_grad_pairs(self, grad: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
        out = new_result(x, layout.num_pairs, grad.shape[1])
        self._run("matvec_grad_pairs", layout, (grad, x, out), *grad.shape[1:])
        return out

    def matvec_grad_x(self, grad: Tensor, pairs: Tensor, layout: PairLayout) -> Tensor:
        out = new_result(grad, grad.shape[0], grad.shape[2])
        self._run("matvec_grad_x", layout, (grad, pairs, out), *grad.shape[1:])
        return out

    def swap_axes(self, blocks: Tensor, layout: PairLayout) -> Tensor:
        """`[B, R, S]` to a contiguous `[B, S, R]`."""
        graphs, rows, columns = blocks.shape
        out = new_result(blocks, graphs, columns, rows)
        self._run("swap_axes", layout, (blocks, out), rows, columns)
        return out

    def transpose_pairs(self, pairs: Tensor, layout: PairLayout) -> Tensor:
        out = new_result(pairs, *pairs.shape)
        self._run("transpose_pairs", layout, (pairs, out), pairs.shape[1])
        return out

    def distances(self, pos: Tensor, layout: PairLayout) -> Tensor:
        out = new_result(pos, layout.num_pairs, 1)
        self._run("distances", layout, (pos, out), pos.shape[1])
        return out

    def distances_backward(self, grad: Tensor, distances: Tensor, pos: Tensor, layout: PairLayout) -> Tensor:
        out = torch.empty_like(pos)
        self._run("distances_backward", layout, (grad, distances, pos, out), pos.shape[1])
        return out

    def activate(self, features: Tensor, grad: Tensor | None, layout: PairLayout) -> Tensor:
        """The GELU, or given its gradient, that of `features`."""
        out = new_result(features, *features.shape)
        self._run("activate", layout, (features, grad, out), features.numel())
        return out

    def pool(self, rows: Tensor, layout: PairLayout, of_pairs: bool, reduce: str) -> Tensor:
        width = rows.shape[1]
        out = rows.new_empty((layout.num_nodes, 2 * width) if of_pairs else (layout.num_graphs, width))
        self._run("pool", layout, (rows, out), width, of_pairs, _REDUCTIONS[reduce])
        return out

    def pool_backward(
        self, grad: Tensor, rows: Tensor, pooled: Tensor, layout: PairLayout, of_pairs: bool, reduce: str
    ) -> Tensor:
        out = new_result(rows, *rows.shape)
        self._run("pool_backward", layout, (grad, rows, pooled, out), rows.shape[1], of_pairs, _REDUCTIONS[reduce])
        return out

    def update(
        self, rows: Tensor, x: Tensor | None, weights: UpdateWeights, saved: Saved, layout: PairLayout, of_pairs: bool
    ) -> Tensor:
        out, keep = new_result(rows, rows.shape[0], weights.output.shape[0]), saved.hidden.shape[0] > 0
        at = addresses(rows.dtype, rows, x, out, *weights, *(saved if keep else (None,) * 3))
        shape = _update_shape(rows, weights, of_pairs)
        _BUILDS[rows.dtype].update(
            self.isa, _batch(layout), shape, *at[:2], at[3:12], (*at[12:], keep), at[2], NORM_EPS
        )
        return out

    def update_backward(
        self,
        grad: Tensor,
        rows: Tensor,
        x: Tensor | None,
        weights: UpdateWeights,
        saved: Saved,
        layout: PairLayout,
        of_pairs: bool,
    ) -> tuple[Tensor, Tensor | None, UpdateWeights]:
        if saved.hidden.shape[0] != rows.shape[0]:
            raise ValueError("the update kept nothing for a backward pass")
        dtype, shape = rows.dtype, _update_shape(rows, weights, of_pairs)
        grad_rows, grad_x = new_result(rows, *rows.shape), None if x is None else torch.empty_like(x)
        grad_weights = UpdateWeights._make([None if weight is None else torch.empty_like(weight) for weight in weights])
        inputs = *addresses(dtype, grad, rows, x), addresses(dtype, *weights), (*addresses(dtype, *saved), True)
        outputs = *addresses(dtype, grad_rows, grad_x), addresses(dtype, *grad_weights)
        _BUILDS[dtype].update_backward(self.isa, _batch(layout), shape, *inputs, *outputs)
        return grad_rows, grad_x, grad_weights

    def aggregate(self, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout) -> Tensor:
        out = new_result(x, x.shape[0], weight.shape[2])
        self._run("aggregate", layout, (pairs, x, weight, out), *weight.shape)
        return out

    def aggregate_backward(
        self, grad: Tensor, grad_pairs: Tensor | None, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout
    ) -> tuple[Tensor, Tensor, Tensor]:
        grads = new_result(pairs, *pairs.shape), torch.empty_like(x), new_result(weight, *weight.shape)
        self._run("aggregate_backward", layout, (grad, grad_pairs, pairs, x, weight, *grads), *weight.shape)
        return grads

    def linear(
        self, first: Tensor, second: Tensor | None, weight: Tensor, bias: Tensor, layout: PairLayout, relu: bool
    ) -> Tensor:
        outputs = bias.shape[0]
        out = new_result(first, first.shape[0], outputs)
        self._run("linear", layout, (first, second, weight, bias, out), first.shape[1], _width(second), outputs, relu)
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
        grad_second, outputs = None if second is None else new_result(second, *second.shape), grad.shape[1]
        grads = new_result(first, *first.shape), grad_second, torch.empty_like(weight), weight.new_empty(outputs)
        tensors = grad, first, second, weight, activated, *grads
        self._run("linear_backward", layout, tensors, first.shape[1], _width(second), outputs)
        return grads
