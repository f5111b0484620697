"""The ops that save nothing: products, the aggregation and pooling."""

from g2n2_ext.kernels.jobs.copies import add_clear_padding, add_copy
from g2n2_ext.kernels.jobs.pooling import add_pool
from g2n2_ext.kernels.jobs.products import add_pair_product
from g2n2_ext.kernels.launching.plan import Plan
from g2n2_ext.kernels.launching.planned import planned
from g2n2_ext.kernels.launching.symbols import Symbol
from g2n2_ext.kernels.passes.buffers import NODES, PAIRS, as_matrix, new_matrix, uses_planes
from g2n2_ext.kernels.passes.messages import Aggregation, add_to_nodes, add_to_pairs, add_to_stack


@planned(dict(a="pairs", b="pairs"))
def matmul(plan: Plan, a: Symbol, b: Symbol, transpose_a: bool, transpose_b: bool) -> Symbol:
    out, channels = plan.gradient_of(a), a.shape[1]
    to_planes = plan.launch("to_planes", "rows")
    product = plan.launch("product", "product", channels)
    to_rows = plan.launch("to_rows", "rows")
    if uses_planes(plan):
        left, right, planes = (new_matrix(plan, PAIRS, channels, planar=True) for _ in range(3))
        add_copy(to_planes, as_matrix(a), left, PAIRS)
        add_copy(to_planes, as_matrix(b), right, PAIRS)
        add_pair_product(product, left, right, planes, transpose_a, transpose_b)
        add_clear_padding(product, planes, PAIRS)
        add_copy(to_rows, planes, as_matrix(out), PAIRS)
    else:
        add_pair_product(product, as_matrix(a), as_matrix(b), as_matrix(out), transpose_a, transpose_b)
        add_clear_padding(product, as_matrix(out), PAIRS)
    return out


@planned(dict(pairs="pairs", x="nodes"))
def matvec(plan: Plan, pairs: Symbol, x: Symbol) -> Symbol:
    out = plan.result(x.shape[0], pairs.shape[1], x.shape[1])
    launch = plan.launch("matvec", "messages_backward", pairs.shape[1])
    add_to_stack(launch, as_matrix(pairs), as_matrix(x), as_matrix(out), transposed=True)
    add_clear_padding(launch, as_matrix(out), NODES)
    return out


@planned(dict(grad="nodes", x="nodes"))
def matvec_grad_pairs(plan: Plan, grad: Symbol, x: Symbol) -> Symbol:
    out = plan.result(plan.layout.num_pairs, grad.shape[1])
    launch = plan.launch("matvec_grad_pairs", "messages_backward", grad.shape[1])
    add_to_pairs(launch, as_matrix(x), as_matrix(grad), as_matrix(out), transposed=True)
    add_clear_padding(launch, as_matrix(out), PAIRS)
    return out


@planned(dict(grad="nodes", pairs="pairs"))
def matvec_grad_x(plan: Plan, grad: Symbol, pairs: Symbol) -> Symbol:
    out = plan.result(grad.shape[0], grad.shape[2])
    launch = plan.launch("matvec_grad_x", "messages", pairs.shape[1])
    add_to_nodes(launch, as_matrix(pairs), as_matrix(grad), as_matrix(out), transposed=True)
    add_clear_padding(launch, as_matrix(out), NODES)
    return out


@planned(dict(pairs="pairs", x="nodes"))
def aggregate(plan: Plan, pairs: Symbol, x: Symbol, weight: Symbol) -> Symbol:
    out = plan.result(x.shape[0], weight.shape[2])
    messages = Aggregation(plan, as_matrix(pairs), as_matrix(x), weight).forward(
        plan.launch("mixing", "linear", x.shape[1])
    )
    add_copy(plan.launch("add_parts", "add_parts"), messages, as_matrix(out), NODES)
    return out


@planned(dict(grad="nodes", pairs="pairs", x="nodes"))
def aggregate_backward(plan: Plan, grad: Symbol, pairs: Symbol, x: Symbol, weight: Symbol) -> tuple:
    grad_pairs, grad_x, grad_weight = map(plan.gradient_of, (pairs, x, weight))
    aggregation = Aggregation(plan, as_matrix(pairs), as_matrix(x), weight)
    mixing = plan.launch("mixing", "linear", x.shape[1])
    launch, grad_stack = aggregation.backward(mixing, as_matrix(grad), as_matrix(grad_pairs), None)
    add_clear_padding(launch, as_matrix(grad_pairs), PAIRS)
    sums, finish = plan.launch("mixing_backward", "sums", grad_stack.width), plan.launch("finish", "finish")
    add_copy(finish, aggregation.grad_x(sums, grad_stack), as_matrix(grad_x), NODES)
    aggregation.grad_weight(sums, finish, grad_stack, grad_weight)
    return grad_pairs, grad_x, grad_weight


@planned(dict(rows="rows"))
def pool(plan: Plan, rows: Symbol, of_pairs: bool, reduce: str) -> Symbol:
    layout, width = plan.layout, rows.shape[1]
    out = plan.result(layout.num_nodes, 2 * width) if of_pairs else plan.result(layout.num_graphs, width)
    add_pool(plan.launch("pool", "pool", width), as_matrix(rows), out.data, of_pairs, reduce)
    return out


@planned(dict(grad="segments", rows="rows", pooled="segments"), pool, takes=("pooled",))
def pool_backward(plan: Plan, grad: Symbol, rows: Symbol, pooled: Symbol, of_pairs: bool, reduce: str) -> Symbol:
    out, launch = plan.gradient_of(rows), plan.launch("pool_backward", "pool", rows.shape[1])
    add_pool(launch, as_matrix(rows), pooled.data, of_pairs, reduce, grad.data, as_matrix(out))
    add_clear_padding(launch, as_matrix(out), PAIRS if of_pairs else NODES)
    return out
