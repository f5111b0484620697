"""The CPU kernels against graph-by-graph formulas, on shapes that reach each tile edge and each way of sharing work."""

import itertools
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from g2n2_ext.backends.contract import UpdateWeights
from g2n2_ext.backends.cpu import CpuKernels
from g2n2_ext.layout import PairLayout
from g2n2_ext.native import INSTRUCTION_SETS
from tests.targets import assert_within_tolerance

BEST = CpuKernels(next(iter(INSTRUCTION_SETS.values())))
MIXED = [3, 0, 1, 17, 2, 33, 16, 5, 0]
BATCHES = {"mixed": MIXED, "tiny": [1, 2, 3, 4] * 40, "giant": [2, 70, 3, 1], "empty": [0, 0], "none": []}


@pytest.fixture(params=list(INSTRUCTION_SETS))
def kernels(request):
    return CpuKernels(INSTRUCTION_SETS[request.param])


@pytest.fixture(autouse=True)
def threads():
    """Sets torch's thread count for one test. Results start out as NaN, so a forgotten element shows."""
    before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(1)
    torch._C._set_deterministic_algorithms(True)
    yield torch.set_num_threads
    torch.set_num_threads(before[0])
    torch._C._set_deterministic_algorithms(before[1])


class Batch:
    """Random inputs whose spare rows hold NaN, and their graphs one by one."""

    def __init__(self, sizes, spare=False):
        self.sizes, self.squares = sizes, [n * n for n in sizes]
        self.layout = PairLayout.from_sizes(sizes)
        if spare:
            capacity = len(sizes) + 2, sum(sizes) + 5, sum(self.squares) + 37, max(sizes, default=0) + 1
            self.layout = PairLayout.with_capacity(*capacity).refill_(sizes)

    def random(self, of_pairs, *width):
        real = sum(self.squares if of_pairs else self.sizes)
        rows = torch.randn(self.layout.num_pairs if of_pairs else self.layout.num_nodes, *width)
        rows[real:] = torch.nan
        return rows

    def graphs(self, rows, of_pairs):
        counts = self.squares if of_pairs else self.sizes
        parts = rows[: sum(counts)].split(counts or [0])
        return [p.unflatten(0, (n, n)) if of_pairs else p for p, n in zip(parts, self.sizes or [0], strict=True)]

    def joined(self, parts, of_pairs):
        rows = torch.cat([part.flatten(0, 1) if of_pairs else part for part in parts])
        spare = (self.layout.num_pairs if of_pairs else self.layout.num_nodes) - len(rows)
        return torch.cat([rows, rows.new_zeros(spare, *rows.shape[1:])])

    def each(self, formula, left, right, of_pairs):
        """An einsum in each graph. `of_pairs` is a flag each for left, right and the result."""
        graphs = zip(self.graphs(left, of_pairs[0]), self.graphs(right, of_pairs[1]), strict=True)
        return self.joined([torch.einsum(formula, a, b) for a, b in graphs], of_pairs[2])


def assert_matches(results, formula, inputs, grad=None):
    """`results` are the formula's value and the inputs' gradients, within the derived tolerance."""

    def evaluate(tensors):
        leaves = [tensor.nan_to_num().requires_grad_() for tensor in tensors]
        remaining = iter(leaves)
        out = formula(*(None if tensor is None else next(remaining) for tensor in inputs))
        grads = () if grad is None else torch.autograd.grad(out, leaves, grad.to(out), materialize_grads=True)
        return [out.detach(), *grads]

    found, given = ([tensor for tensor in tensors if tensor is not None] for tensors in (results, inputs))
    assert_within_tolerance(found, evaluate, evaluate, given)


def update_weights(channels, hidden, outputs, hadamard=True, product=True, lift=None):
    shapes = [(hidden, channels * (1 + hadamard + product) + (lift[0] if lift else 0)), (hidden,), (hidden,)]
    shapes += [
        (outputs, hidden),
        *[(channels, channels) if term else None for term in (hadamard, product) for _ in "lr"],
    ]
    return UpdateWeights(*[s and torch.randn(s) * (s[-1] ** -0.5 if s[1:] else 1) for s in (*shapes, lift)])


def run_update(kernels, rows, x, weights, grad, layout, of_pairs=True):
    out, saved = kernels.update(rows, x, weights, layout, of_pairs, keep=True)
    grad_rows, grad_x, grad_weights = kernels.update_backward(grad, rows, x, weights, saved, layout, of_pairs)
    return [out, grad_rows, grad_x, *grad_weights], saved


def check_update(kernels, batch, weights, channels, of_pairs=True):
    def graph_formula(rows, x, w):
        terms = [rows]
        if w.hadamard_left is not None:
            terms.append(F.linear(rows, w.hadamard_left) * F.linear(rows, w.hadamard_right))
        if w.lift is not None:
            terms.append(torch.diag_embed(F.linear(x, w.lift).T).permute(1, 2, 0))
        if w.product_left is not None:
            terms.append(torch.einsum("ikc,kjc->ijc", F.linear(rows, w.product_left), F.linear(rows, w.product_right)))
        hidden = F.layer_norm(F.linear(torch.cat(terms, -1), w.hidden), w.norm_scale.shape, w.norm_scale, w.norm_shift)
        return F.linear(F.gelu(hidden), w.output)

    def formula(rows, x, *w):
        nodes = itertools.repeat(None) if x is None else batch.graphs(x, False)
        graphs = zip(batch.graphs(rows, of_pairs), nodes, strict=False)
        return batch.joined([graph_formula(*graph, UpdateWeights(*w)) for graph in graphs], of_pairs)

    rows, grad = batch.random(of_pairs, channels), batch.random(of_pairs, len(weights.output))
    x = None if weights.lift is None else batch.random(False, weights.lift.shape[1])
    results, saved = run_update(kernels, rows, x, weights, grad, batch.layout, of_pairs)
    assert_matches(results, formula, (rows, x, *weights), grad)
    assert saved.isfinite().all()
    assert torch.equal(kernels.update(rows, x, weights, batch.layout, of_pairs, keep=False)[0], results[0])


def check_matmul(kernels, batch, channels):
    a, b = batch.random(True, channels), batch.random(True, channels)
    for flip_a, flip_b in itertools.product((False, True), repeat=2):
        formula = f"{'kic' if flip_a else 'ikc'},{'jkc' if flip_b else 'kjc'}->ijc"
        out = kernels.matmul(a, b, batch.layout, flip_a, flip_b)
        assert_matches([out], lambda a, b, formula=formula: batch.each(formula, a, b, (True,) * 3), (a, b))


def check_aggregate(kernels, batch, channels, width, outputs):
    layout, pairs, x = batch.layout, batch.random(True, channels), batch.random(False, width)

    def mix(pairs, x):
        return batch.each("ijc,jd->icd", pairs, x, (True, False, False))

    grad = batch.random(False, channels, width)
    grads = kernels.matvec_grad_pairs(grad, x, layout), kernels.matvec_grad_x(grad, pairs, layout)
    assert_matches([kernels.matvec(pairs, x, layout), *grads], mix, (pairs, x), grad)

    weight, grad = torch.randn(channels, width, outputs), layout.mask_nodes(batch.random(False, outputs))
    results = [kernels.aggregate(pairs, x, weight, layout)]
    results += kernels.aggregate_backward(grad, pairs, x, weight, layout)
    assert_matches(results, lambda p, x, w: mix(p, x).flatten(1) @ w.flatten(0, 1), (pairs, x, weight), grad)


def check_linear(kernels, batch, first_width, second_width, outputs, relu):
    first, second = batch.random(True, first_width), batch.random(True, second_width) if second_width else None
    weight, bias = torch.randn(outputs, first_width + second_width), torch.randn(outputs)
    grad = batch.random(True, outputs)
    out = kernels.linear(first, second, weight, bias, batch.layout, relu)
    grads = kernels.linear_backward(grad, first, second, weight, out if relu else None, batch.layout)

    def formula(first, second, weight, bias):
        mapped = F.linear(first if second is None else torch.cat([first, second], 1), weight, bias)
        return batch.layout.mask_pairs(mapped * (out > 0) if relu else mapped)  # one side of the kink for all

    assert_matches([out, *grads], formula, (first, second, weight, bias), grad)
    if relu:
        assert torch.equal(out, kernels.linear(first, second, weight, bias, batch.layout, False).relu())


def check_pool(kernels, batch, channels, of_pairs, reduce):
    def reduced(rows, dim):
        return getattr(rows, "sum" if not rows.shape[dim] else {"max": "amax"}.get(reduce, reduce))(dim)

    def of_graph(pairs):
        n = len(pairs)
        rest = pairs[~torch.eye(n, dtype=torch.bool)].view(n, max(n - 1, 0), channels)
        return torch.cat([pairs.diagonal().T, reduced(rest, 1)], 1)

    def formula(rows):
        if of_pairs:
            return batch.joined([of_graph(pairs) for pairs in batch.graphs(rows, True)], False)
        pooled = torch.stack([reduced(x, 0) for x in batch.graphs(rows, False)])
        return F.pad(pooled, (0, 0, 0, batch.layout.num_graphs - len(pooled)))

    rows = batch.random(of_pairs, channels).mul(2).round() - 5  # with ties, and negative maxima
    out = kernels.pool(rows, batch.layout, of_pairs, reduce)
    grad = torch.randn_like(out)
    assert_matches([out, kernels.pool_backward(grad, rows, out, batch.layout, of_pairs, reduce)], formula, [rows], grad)


def check_all(kernels, batch, channels, width, outputs):
    check_update(kernels, batch, update_weights(channels, 4 * channels, outputs, lift=(channels + 1, width)), channels)
    check_update(kernels, batch, update_weights(width, 4 * width + 1, outputs, False, False), width, of_pairs=False)
    check_matmul(kernels, batch, channels)
    check_aggregate(kernels, batch, channels, width, outputs)
    check_linear(kernels, batch, channels, 0, outputs, relu=True)
    check_linear(kernels, batch, channels, width, outputs, relu=width % 2 == 1)
    for of_pairs, reduce in itertools.product((False, True), ("sum", "mean", "max")):
        check_pool(kernels, batch, channels, of_pairs, reduce)


@pytest.mark.parametrize(
    "widths", [(1, 1, 1), (2, 3, 4), (3, 5, 5), (4, 2, 7), (7, 6, 16), (16, 17, 3), (29, 32, 33), (80, 9, 70)]
)
def test_widths(kernels, widths):
    check_all(kernels, Batch(MIXED), *widths)


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("spare", [False, True])
@pytest.mark.parametrize("widths", [(18, 5, 16), (3, 2, 4)])
def test_batches_on_three_threads(name, spare, widths, threads):
    threads(3)
    check_all(BEST, Batch(BATCHES[name], spare), *widths)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 45), max_size=5), st.booleans(), st.tuples(*[st.integers(1, 40)] * 3), st.data())
def test_any_shape(sizes, spare, widths, data):
    torch.manual_seed(0)
    kernels = CpuKernels(data.draw(st.sampled_from(list(INSTRUCTION_SETS.values()))))
    check_all(kernels, Batch(sizes, spare), *widths)


@pytest.mark.parametrize("terms", list(itertools.product((False, True), (False, True), (None, (3, 20)))))
def test_optional_terms(kernels, terms):
    check_update(kernels, Batch(MIXED, spare=True), update_weights(15, 9, 50, *terms), 15)


@pytest.mark.parametrize("count", [1, 2])
def test_graph_larger_than_every_block(kernels, count, threads):
    threads(count)
    batch = Batch([530])
    check_update(kernels, batch, update_weights(1, 4, 2, lift=(2, 2)), 1)
    check_matmul(kernels, batch, 1)
    check_aggregate(kernels, batch, 2, 1, 3)


def test_widths_past_one_panel(kernels):
    batch = Batch([9, 20])
    check_update(kernels, batch, update_weights(140, 530, 270, lift=(5, 300)), 140)
    check_linear(kernels, batch, 300, 270, 530, relu=True)


@pytest.mark.parametrize("sizes", [[1], [5], [3, 0, 17, 2], [48]], ids=str)
@pytest.mark.parametrize("widths", [(37, 41, 50), (64, 32, 32), (3, 5, 4400), (1, 1, 2**16)], ids=str)
@pytest.mark.parametrize("count", [1, 3])
def test_few_nodes_meet_a_large_aggregation_weight(kernels, sizes, widths, count, threads):
    threads(count)
    check_aggregate(kernels, Batch(sizes, spare=len(sizes) > 1), *widths)


def test_gelu_over_its_whole_range(kernels):
    points = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e30, 1e30, -1e-20, 1e-20, 100, -100])])
    count, rows = len(points), torch.ones(1, 1)
    weights = UpdateWeights(torch.zeros(count, 1), torch.ones(count), points, torch.eye(count))
    results, _ = run_update(kernels, rows, None, weights, torch.ones(1, count), PairLayout.from_sizes([1]))
    exact = points.double().requires_grad_()
    value = exact * torch.special.ndtr(exact)
    value.sum().backward()
    assert ((results[0][0] - value).abs() <= 3e-7 * points.abs()).all()
    assert ((UpdateWeights(*results[3:]).norm_shift - exact.grad).abs() <= 4e-7).all()


@pytest.mark.parametrize("channels", [3, 16])
def test_nan_stays_in_its_graph(kernels, channels):
    batch = Batch([3, 5, 2, 20, 45])
    layout, weights = batch.layout, update_weights(channels, 12, channels, lift=(4, channels))
    weight = torch.randn(channels, channels, channels)

    def run(pairs, x):
        per_pair = [*run_update(kernels, pairs, x, weights, pairs, layout)[0][:2]]
        per_pair += [kernels.matmul(pairs, pairs, layout, flip, not flip) for flip in (False, True)]
        per_pair.append(kernels.linear(pairs, None, weight[0], weight[0, 0], layout, True))
        grad_pairs, grad_x, _ = kernels.aggregate_backward(x, pairs, x, weight, layout)
        per_node = kernels.aggregate(pairs, x, weight, layout), grad_x, kernels.pool(pairs, layout, True, "max")
        return [batch.graphs(t, True) for t in (*per_pair, grad_pairs)] + [batch.graphs(t, False) for t in per_node]

    pairs, x = batch.random(True, channels), batch.random(False, channels)
    clean = run(pairs, x)
    batch.graphs(pairs, True)[1][:] = batch.graphs(x, False)[1][:] = torch.nan
    for before, after in zip(clean, run(pairs, x), strict=True):
        assert after.pop(1).isnan().all()
        assert all(map(torch.equal, before[:1] + before[2:], after))


def layer_inputs(sizes=(60, 9, 20, 18, 25)):
    batch = Batch(list(sizes))
    weights = update_weights(8, 32, 8, lift=(8, 8))
    return batch.random(True, 8), batch.random(False, 8), weights, batch.random(True, 8), batch.layout


def test_python_threads_get_the_same_bits(threads):
    threads(2)
    inputs = layer_inputs()
    with ThreadPoolExecutor(2) as pool:
        first, *others = pool.map(lambda _: run_update(BEST, *inputs)[0], range(6))
    assert all(all(map(torch.equal, first, other)) for other in others)


def test_backward_may_use_other_threads_than_forward(threads):
    rows, x, weights, grad, layout = layer_inputs()
    results, saved = run_update(BEST, rows, x, weights, grad, layout)
    threads(3)
    torch.testing.assert_close(BEST.update_backward(grad, rows, x, weights, saved, layout, True)[0], results[1])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_does_not_hang(threads):
    threads(2)
    inputs = layer_inputs()
    expected = run_update(BEST, *inputs)[0][0].numpy()

    def child():
        torch._C._set_deterministic_algorithms(False)  # torch would fill new tensors on its own lost threads
        sys.exit(int(abs(run_update(BEST, *inputs)[0][0].numpy() - expected).max() > 1e-4))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


OUT_OF_MEMORY = """
import resource, torch
from g2n2_ext import PairLayout
from g2n2_ext.backends import instruction_set, load

torch.set_num_threads(1)
kernels, layout, a = load(instruction_set()), PairLayout.from_sizes([4000]), torch.ones(4000**2, 1)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2 * a.nbytes, resource.getrlimit(resource.RLIMIT_AS)[1]))
try:
    kernels.matmul(a, a, layout, False, False)  # the result fits, and the working memory does not
except MemoryError:
    print(kernels.matmul(a[:9], a[:9], PairLayout.from_sizes([3]), False, False).sum().item())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space through /proc")
def test_running_out_of_memory_raises_and_later_calls_work():
    done = subprocess.run([sys.executable, "-c", OUT_OF_MEMORY], capture_output=True, text=True)
    assert done.stdout.strip() == "27.0", done.stderr
