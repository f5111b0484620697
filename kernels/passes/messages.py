"""Products of pair features with node features.

In a graph, pair features are a matrix `[n, n·C]`, and a tensor `[N, C, D]` is a stack `[n·C, D]`. Their product is
`[n, D]`, and its two gradients are products of the other two. That family serves `pair_matvec`, whose pairs are read
transposed, and the aggregation, whose stack is x W.
"""

from typing import Any, NamedTuple

from g2n2_ext.kernels.jobs.linear import Output, add_linear
from g2n2_ext.kernels.jobs.matrices import Matrix
from g2n2_ext.kernels.jobs.products import Extent, GraphAxis, GraphMatrix, Product, add_product
from g2n2_ext.kernels.jobs.sums import add_finish, add_sums
from g2n2_ext.kernels.jobs.weights import Axis, Weight
from g2n2_ext.kernels.launching.plan import Launch, Plan
from g2n2_ext.kernels.launching.symbols import Symbol, ceil_div
from g2n2_ext.kernels.passes.buffers import NODES, new_matrix, new_partial_sums

N, ALONG = Extent(per_node=1), GraphAxis(Extent(fixed=1))


def _pairs(pairs: Matrix, transposed: bool) -> GraphMatrix:
    matrix_row, entry = Extent(per_node=pairs.width), Extent(fixed=pairs.width)
    down, across = (
        (GraphAxis(entry), GraphAxis(matrix_row, pairs.width)) if transposed else (GraphAxis(matrix_row), ALONG)
    )
    return GraphMatrix(pairs.data, down, across, per_pair=pairs.width)


def _stack(stack: Matrix, width: int) -> GraphMatrix:
    return GraphMatrix(stack.data, GraphAxis(Extent(fixed=width)), ALONG, per_node=stack.width)


def _nodes(nodes: Matrix) -> GraphMatrix:
    assert isinstance(nodes.pitch, int)
    step = nodes.width if nodes.parts > 1 else 0
    return GraphMatrix(nodes.data, GraphAxis(Extent(fixed=nodes.pitch)), ALONG, per_node=nodes.pitch, channel_step=step)


def add_to_nodes(launch: Launch, pairs: Matrix, stack: Matrix, out: Matrix, transposed: bool = False) -> None:
    factors = _pairs(pairs, transposed), _stack(stack, out.width)
    depth, width = Extent(per_node=pairs.width), Extent(fixed=out.width)
    product = Product(*factors, _nodes(out), N, depth, width, channels=out.parts, splits_depth=True)
    add_product(launch, product, 16 * launch.tiles.warps, launch.tiles.step, launch.tiles.block)


def add_to_pairs(
    launch: Launch, nodes: Matrix, stack: Matrix, out: Matrix, transposed: bool = False, added: Matrix | None = None
) -> None:
    factors = _stack(stack, nodes.width), _nodes(nodes).transposed
    height, depth = Extent(per_node=out.width), Extent(fixed=nodes.width)
    extra = added and _pairs(added, transposed).transposed
    product = Product(*factors, _pairs(out, transposed).transposed, height, depth, N, added=extra)
    add_product(
        launch,
        product,
        16 * launch.tiles.warps,
        launch.tiles.step,
        32 if launch.plan.size_class.graphs == "small" else launch.tiles.block,
    )


def add_to_stack(launch: Launch, pairs: Matrix, nodes: Matrix, out: Matrix, transposed: bool = False) -> None:
    factors = _pairs(pairs, transposed).transposed, _nodes(nodes)
    product = Product(*factors, _stack(out, nodes.width), Extent(per_node=pairs.width), N, Extent(fixed=nodes.width))
    add_product(launch, product, 16 * launch.tiles.warps, launch.tiles.step, launch.tiles.block)


def _mixing(weight: Symbol) -> Weight:
    """`[C, D, E]` as the map from D to (C, E)."""
    channels, inputs, outputs = weight.shape
    return Weight(weight.data, Axis(inputs, outputs), Axis(channels * outputs, 1, outputs, inputs * outputs))


class Aggregation(NamedTuple):
    """messages = Σ_c pairs_c x weight_c. Its sums are long and few, so programs share them, and the reader adds up."""

    plan: Plan
    pairs: Matrix
    x: Matrix
    weight: Symbol

    def _stacked(self, launch: Launch) -> Matrix:
        weight = _mixing(self.weight)
        stack = new_matrix(self.plan, NODES, weight.outs.length)
        add_linear(launch, [self.x], [Output(stack, (weight,))], NODES)
        return stack

    def forward(self, earlier: Launch) -> Matrix:
        """x W goes into the launch `earlier`. Returns the messages as partial sums."""
        graphs, many_rows = self.plan.size_class.graphs, self.plan.size_class.pairs == "many"
        if graphs == "small":
            parts = 1 if many_rows else 8
        else:
            parts = 8 if many_rows and graphs != "huge" else 16 if self.pairs.width <= 32 else 32
        messages = new_partial_sums(self.plan, NODES, self.weight.shape[2], parts)
        launch = self.plan.launch("messages", "messages", self.pairs.width)
        add_to_nodes(launch, self.pairs, self._stacked(earlier), messages)
        return messages

    def backward(
        self, earlier: Launch, grad: Matrix, grad_pairs: Matrix, added: Matrix | None
    ) -> tuple[Launch, Matrix]:
        """Fills `grad_pairs`. Returns its launch, and the gradient of x W."""
        stack = self._stacked(earlier)
        grad_stack = new_matrix(self.plan, NODES, stack.width)
        launch = self.plan.launch("messages_backward", "messages_backward", self.pairs.width)
        add_to_pairs(launch, grad, stack, grad_pairs, added=added)
        add_to_stack(launch, self.pairs, grad, grad_stack)
        return launch, grad_stack

    def grad_x(self, launch: Launch, grad_stack: Matrix) -> Matrix:
        """As partial sums."""
        parts = min(8, ceil_div(grad_stack.width, 4 * launch.tiles_for("linear").step))
        grad_x = new_partial_sums(self.plan, NODES, self.x.width, parts)
        add_linear(launch, [grad_stack], [Output(grad_x, (_mixing(self.weight).backward,))], NODES)
        return grad_x

    def grad_weight(self, sums: Launch, finish: Launch, grad_stack: Matrix, target: Any) -> None:
        add_finish(finish, add_sums(sums, grad_stack, [self.x], NODES)[0], _mixing(target))
