import json
import math
import signal
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from g2n2_ext import AssignmentStatus, linear_assignment, matching_cdist
from g2n2_ext.backends import assignment as backend

CASES = json.loads((Path(__file__).parents[1] / "cases" / "assignment.json").read_text())
ERRORS = {"invalid": AssignmentStatus.INVALID, "infeasible": AssignmentStatus.INFEASIBLE}


def case_cost(case):
    entries = [float(entry) if isinstance(entry, str) else entry for row in case["cost"] for entry in row]
    return torch.tensor(entries, dtype=getattr(torch, case["dtype"])).reshape(case["shape"])


def exact_total(cost, columns):
    """The sum of the chosen entries as a fraction, once they are shown to be a full assignment."""
    chosen = [(row, column) for row, column in enumerate(columns.tolist()) if column != -1]
    assert len(chosen) == len({column for _, column in chosen}) == min(cost.shape)
    assert all(0 <= row < cost.shape[0] and 0 <= column < cost.shape[1] for row, column in chosen)
    entries = cost.tolist()
    return sum(Fraction(entries[row][column]) for row, column in chosen)


def assert_meets_case(case, columns, total, status):
    if error := case["expect"].get("error"):
        assert status == ERRORS[error] and total.isnan() and (columns == -1).all(), case["name"]
    else:
        assert status == 0, case["name"]
        assert exact_total(case_cost(case), columns) == Fraction(case["expect"]["total"]), case["name"]
        assert total.item() == case["expect"]["total"], case["name"]


def padded(matrices, rows, cols, device):
    """A ragged batch whose padding would spoil any answer that read it."""
    dtype = matrices[0].dtype
    batch = torch.full((len(matrices), rows, cols), math.nan if dtype.is_floating_point else torch.iinfo(dtype).min)
    batch = batch.to(dtype)
    for slot, matrix in zip(batch, matrices, strict=True):
        slot[: matrix.shape[0], : matrix.shape[1]] = matrix
    return batch.to(device), *torch.tensor([matrix.shape for matrix in matrices], device=device).T


def test_known_cases_alone(solver):
    for case in CASES:
        cost = case_cost(case).to(solver.device)
        assert_meets_case(case, *linear_assignment(cost, maximize=case["maximize"], check=False))
        if error := case["expect"].get("error"):
            with pytest.raises(ValueError, match=f"problem 0 is {error}"):
                linear_assignment(cost, maximize=case["maximize"])


@pytest.mark.parametrize("shape", [(13, 12), (33, 40)])
def test_known_cases_in_a_ragged_batch(solver, shape):
    for dtype, maximize in sorted({(case["dtype"], case["maximize"]) for case in CASES}):
        cases = [case for case in CASES if (case["dtype"], case["maximize"]) == (dtype, maximize)]
        result = linear_assignment(*padded(list(map(case_cost, cases)), *shape, solver.device), maximize, check=False)
        for case, *outputs in zip(cases, *result, strict=True):
            assert_meets_case(case, *outputs)


def test_known_cases_inside_large_problems(solver):
    """Rows too long for registers take other code. Each added row has one column, at no cost."""
    for case in CASES:
        cost = case_cost(case)
        if cost.is_floating_point():
            large = cost.new_full([size + 50 for size in cost.shape], -math.inf if case["maximize"] else math.inf)
            large[:50, :50].fill_diagonal_(0)
            large[50:, 50:] = cost
            columns, total, status = linear_assignment(large.to(solver.device), maximize=case["maximize"], check=False)
            assert_meets_case(case, (columns[50:] - 50).clamp(min=-1), total, status)


def on_grid(rng, shape, steps=2**20):
    """Uniform costs whose sums are exact in float64, so that SciPy's total must be met to the bit."""
    return rng.integers(0, steps, shape) / steps


def repeated_points(rng, shape):
    points = on_grid(rng, (6, 2))
    return np.abs(points[rng.integers(0, 6, shape[0]), None] - points[rng.integers(0, 6, shape[1])]).sum(-1)


def gated_products(rng, shape, gate):
    """Rows compete hard, some have one column only, and the diagonal avoids every gate."""
    gated = (rng.random(shape) < 0.3) | (rng.random((shape[0], 1)) < 0.1)
    return np.where(gated & (np.eye(*shape) == 0), gate, np.outer(*(on_grid(rng, size, 1024) for size in shape)))


KINDS = {
    "uniform": on_grid,
    "negative": lambda rng, shape: (on_grid(rng, shape) - 0.75).astype("float32"),
    "ties": lambda rng, shape: rng.integers(0, 4, shape),
    "repeated_points": repeated_points,
    "near_ties": lambda rng, shape: rng.integers(0, 3, shape) + rng.integers(0, 8, shape) * 2.0**-40,
    "gated": lambda rng, shape: np.where(rng.random(shape) < 0.9, 1e9, on_grid(rng, shape, 2**12)).astype("float32"),
    "forbidden": lambda rng, shape: np.where(rng.random(shape) < 4 / (1 + max(shape)), on_grid(rng, shape), np.inf),
    "products": lambda rng, shape: np.outer(*(rng.permutation(size) for size in shape)).astype("float32"),
    "unused_gates": lambda rng, shape: gated_products(rng, shape, 1e300),
    "forbidden_products": lambda rng, shape: gated_products(rng, shape, np.inf),
    "low_rank": lambda rng, shape: on_grid(rng, (shape[0], 2), 256) @ on_grid(rng, (2, shape[1]), 256),
}


def assert_matches_scipy(matrix, maximize, columns, total, status):
    try:
        rows, cols = linear_sum_assignment(matrix.numpy(), maximize)
    except ValueError:
        assert status == AssignmentStatus.INFEASIBLE
        return
    best = sum(map(Fraction, matrix[rows, cols].tolist()))
    assert status == 0 and exact_total(matrix, columns) == best and total.item() == best


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("longest", [32, 70, 200])
def test_ragged_batches_match_scipy(solver, kind, longest):
    if solver.emulated:  # which is slow: one warp, two and three
        longest = {32: 32, 70: 35, 200: 66}[longest]
    rng = np.random.default_rng(longest)
    for maximize in False, True:
        sizes = rng.integers(1, longest + 1, (1 if solver.emulated else 16, 2)).tolist()
        shapes = [*sizes, *[(rows, rows) for rows, _ in sizes], (longest, longest - maximize)]
        matrices = [torch.from_numpy(KINDS[kind](rng, shape) * (-1 if maximize else 1)) for shape in shapes]
        result = linear_assignment(*padded(matrices, longest, longest, solver.device), maximize, check=False)
        for matrix, *outputs in zip(matrices, *result, strict=True):
            assert_matches_scipy(matrix, maximize, *outputs)


@pytest.mark.parametrize("shape", [(3, 512), (6, 1024), (1100, 5), (4, 4200), (2, 16_384)])
def test_long_rows(solver, shape):
    rng = np.random.default_rng(0)
    shared = on_grid(rng, max(shape)) + on_grid(rng, sorted(shape)) / 4096  # so that rows want the same columns
    matrix = torch.from_numpy(shared if shape[0] < shape[1] else shared.T)
    assert_matches_scipy(matrix, False, *linear_assignment(matrix.to(solver.device), check=False))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(300, 300), (600, 300), (299, 300), (330, 300), (150, 1200), (1100, 1100)])
def test_large_problems_match_scipy(device, kind, shape):
    matrix = torch.from_numpy(KINDS[kind](np.random.default_rng(0), shape))
    assert_matches_scipy(matrix, False, *linear_assignment(matrix.to(device), check=False))


@pytest.mark.parametrize("size", [8, 150])
def test_scaling_by_a_power_of_two_scales_the_total(device, size):
    for kind in "negative", "products", "forbidden_products":
        cost = torch.from_numpy(KINDS[kind](np.random.default_rng(0), (size, size))).double()
        cost = (cost / 2 ** cost[cost.isfinite()].abs().sum().log2().ceil()).to(device)
        for scale in 2.0**1023, 2.0**965, 2.0**-1000:
            assert (
                linear_assignment(cost * scale, check=False).total.item()
                == linear_assignment(cost).total.item() * scale
            )


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("kind", ["products", "low_rank", "unused_gates", "forbidden_products"])
def test_hard_rectangles_match_scipy(solver, kind, maximize):
    if solver.emulated:
        pytest.skip("only the CPU solver has an auction")
    rng = np.random.default_rng(0)
    shapes = [(rows, rows + extra) for rows in (130, 257) for extra in (1, 2, 7, 64, 250)]
    for shape in shapes:
        matrix = torch.from_numpy(KINDS[kind](rng, shape) * (-1 if maximize else 1))
        for cost in matrix, matrix.T:
            assert_matches_scipy(cost, maximize, *linear_assignment(cost.to(solver.device), maximize=maximize))


def test_problems_that_a_gpu_gives_up_are_finished_on_the_cpu(solver, monkeypatch):
    if not solver.emulated:
        pytest.skip("this follows the steps of a checked call on a GPU")
    cost = torch.rand(2, 2, 60, 61)
    cost[0, 1] = cost[1, 1] = torch.outer(torch.arange(60), torch.arange(61))
    cost[1, 1, 55:, 4:] = math.inf
    rows = torch.tensor([[60, 58], [20, 60]])
    backend.C.patience = 600
    total, columns, status, failed = backend.solve(cost, rows, None, False, True)
    assert failed and status.tolist() == [[0, backend.GAVE_UP]] * 2
    monkeypatch.undo()
    assert backend._finish_on_cpu(cost, rows, None, False, (total, columns, status))
    assert status.tolist() == [[0, 0], [0, AssignmentStatus.INFEASIBLE]]
    expected = linear_assignment(cost, rows, check=False)
    torch.testing.assert_close((columns, total), expected[:2], equal_nan=True)


def test_a_gpu_keeps_batches_that_it_solves_sooner_than_the_cpu(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    longest_search = 100 * 100 // 2
    assert backend._patience(1, 100, 100, 132) < longest_search < backend._patience(4096, 100, 100, 132)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint64])
def test_low_rank_costs_on_a_gpu_are_solved_whichever_way(dtype):
    cost = torch.randint(1000, (3, 400, 500))
    cost[1] = torch.outer(torch.arange(400), torch.arange(500))
    result = linear_assignment(cost.to(dtype).cuda(), [400, 390, 0])
    assert result.total.tolist() == linear_assignment(cost, [400, 390, 0]).total.tolist()


def assert_meets_limit(matrix, limit, columns, total):
    """Against SciPy on the problem in which each row has a column of its own, at the limit."""
    staying = np.where(np.eye(len(matrix)), limit, np.inf)
    extended = np.hstack([matrix.double().numpy(), staying])
    best = sum(Fraction(entry) - Fraction(limit) for entry in extended[linear_sum_assignment(extended)])
    chosen = [matrix[row, column].item() for row, column in enumerate(columns.tolist()) if column >= 0]
    assert len(chosen) == len(set(columns.tolist()) - {-1}) and all(entry < limit for entry in chosen)
    assert sum(Fraction(entry) - Fraction(limit) for entry in chosen) == best and total.item() == sum(chosen)


@pytest.mark.parametrize("kind", ["uniform", "negative", "ties", "gated", "forbidden", "products"])
def test_a_cost_limit_agrees_with_scipy(solver, kind):
    rng, longest = np.random.default_rng(0), 36 if solver.emulated else 150
    for size, maximize in (12, False), (12, True), (longest, False):
        shapes = [*rng.integers(1, size + 1, (2, 2)).tolist(), (size, size), (0, size)]
        matrices = [torch.from_numpy(KINDS[kind](rng, shape)) if shape[0] else None for shape in shapes]
        matrices[3] = matrices[2][:0]
        sign = -1 if maximize else 1
        batch = padded([sign * matrix for matrix in matrices], size, size, solver.device)
        for limit in 0.0625, 2, -1:
            result = linear_assignment(*batch, maximize, cost_limit=sign * limit)
            assert result.total.dtype == (torch.int64 if kind == "ties" else torch.float64)
            for matrix, columns, total in zip(matrices, result.columns, sign * result.total, strict=True):
                assert_meets_limit(matrix, limit, columns, total)


def test_a_cost_limit_leaves_gated_rows_and_columns_unmatched(device):
    cost = torch.tensor([[1, 4, math.inf], [4, 9, math.inf], [math.inf] * 3], device=device, requires_grad=True)
    columns, total, _ = linear_assignment(cost, cost_limit=5)  # two matches of 4 save less than one of 1
    assert columns.tolist() == [0, -1, -1] and total == 1
    assert torch.autograd.grad(total, cost)[0].tolist() == [[1, 0, 0], [0, 0, 0], [0, 0, 0]]
    assert linear_assignment(cost, cost_limit=8).columns.tolist() == [1, 0, -1]
    compiled = torch.compile(linear_assignment, fullgraph=True, backend="aot_eager")
    assert compiled(cost, cost_limit=8.0, check=False).total == 8
    spoilt = linear_assignment(cost * 0, cost_limit=5, check=False)
    assert spoilt.status == AssignmentStatus.INVALID and spoilt.total.isnan() and (spoilt.columns == -1).all()


def test_a_cost_limit_is_not_rounded_to_the_costs_dtype(device):
    half = torch.tensor([[1.0]], dtype=torch.half, device=device)
    assert linear_assignment(half, cost_limit=1.0001).columns == 0 == linear_assignment(half, cost_limit=1).columns + 1
    wide = torch.tensor([[2**60 + 2, 2**60 + 1]], device=device)
    assert linear_assignment(wide, cost_limit=2**60 + 2).total.item() == 2**60 + 1


def test_sizes_broadcast_over_layers_and_results_come_as_index_lists(device):
    cost, targets = torch.rand(3, 4, 9, 5, device=device), [5, 0, 2, 3]
    layers = linear_assignment(cost, [[9], [8], [1]], targets).indices()
    for layer, queries, images in zip(cost.cpu(), [9, 8, 1], layers, strict=True):
        for matrix, count, found in zip(layer, targets, images, strict=True):
            expected = linear_sum_assignment(matrix[:queries, :count].numpy())
            torch.testing.assert_close(found, tuple(map(torch.from_numpy, expected)))
    rows, columns = linear_assignment(torch.tensor([[5, 1], [9, 9], [1, 5]], device=device)).indices()
    assert (rows.tolist(), columns.tolist()) == ([0, 2], [1, 0])
    assert linear_assignment(cost[:2, :0]).indices() == [[], []]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_signal_ends_a_long_call(threads):
    """These 160,000 large problems would take most of an hour."""
    nodes, ptr, cost = torch.rand(400 * 1100, 2), torch.arange(401) * 1100, torch.rand(60, 70).double()

    def ring(*_):
        raise KeyboardInterrupt

    before, handler = torch.get_num_threads(), signal.signal(signal.SIGVTALRM, ring)
    torch.set_num_threads(threads)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            matching_cdist(nodes, ptr, nodes / 2, ptr)
        assert_matches_scipy(cost, False, *linear_assignment(cost))
    finally:
        signal.signal(signal.SIGVTALRM, handler)
        torch.set_num_threads(before)


@pytest.mark.parametrize("cols", [200, 230])
def test_a_late_dead_end_is_found(device, cols):
    cost = torch.outer(torch.arange(200.0), torch.arange(cols)).to(device)
    cost[-20:, 19:] = math.inf
    assert linear_assignment(cost, check=False).status == AssignmentStatus.INFEASIBLE


@pytest.mark.parametrize("shape", [(5, 5), (3, 9), (9, 3), (70, 70), (40, 70)])
def test_a_constant_matrix_gives_the_identity(solver, shape):
    cost = torch.full(shape, 0.1, dtype=torch.float64, device=solver.device)
    columns = linear_assignment(cost, check=False).columns
    assert columns.tolist() == [row if row < shape[1] else -1 for row in range(shape[0])]


@pytest.mark.parametrize("dtype", [
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64,
    torch.uint64, torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64,
])  # fmt: skip
def test_every_dtype(device, dtype):
    cost = torch.randint(0, 100, (7, 5)).to(dtype)
    result = linear_assignment(cost.to(device), maximize=True)
    assert result.total.dtype == (torch.float64 if dtype.is_floating_point else torch.int64)
    assert_matches_scipy(cost.double(), True, *result)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.float16, torch.float32])
def test_the_total_outgrows_the_dtype(device, dtype):
    largest = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    assert linear_assignment(torch.full((4, 4), largest, dtype=dtype, device=device)).total.item() == 4 * largest


@pytest.mark.parametrize("size", [2, 34])
def test_wide_integers_are_exact_or_refused(solver, size):
    matrices = [
        torch.tensor([[-(2**61), 1 - 2**61], [2 - 2**61, 5 - 2**61]]),
        torch.tensor([[2**62, 2**62], [2**62, 2**62]]),  # the total does not fit
        torch.tensor([[-(2**63), 0], [0, 2**63 - 1]]),
    ]
    batch = padded(matrices, size, size, solver.device)
    columns, total, status = linear_assignment(*batch, check=False)
    assert status.tolist() == [0, AssignmentStatus.INTEGER_RANGE, AssignmentStatus.INTEGER_RANGE]
    assert total.tolist() == [3 - 2**62, 0, 0] and columns[:, :2].tolist() == [[1, 0], [-1, -1], [-1, -1]]
    with pytest.raises(ValueError, match="problem 1 has integers too large"):
        linear_assignment(*batch)
    unsigned = torch.tensor([[2**63 + 1, 2**63 - 1]], dtype=torch.uint64, device=solver.device)
    assert linear_assignment(unsigned).total.item() == 2**63 - 1
    assert linear_assignment(unsigned, maximize=True, check=False).status == AssignmentStatus.INTEGER_RANGE


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3), (2, 40, 0), (2, 0, 4, 4), (2, 3, 4, 5), (4, 5)])
def test_batch_shapes(solver, shape):
    cost = torch.rand(shape, device=solver.device)
    columns, total, status = linear_assignment(cost)
    assert columns.shape == shape[:-1] and total.shape == status.shape == shape[:-2]
    for index in np.ndindex(shape[:-2]):
        assert_matches_scipy(cost[index].cpu(), False, columns[index], total[index], status[index])


def test_strided_costs_and_sizes(device):
    base = torch.rand(3, 12, 9, device=device)
    for cost in base.mT, base[:, ::2, 1:], base[:1].expand(3, -1, -1):
        for sizes in 4, [4, 4, 4], torch.tensor(4, dtype=torch.int32).expand(3), torch.tensor([4, 0] * 3)[::2]:
            assert torch.equal(
                linear_assignment(cost, None, sizes).total, linear_assignment(cost[..., :4].clone()).total
            )


@pytest.mark.parametrize("size", [6, 70])
def test_every_place_is_checked_and_batch_mates_are_solved(solver, size):
    cost = torch.rand(6, size - 1, size, device=solver.device)
    cost[1, -1, -1], cost[2, 0, 0], cost[3, size // 2] = math.nan, -math.inf, math.inf
    rows = torch.tensor([3, size - 1, 2, size - 1, size, -1])
    columns, total, status = linear_assignment(cost, rows, check=False)
    assert status.tolist() == [0, 1, 1, 2, 4, 4] and (columns[1:] == -1).all() and total[1:].isnan().all()
    assert_matches_scipy(cost[0, :3].cpu(), False, columns[0], total[0], status[0])


def test_errors_name_the_problem_and_the_cause(device):
    cost = torch.rand(2, 3, 4, 5, device=device)
    cost[1, 2, 3, 1] = math.inf
    with pytest.raises(ValueError, match=r"problem \(1, 2\) is invalid: .* row 3, column 1 is \+inf, but only -inf"):
        linear_assignment(cost, maximize=True)
    cost[1, 1, 2, 4] = math.nan
    with pytest.raises(ValueError, match="problem 1 is invalid: .* row 2, column 4 is NaN"):
        linear_assignment(cost[1])
    with pytest.raises(ValueError, match="problem 2 has num_rows=4 and num_cols=6, outside the 4 × 5"):
        linear_assignment(cost[0], num_cols=[5, 0, 6])


def test_bad_arguments_are_refused():
    cost = torch.rand(2, 3, 3)
    with pytest.raises(ValueError, match="the limit is 16,777,216 of each, and 2,147,483,648 entries"):
        linear_assignment(torch.zeros(()).expand(10**6, 10**6))
    with FakeTensorMode(), pytest.raises(ValueError, match="on a GPU the limit is 16,384"):
        linear_assignment(torch.empty(2, 20_000, device="cuda"))
    for limit in math.inf, math.nan, "1", torch.ones(()):
        with pytest.raises((TypeError, ValueError), match="cost_limit must be"):
            linear_assignment(cost, cost_limit=limit)
    with pytest.raises(ValueError, match="must have shape"):
        linear_assignment(cost[0, 0])
    with pytest.raises(ValueError, match=r"num_rows must have shape \[2\]"):
        linear_assignment(cost, [1, 2, 3])
    with pytest.raises(TypeError, match="num_cols must hold integers"):
        linear_assignment(cost, None, [1.5, 2])
    with pytest.raises(TypeError, match="must be real"):
        linear_assignment(cost.cfloat())
    with pytest.raises(TypeError, match="must be a tensor"):
        linear_assignment(cost.numpy())


def test_total_is_differentiable(device):
    cost = torch.rand(3, 4, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda cost: linear_assignment(cost, [4, 2, 0], [3, 5, 5]).total, cost)
    cost = torch.tensor([[1, math.inf, math.nan], [0, 5, math.nan]], device=device, dtype=torch.half).requires_grad_()
    linear_assignment(cost, None, 2).total.backward()
    assert cost.grad.tolist() == [[1, 0, 0], [0, 1, 0]]


def test_registration_and_compilation(device):
    cost, rows = torch.rand(3, 4, 5, device=device, requires_grad=True), torch.tensor([4, 2, 0], device=device)
    torch.library.opcheck(torch.ops.g2n2_ext.linear_assignment.default, (cost, rows, None, False, False))
    compiled = torch.compile(linear_assignment, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(cost, rows, check=False), linear_assignment(cost, rows), rtol=0, atol=0)
    with pytest.raises(ValueError, match="problem 0 is invalid"):
        compiled(cost.detach() * math.nan)


def test_tracers_and_transforms_see_the_op(device):
    cost, other = torch.rand(2, 3, 4, 5, device=device)
    traced = make_fx(lambda cost: linear_assignment(cost).total)(cost)
    assert torch.equal(traced(other), linear_assignment(other).total)
    assert torch.equal(torch.vmap(lambda cost: linear_assignment(cost).total)(cost), linear_assignment(cost).total)
    assert linear_assignment(cost.to("meta")).columns.shape == (3, 4)


def test_threads_change_nothing(device):
    cost = torch.randint(0, 50, (64, 60, 60), device=device).float()
    expected = linear_assignment(cost).columns

    def solve(threads):
        torch.set_num_threads(threads)
        return linear_assignment(cost).columns

    before = torch.get_num_threads()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(solve, [1, 2, 3]))
    torch.set_num_threads(before)
    assert all(torch.equal(columns, expected) for columns in results)


@pytest.mark.cuda
@pytest.mark.parametrize("size", [20, 100])
def test_cuda_graph_replays_on_new_costs(size):
    cost, cols = torch.rand(8, size, size, device="cuda"), torch.full((8,), size, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = linear_assignment(cost, None, cols, check=False)
        with pytest.raises(ValueError, match="pass check=False"):
            linear_assignment(cost)
    for _ in range(2):
        cost.uniform_(), cols.random_(size + 1)
        graph.replay()
        torch.testing.assert_close(result.total.cpu(), linear_assignment(cost.cpu(), None, cols).total)


@pytest.mark.cuda
def test_side_stream_and_more_than_two_billion_entries():
    with torch.cuda.stream(torch.cuda.Stream()):
        for size in 32, 64:
            cost = torch.rand(2**31 // size**2 + 8, size, size, device="cuda")
            totals = linear_assignment(cost).total[-16:]
            torch.testing.assert_close(totals.cpu(), linear_assignment(cost[-16:].cpu()).total)
            del cost


@pytest.mark.cuda
def test_a_few_large_problems_come_back_from_the_cpu():
    cost = torch.rand(2, 200, 190, device="cuda", requires_grad=True)
    torch.testing.assert_close(linear_assignment(cost, [200, 90]), linear_assignment(cost, [200, 90], check=False))
    with pytest.raises(ValueError, match="problem 0 is invalid"):
        linear_assignment(cost * math.nan)


@pytest.mark.cuda
def test_a_gpu_without_the_kernel_gets_the_same_answer(monkeypatch):
    cost = torch.rand(4, 6, 5, device="cuda")
    expected = linear_assignment(cost, [6, 5, 0, 2])
    monkeypatch.setattr(backend, "_obstacle", lambda index: "too old")
    torch.testing.assert_close(linear_assignment(cost, [6, 5, 0, 2]), expected)
    assert "copy to the CPU (too old)" in backend.solver_name(cost.device)
