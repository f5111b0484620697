"""The fused update, and the G²N² layer: that update, the aggregation, and the update of the nodes.

Work on nodes is too small to fill a GPU, so most of it rides in launches whose main job is on pairs.
"""

from typing import Any, NamedTuple

from torch import Tensor

from g2n2_ext.backends.contract import G2N2Weights, UpdateWeights
from g2n2_ext.kernels.jobs.copies import add_clear_padding, add_copy
from g2n2_ext.kernels.jobs.linear import Output, add_linear
from g2n2_ext.kernels.jobs.matrices import Diagonal, Matrix
from g2n2_ext.kernels.jobs.products import add_pair_product
from g2n2_ext.kernels.jobs.sums import add_finish, add_sums
from g2n2_ext.kernels.jobs.weights import Weight
from g2n2_ext.kernels.launching.cards import Card, card_of
from g2n2_ext.kernels.launching.plan import Launch, Plan
from g2n2_ext.kernels.launching.planned import planned
from g2n2_ext.kernels.launching.symbols import Symbol
from g2n2_ext.kernels.passes import mlp
from g2n2_ext.kernels.passes.buffers import NODES, PAIRS, Region, Saved, as_matrix, new_matrix, saved_size, uses_planes
from g2n2_ext.kernels.passes.messages import Aggregation
from g2n2_ext.layout import PairLayout

_PROJECTIONS = ("hadamard_left", "hadamard_right", "product_left", "product_right")


def _update_regions(card: Card, channels: int, weights: Any, of_pairs: bool) -> list[Region]:
    regions = mlp.saved_regions(card, channels, weights, of_pairs)
    if weights.product_left is not None:
        regions.append(Region("product", True, channels))
    if weights.lift is not None:
        regions.append(Region("lifted", False, weights.lift.shape[0]))
        if not mlp.saves_hidden(card, channels, weights):
            regions.append(Region("on_diagonal", False, weights.hidden.shape[0]))
    return regions


def _layer_regions(card: Card, weights: Any) -> list[Region]:
    channels, node_channels = weights.product_left.shape[0], weights.lift.shape[1]
    on_nodes = _update_regions(card, node_channels, weights.on_nodes, False)
    return [*_update_regions(card, channels, weights, True), Region("messages", False, node_channels), *on_nodes]


class _Ending(NamedTuple):
    """The last launches of an update's backward pass, in which other jobs may ride."""

    product: Launch
    sums: Launch
    finish: Launch
    grad_lifted: Matrix | None  # the gradient of L5(x), which is written in `product`

    def add_grad_x(self, lift: Symbol, grad_x: Symbol, added: Matrix | None = None) -> None:
        assert self.grad_lifted is not None  # an update that takes x has a lift
        output = Output(as_matrix(grad_x), (Weight.of(lift).backward,), added=added)
        add_linear(self.sums, [self.grad_lifted], [output], NODES)


class _Update:
    """MLP[rows, L1(rows) ⊙ L2(rows), diag(L5(x)), L3(rows) · L4(rows)], where each term after the first is optional."""

    def __init__(self, plan: Plan, rows: Matrix, x: Matrix | None, weights: Any, saved: Saved, of_pairs: bool) -> None:
        self.plan, self.rows, self.x, self.weights, self.saved = plan, rows, x, weights, saved
        self.extent, self.planar, channels = PAIRS if of_pairs else NODES, uses_planes(plan), rows.width
        self.hadamard = self.product = diagonal = None
        plan.keeps_infinity = False
        terms, columns = [rows], [0]
        if weights.hadamard_left is not None:
            self.hadamard = new_matrix(plan, PAIRS, channels)
            terms, columns = [*terms, self.hadamard], [*columns, channels]
        self.lifted_column = len(terms) * channels
        if weights.product_left is not None:
            self.product = saved.matrix("product", self.planar)
            self.left, self.right = (new_matrix(plan, PAIRS, channels, self.planar) for _ in range(2))
            terms, columns = [*terms, self.product], [*columns, weights.hidden.shape[1] - channels]
        if x is not None:
            is_saved = "on_diagonal" in saved
            diagonal = self._diagonal(saved.matrix("on_diagonal") if is_saved else self._new_on_diagonal())
        self.mlp = mlp.MlpPasses(plan, self.extent, terms, columns, diagonal, weights, saved)
        self.is_narrow = self.mlp.mlp.hidden is None

    def _new_on_diagonal(self) -> Matrix:
        return new_matrix(self.plan, NODES, self.weights.hidden.shape[0])

    def _diagonal(self, matrix: Matrix) -> Diagonal:
        return Diagonal(matrix, self.plan.layout.source, self.plan.layout.diagonal)

    def _on_lifted(self, weights: Any) -> Weight:
        return Weight.of(weights.hidden, self.lifted_column, weights.lift.shape[0])

    def _project(self, launch: Launch, outputs: list[Output]) -> None:
        if outputs:
            add_linear(launch, [self.rows], outputs, PAIRS)

    def _hadamard(self) -> list[Output]:
        if self.hadamard is None:
            return []
        return [
            Output(self.hadamard, (Weight.of(self.weights.hadamard_left),), (Weight.of(self.weights.hadamard_right),))
        ]

    def _factors(self) -> list[Output]:
        if self.product is None:
            return []
        left, right = Weight.of(self.weights.product_left), Weight.of(self.weights.product_right)
        return [Output(self.left, (left,)), Output(self.right, (right,))]

    def forward(self, out: Matrix) -> Launch:
        """Returns the launch of the projections, which depends on nothing."""
        plan, channels = self.plan, self.rows.width
        projections = plan.launch("projections", "linear", channels)
        product = plan.launch("product", "product", channels)
        self._project(projections, self._hadamard() + self._factors())
        if self.product is not None:
            add_pair_product(product, self.left, self.right, self.product)
            if self.planar:
                add_clear_padding(product, self.product, PAIRS)
        if self.x is not None and self.mlp.diagonal is not None:
            lifted = self.saved.matrix("lifted")
            add_linear(projections, [self.x], [Output(lifted, (Weight.of(self.weights.lift),))], NODES)
            add_linear(product, [lifted], [Output(self.mlp.diagonal.matrix, (self._on_lifted(self.weights),))], NODES)
        self.mlp.forward(out)
        return projections

    def backward(self, grad: Matrix, grad_rows: Matrix, grads: Any, earlier: Launch | None = None) -> _Ending:
        """Fills the gradients of the rows and the weights. `earlier` is a launch that could take the projections."""
        plan, channels, hidden = self.plan, self.rows.width, self.weights.hidden.shape[0]
        if self.is_narrow:
            self._project(earlier or plan.launch("projections", "linear", channels), self._hadamard() + self._factors())
        grad_hadamard = self.hadamard and new_matrix(plan, PAIRS, channels)
        grad_product = self.product and new_matrix(plan, PAIRS, channels, self.planar)
        grad_diagonal = self.x and self._diagonal(self._new_on_diagonal())
        grad_terms = [term for term in (grad_rows, grad_hadamard, grad_product) if term is not None]
        mlp_sums = self.mlp.backward(grad, grad_terms, grad_diagonal)

        # A wide layer saves its hidden layer, so it must be done with that one's gradient before it needs more memory.
        hadamard = plan.launch("hadamard", "linear", channels)
        early_sums = plan.launch("mlp_sums", "sums", hidden)
        factors = plan.launch("factors", "linear", channels)
        product = plan.launch("product_backward", "product", channels)
        own_launch = plan.launch("grad_rows", "linear", channels)
        sums = plan.launch("sums", "sums", hidden)
        finish = plan.launch("finish", "finish", hidden)
        mlp_sums.add(sums if self.is_narrow else early_sums, finish, grads)

        # The gradients of L1(rows) to L4(rows) lie side by side, so that one sum serves these weights.
        names = [name for name in _PROJECTIONS if getattr(self.weights, name) is not None]
        joined = new_matrix(plan, PAIRS, len(names) * channels, self.planar)
        grad_of = {name: joined.columns(k * channels, channels) for k, name in enumerate(names)}
        through_hadamard = [
            Output(grad_of[name], (Weight.of(getattr(self.weights, other)),), factor=grad_hadamard)
            for name, other in (("hadamard_left", "hadamard_right"), ("hadamard_right", "hadamard_left"))
            if name in grad_of
        ]
        if self.is_narrow:
            self._project(product, through_hadamard)
        else:
            self._project(hadamard, self._hadamard())
            self._project(factors, self._factors() + through_hadamard)
        if grad_product is not None:
            add_pair_product(product, grad_product, self.right, grad_of["product_left"], transpose_right=True)
            add_pair_product(product, self.left, grad_product, grad_of["product_right"], transpose_left=True)
            if self.planar:
                add_clear_padding(product, grad_of["product_left"]._replace(width=2 * channels), PAIRS)
        if names:
            # Beside the sum, this map finds its input in the L2 cache. At other widths it needs tiles of its own more.
            to_rows = Output(
                grad_rows, tuple(Weight.of(getattr(self.weights, name)).backward for name in names), added=grad_rows
            )
            add_linear(sums if 8 < channels <= 64 else own_launch, list(grad_of.values()), [to_rows], PAIRS)
            (partials,) = add_sums(sums, joined, [self.rows], PAIRS)
            for k, name in enumerate(names):
                add_finish(finish, partials.after(k * channels * channels), Weight.of(getattr(grads, name)))
        ending = _Ending(product, sums, finish, None)
        return self._lift_backward(grad_diagonal.matrix, grads, ending) if grad_diagonal else ending

    def _lift_backward(self, grad: Matrix, grads: Any, ending: _Ending) -> _Ending:
        assert self.x is not None
        lifted = self.saved.matrix("lifted")
        grad_lifted = new_matrix(self.plan, NODES, lifted.width)
        add_linear(ending.product, [grad], [Output(grad_lifted, (self._on_lifted(self.weights).backward,))], NODES)
        add_finish(ending.finish, add_sums(ending.sums, grad, [lifted], NODES)[0], self._on_lifted(grads))
        add_finish(ending.finish, add_sums(ending.sums, grad_lifted, [self.x], NODES)[0], Weight.of(grads.lift))
        return ending._replace(grad_lifted=grad_lifted)


def _optional(tensor: Symbol | None) -> Matrix | None:
    return None if tensor is None else as_matrix(tensor)


def update_saved_size(rows: Tensor, x: Tensor | None, weights: UpdateWeights, layout: PairLayout) -> int:
    regions = _update_regions(card_of(rows.device), rows.shape[1], weights, True)  # rows that are nodes need as much
    return saved_size(regions, rows.dtype, layout.num_nodes, rows.shape[0])


@planned(dict(rows="rows", x="nodes"), saved_size=update_saved_size)
def update(plan: Plan, rows: Symbol, x: Symbol | None, weights: Any, of_pairs: bool, keep: bool) -> tuple:
    out = plan.result(rows.shape[0], weights.output.shape[0])
    saved = Saved(plan, _update_regions(plan.card, rows.shape[1], weights, of_pairs), keep=keep)
    _Update(plan, as_matrix(rows), _optional(x), weights, saved, of_pairs).forward(as_matrix(out))
    return out, saved.tensor


@planned(dict(grad="rows", rows="rows", x="nodes", saved="saved"), update, takes=("out", "saved"))
def update_backward(
    plan: Plan, grad: Symbol, rows: Symbol, x: Symbol | None, weights: Any, saved: Symbol, of_pairs: bool
) -> tuple:
    grad_rows, grad_x = plan.gradient_of(rows), x and plan.gradient_of(x)
    grads = UpdateWeights._make(weight and plan.gradient_of(weight) for weight in weights)
    regions = Saved(plan, _update_regions(plan.card, rows.shape[1], weights, of_pairs), saved)
    passes = _Update(plan, as_matrix(rows), _optional(x), weights, regions, of_pairs)
    ending = passes.backward(as_matrix(grad), as_matrix(grad_rows), grads)
    if grad_x is not None:
        ending.add_grad_x(weights.lift, grad_x)
    return grad_rows, grad_x, grads


def g2n2_layer_saved_size(x: Tensor, pairs: Tensor, weights: G2N2Weights, layout: PairLayout) -> int:
    return saved_size(_layer_regions(card_of(pairs.device), weights), pairs.dtype, x.shape[0], pairs.shape[0])


@planned(dict(x="nodes", pairs="pairs"), saved_size=g2n2_layer_saved_size)
def g2n2_layer(plan: Plan, x: Symbol, pairs: Symbol, weights: Any, keep: bool) -> tuple:
    new_x = plan.result(x.shape[0], weights.node_output.shape[0])
    new_pairs = plan.result(pairs.shape[0], weights.output.shape[0])
    saved = Saved(plan, _layer_regions(plan.card, weights), keep=keep)
    projections = _Update(plan, as_matrix(pairs), as_matrix(x), weights, saved, True).forward(as_matrix(new_pairs))
    messages = Aggregation(plan, as_matrix(new_pairs), as_matrix(x), weights.mixing).forward(projections)
    # A wide MLP reads its input once for each block of columns, so the parts are first added up for it.
    adding, summed = plan.launch("add_parts", "add_parts"), saved.matrix("messages")
    is_wide = "node_hidden" in saved
    node_mlp = mlp.MlpPasses(plan, NODES, [summed if is_wide else messages], [0], None, weights.on_nodes, saved)
    first = node_mlp.forward(as_matrix(new_x))
    add_copy(adding if is_wide else first, messages, summed, NODES)
    return new_x, new_pairs, saved.tensor


@planned(
    dict(grad_x="nodes", grad_pairs="pairs", x="nodes", pairs="pairs", new_pairs="pairs", saved="saved"),
    g2n2_layer,
    takes=("new_x", "new_pairs", "saved"),
)
def g2n2_layer_backward(
    plan: Plan,
    grad_x: Symbol | None,
    grad_pairs: Symbol | None,
    x: Symbol,
    pairs: Symbol,
    weights: Any,
    new_pairs: Symbol,
    saved: Symbol,
) -> tuple:
    for_x, for_pairs = plan.gradient_of(x), plan.gradient_of(pairs)
    used = G2N2Weights._fields if grad_x else UpdateWeights._fields
    grads = G2N2Weights._make(
        plan.gradient_of(weight) if name in used else None for name, weight in weights._asdict().items()
    )
    regions = Saved(plan, _layer_regions(plan.card, weights), saved)
    on_pairs = _Update(plan, as_matrix(pairs), as_matrix(x), weights, regions, True)
    if grad_x is None:
        assert grad_pairs is not None
        on_pairs.backward(as_matrix(grad_pairs), as_matrix(for_pairs), grads).add_grad_x(weights.lift, for_x)
        return for_x, for_pairs, grads

    messages = regions.matrix("messages")
    grad_messages, total = new_matrix(plan, NODES, messages.width), new_matrix(plan, PAIRS, new_pairs.shape[1])
    node_mlp = mlp.MlpPasses(plan, NODES, [messages], [0], None, weights.on_nodes, regions)
    node_sums = node_mlp.backward(as_matrix(grad_x), [grad_messages], None)
    aggregation = Aggregation(plan, as_matrix(new_pairs), as_matrix(x), weights.mixing)
    messages_launch, grad_stack = aggregation.backward(
        node_sums.first_launch, grad_messages, total, _optional(grad_pairs)
    )
    # On small graphs the stack's gradient is large, and a wide layer has no memory to spare. It then goes first.
    early = plan.launch("mixing_backward", "sums", grad_stack.width, on_nodes=True)
    goes_first = not on_pairs.is_narrow and not on_pairs.planar
    ending = on_pairs.backward(total, as_matrix(for_pairs), grads, messages_launch)
    node_sums.add(ending.sums, ending.finish, grads.on_nodes)
    through_messages = aggregation.grad_x(early if goes_first else ending.product, grad_stack)
    aggregation.grad_weight(early if goes_first else ending.sums, ending.finish, grad_stack, grads.mixing)
    ending.add_grad_x(weights.lift, for_x, through_messages)
    return for_x, for_pairs, grads
