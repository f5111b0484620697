"""The float32 vector kernels of csrc/cpu. This side allocates the results and passes addresses."""

import torch
from torch import Tensor

from g2n2_ext.backends.contract import NORM_EPS, Saved, UpdateWeights
from g2n2_ext.layout import PairLayout
from g2n2_ext.native import C, address

_REDUCTIONS = {"sum": 0, "mean": 1, "max": 2}


def _floats(*tensors: Tensor | None) -> list[int]:
    return [address(tensor, torch.float32) for tensor in tensors]


def _batch(layout: PairLayout) -> tuple[int, ...]:
    indices = [address(tensor, torch.int64) for tensor in (layout.ptr, layout.pair_ptr, layout.diagonal)]
    return *indices, layout.num_graphs, layout.num_nodes, layout.num_pairs, torch.get_num_threads()


def _update_shape(rows: Tensor, weights: UpdateWeights, of_pairs: bool) -> tuple[int, ...]:
    outputs, hidden = weights.output.shape
    lift = (0, 0) if weights.lift is None else weights.lift.shape
    terms = (weights.hadamard_left is not None, weights.product_left is not None, weights.lift is not None)
    return rows.shape[1], hidden, outputs, *lift, of_pairs, *terms


def _saved(saved: Saved) -> tuple[int, ...]:
    return *_floats(*saved), saved.hidden.shape[0] > 0


def _empty_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _width(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.shape[1]


class CpuKernels:
    """`contract.Kernels` on one instruction set, a value of `native.INSTRUCTION_SETS`."""

    def __init__(self, isa: int) -> None:
        self.isa = isa

    def matmul(self, a: Tensor, b: Tensor, layout: PairLayout, transpose_a: bool, transpose_b: bool) -> Tensor:
        out = _empty_like(a)
        C.matmul(self.isa, _batch(layout), *_floats(a, b, out), a.shape[1], transpose_a, transpose_b)
        return out

    def matvec(self, pairs: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
        out = x.new_empty(x.shape[0], pairs.shape[1], x.shape[1])
        C.matvec(self.isa, _batch(layout), *_floats(pairs, x, out), *out.shape[1:])
        return out

    def matvec_grad_pairs(self, grad: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
        out = x.new_empty(layout.num_pairs, grad.shape[1])
        C.matvec_grad_pairs(self.isa, _batch(layout), *_floats(grad, x, out), *grad.shape[1:])
        return out

    def matvec_grad_x(self, grad: Tensor, pairs: Tensor, layout: PairLayout) -> Tensor:
        out = grad.new_empty(grad.shape[0], grad.shape[2])
        C.matvec_grad_x(self.isa, _batch(layout), *_floats(grad, pairs, out), *grad.shape[1:])
        return out

    def swap_axes(self, blocks: Tensor, layout: PairLayout) -> Tensor:
        out = blocks.new_empty(blocks.mT.shape)
        C.swap_axes(self.isa, _batch(layout), *_floats(blocks, out), *blocks.shape[1:])
        return out

    def pool(self, rows: Tensor, layout: PairLayout, of_pairs: bool, reduce: str) -> Tensor:
        width = rows.shape[1]
        out = rows.new_empty((layout.num_nodes, 2 * width) if of_pairs else (layout.num_graphs, width))
        C.pool(self.isa, _batch(layout), *_floats(rows, out), width, of_pairs, _REDUCTIONS[reduce])
        return out

    def pool_backward(
        self, grad: Tensor, rows: Tensor, pooled: Tensor, layout: PairLayout, of_pairs: bool, reduce: str
    ) -> Tensor:
        out = _empty_like(rows)
        addresses = _floats(grad, rows, pooled, out)
        C.pool_backward(self.isa, _batch(layout), *addresses, rows.shape[1], of_pairs, _REDUCTIONS[reduce])
        return out

    def update(
        self, rows: Tensor, x: Tensor | None, weights: UpdateWeights, saved: Saved, layout: PairLayout, of_pairs: bool
    ) -> Tensor:
        out = rows.new_empty(rows.shape[0], weights.output.shape[0])
        inputs = *_floats(rows, x), _floats(*weights), _saved(saved)
        C.update(self.isa, _batch(layout), _update_shape(rows, weights, of_pairs), *inputs, *_floats(out), NORM_EPS)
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
        grad_rows, grad_x = _empty_like(rows), None if x is None else _empty_like(x)
        grad_weights = UpdateWeights._make([None if weight is None else _empty_like(weight) for weight in weights])
        inputs = *_floats(grad, rows, x), _floats(*weights), _saved(saved)
        outputs = *_floats(grad_rows, grad_x), _floats(*grad_weights)
        C.update_backward(self.isa, _batch(layout), _update_shape(rows, weights, of_pairs), *inputs, *outputs)
        return grad_rows, grad_x, grad_weights

    def aggregate(self, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout) -> Tensor:
        out = x.new_empty(x.shape[0], weight.shape[2])
        C.aggregate(self.isa, _batch(layout), *_floats(pairs, x, weight, out), *weight.shape)
        return out

    def aggregate_backward(
        self, grad: Tensor, grad_pairs: Tensor | None, pairs: Tensor, x: Tensor, weight: Tensor, layout: PairLayout
    ) -> tuple[Tensor, Tensor, Tensor]:
        grads = _empty_like(pairs), _empty_like(x), _empty_like(weight)
        addresses = _floats(grad, grad_pairs, pairs, x, weight, *grads)
        C.aggregate_backward(self.isa, _batch(layout), *addresses, *weight.shape)
        return grads

    def linear(
        self, first: Tensor, second: Tensor | None, weight: Tensor, bias: Tensor, layout: PairLayout, relu: bool
    ) -> Tensor:
        out = first.new_empty(first.shape[0], weight.shape[0])
        addresses = _floats(first, second, weight, bias, out)
        C.linear(self.isa, _batch(layout), *addresses, _width(first), _width(second), _width(out), relu)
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
        grad_second = None if second is None else _empty_like(second)
        grads = _empty_like(first), grad_second, _empty_like(weight), weight.new_empty(weight.shape[0])
        addresses = _floats(grad, first, second, weight, activated, *grads)
        C.linear_backward(self.isa, _batch(layout), *addresses, _width(first), _width(second), _width(grad))
        return grads
