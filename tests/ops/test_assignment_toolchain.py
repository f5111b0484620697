"""The assignment and matching ops under transforms, autocast, export and forks, and every way in that could crash."""

import subprocess
import sys
from pathlib import Path

import networkx as nx
import pytest
import torch
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch_geometric.data import Batch, Data

from g2n2_ext import PairLayout, linear_assignment, matching_cdist, matching_distance
from g2n2_ext.backends import assignment as backend
from g2n2_ext.devices import warn_once
from g2n2_ext.ged import edit_distance
from g2n2_ext.nn import GNOME

ops = torch.ops.g2n2_ext


def ragged_total(device):
    rows = torch.tensor([4, 2, 0], device=device)
    return lambda cost: linear_assignment(cost, rows, 3).total, (3, 4, 5)


def matching(op, p, padded=False):
    def subject(device):
        left = PairLayout.with_capacity(3, 6, 20, 4, device).refill_([2, 0, 3]) if padded else [0, 2, 2, 6]
        return lambda h: op(h[:6], left, h[6:], left if padded else [0, 3, 4, 6], p), (12, 3)

    return subject


def gnome(encoder, all_pairs):
    def subject(device):
        model = GNOME(2, 4, 1, 3, encoder=encoder, head_channels=8, pair_channels=2).to(device, torch.float64)
        path = torch.tensor([[0, 1], [1, 0]])
        first, second = (
            Batch.from_data_list([Data(edge_index=path, num_nodes=n) for n in sizes]).to(device)
            for sizes in ((2, 3), (3, 2))
        )

        def distances(x):
            sides = first.clone().update({"x": x[:5]}), second.clone().update({"x": x[5:]})
            return model.cdist(*sides) if all_pairs else model(*sides)

        return distances, (10, 2)

    return subject


SUBJECTS = {
    "linear_assignment": ragged_total,
    "distance": matching(matching_distance, 2),
    "distance-p1-padded": matching(matching_distance, 1, padded=True),
    "cdist-p1": matching(matching_cdist, 1),
    "cdist-padded": matching(matching_cdist, 2, padded=True),
    "GNOME-gin": gnome("gin", all_pairs=False),
    "GNOME-g2n2": gnome("g2n2", all_pairs=True),
}


@pytest.fixture(params=SUBJECTS)
def subject(request, device):
    """A function of one tensor, and a point."""
    function, shape = SUBJECTS[request.param](device)
    return function, torch.randn(shape, dtype=torch.float64, device=device)


@pytest.mark.filterwarnings("error:.*performance drop.*g2n2_ext")
def test_every_transform_agrees_with_backward(subject):
    function, x = subject
    value, expected, tangent = function(x), jacobian(function, x), torch.randn_like(x)
    slope = (expected * tangent).flatten(value.dim()).sum(-1)
    assert expected.any()
    torch.testing.assert_close(func.jvp(function, (x,), (tangent,)), (value, slope))
    with forward_ad.dual_level():
        torch.testing.assert_close(forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent, slope)
    torch.testing.assert_close(func.grad(lambda x: function(x).sum())(x), expected.flatten(0, value.dim() - 1).sum(0))
    for transform in func.jacrev, func.jacfwd:
        torch.testing.assert_close(transform(function)(x), expected)
    for options in {}, {"create_graph": True}, {"strategy": "forward-mode"}:
        torch.testing.assert_close(jacobian(function, x, vectorize=True, **options), expected)
    out = function(x.requires_grad_())
    seeds = torch.eye(out.numel()).to(out).view(-1, *out.shape)
    (rows,) = torch.vmap(lambda seed: torch.autograd.grad(out, x, seed, retain_graph=True))(seeds)
    torch.testing.assert_close(rows.view_as(expected), expected)


@pytest.mark.filterwarnings("error:.*performance drop.*g2n2_ext")
def test_vmap_and_second_derivatives_agree_with_loops(subject):
    function, x = subject
    samples = torch.stack([x, torch.randn_like(x)], 1)

    def energy(x):
        return function(x).square().sum()

    torch.testing.assert_close(torch.vmap(function, 1)(samples), torch.stack([*map(function, samples.unbind(1))]))
    gradients = torch.stack([jacobian(energy, sample) for sample in samples.unbind(1)])
    torch.testing.assert_close(torch.vmap(func.grad(energy), 1)(samples), gradients)
    torch.testing.assert_close(func.hessian(energy)(x), hessian(energy, x))


def test_the_slope_of_a_total_counts_its_rows():
    cost = torch.rand(4, 4)
    assert func.jvp(lambda cost: linear_assignment(cost).total, (cost,), (torch.ones(4, 4),))[1] == 4
    totals = torch.vmap(lambda rows: linear_assignment(cost, rows).total)(torch.tensor([0, 4]))
    assert totals.tolist() == [0, linear_assignment(cost).total]
    with pytest.raises(ValueError, match="each sample of cost"):
        torch.vmap(lambda row: linear_assignment(row).total)(cost)


def test_a_total_keeps_no_cost_for_backward_and_allows_no_columns():
    leaf = torch.eye(2, requires_grad=True)
    cost = leaf * 1
    total = linear_assignment(cost).total + linear_assignment(cost[:, :0]).total
    cost.zero_()
    assert torch.autograd.grad(total, leaf)[0].tolist() == [[0, 1], [1, 0]]


def test_the_registered_solver_gives_constants():
    assert not ops.linear_assignment(torch.rand(2, 2, requires_grad=True), None, None, False, True)[0].requires_grad


@pytest.mark.parametrize("name", ["linear_assignment", "cdist-padded"])
def test_a_program_exported_without_gradients_gives_them(name):
    function, shape = SUBJECTS[name]("cpu")

    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    x = torch.randn(shape)
    with torch.no_grad():
        exported = torch.export.export(Module(), (torch.randn(shape),)).module()
    torch.testing.assert_close(jacobian(exported, x), jacobian(function, x))


@pytest.mark.parametrize("name", [name for name in SUBJECTS if "GNOME" not in name])
@pytest.mark.parametrize("create_graph", [False, True])
def test_autocast_changes_nothing(name, create_graph, device):
    function, shape = SUBJECTS[name](device)
    x = torch.randn(shape, device=device, requires_grad=True)

    def results():
        out = function(x)
        return out, torch.autograd.grad(out.sum(), x, create_graph=create_graph), func.jvp(function, (x,), (x,))

    expected = results()
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)


def test_autocast_does_not_reach_edit_distance(device):
    gs, hs = ([nx.gnp_random_graph(12, 0.4, seed) for seed in seeds] for seeds in ((0, 1), (2, 3)))
    expected = edit_distance(gs, hs, starts=8, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert edit_distance(gs, hs, starts=8, device=device).mappings == expected.mappings


def test_lazy_zeros_and_negations_stand_for_their_values():
    zeros, h = torch._efficientzerotensor((3, 3)), torch.rand(3, 3)
    assert linear_assignment(zeros).columns.tolist() == [0, 1, 2]
    assert linear_assignment(h, torch._efficientzerotensor((), dtype=torch.int64)).total == 0
    assert linear_assignment(h._neg_view()).total == -linear_assignment(h, maximize=True).total
    torch.testing.assert_close(matching_distance(h, [0, 3], zeros, [0, 3])[0], h.norm(dim=1).sum())
    assert matching_distance(h._neg_view(), [0, 3], -h, [0, 3]) == 0
    distance = matching_distance(h.requires_grad_(), [0, 3], h.detach() + 1, [0, 3])
    assert not torch.autograd.grad(distance, h, torch._efficientzerotensor((1,)))[0].any()


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def test_the_registered_ops_check_their_arguments():
    h, ptr, partners = torch.rand(5, 3), torch.tensor([0, 2, 5]), torch.zeros(5, 2, dtype=torch.int16)
    solving = {"cost": torch.rand(2, 3, 3), "num_rows": None, "num_cols": None, "maximize": False, "check": True}
    sides = {"h1": h, "ptr1": ptr, "h2": h, "ptr2": ptr, "p": 2}
    forward = sides | {"size1": 3, "size2": 3, "all_pairs": False, "keep": True}
    backward = sides | {"upstream": torch.ones(2, 2), "partners1": partners}
    bad_sides = [
        ({"h2": h[:, :2]}, "channels"),
        ({"h1": h[:, 0]}, "h1 must have shape"),
        ({"h2": h[:2]}, "outside the embeddings"),
        ({"h2": h.double()}, "both be float32"),
        ({"h1": h.half(), "h2": h.half()}, "both be float32"),
        ({"h2": freed(h)}, "no memory"),
        ({"h1": h.to("meta")}, "is on meta"),
        ({"ptr2": ptr[:0]}, "ptr2 must hold int64"),
        ({"ptr1": ptr.int()}, "ptr1 must hold int64"),
        ({"ptr2": ptr + 100_000}, "outside the embeddings"),
        ({"p": 3}, "p must be"),
    ]
    for op, good, changes in [
        (ops.linear_assignment, solving, [
            ({"num_rows": torch.tensor([1, 1]).int()}, "must be int64"),
            ({"num_cols": torch.tensor([1, 1], device="meta")}, "must be int64 on cpu"),
            ({"num_cols": torch.tensor([1])}, "one per problem"),
            ({"cost": freed(h)}, "no memory"),
            ({"cost": h.to_sparse()}, "dense"),
        ]),
        (ops.matching, forward, [
            *bad_sides,
            ({"ptr2": ptr[:2]}, "ptr2 has 1"),
            ({"size1": 2}, "largest size"),
            ({"size1": -1}, "the limit is"),
            ({"size2": 2**20}, "the limit is"),
        ]),
        (ops.matching_gradient, backward, [
            *bad_sides,
            ({"upstream": torch.ones(2, 1)}, "upstream must be"),
            ({"upstream": torch.ones(2, 2).half()}, "upstream must be"),
            ({"upstream": freed(torch.ones(2, 2))}, "no memory"),
            ({"partners1": partners[:1]}, "partners1 must be"),
        ]),
    ]:  # fmt: skip
        op(**good)
        for change, message in changes:
            with pytest.raises((ValueError, TypeError), match=message):
                op(**good | change)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("shape", [(0,), (0, 3), (5, 1)])
def test_embeddings_replaced_before_backward_are_refused(side, shape):
    hs = [torch.rand(5, 3, requires_grad=True) for _ in range(2)]
    distances = matching_cdist(hs[0], [0, 2, 5], hs[1], [0, 5])
    hs[side].data = torch.empty(shape)
    with pytest.raises(ValueError):
        distances.sum().backward()


@pytest.mark.parametrize("size", [3, 40])
def test_offsets_that_lead_outside_never_give_a_number(solver, size):
    h, good, bad = torch.rand(2 * size, 4), torch.tensor([0, size, 2 * size]), torch.tensor([0, size, 10**6])
    h, good, bad = (tensor.to(solver.device) for tensor in (h, good, bad))
    if solver.emulated or h.is_cuda:
        distances, _, _ = ops.matching(h, good, size, h, bad, size, 2, False, True)
        assert distances[0] == 0 and distances[1].isnan()
    else:
        with pytest.raises(ValueError, match="outside the embeddings"):
            ops.matching(h, good, size, h, bad, size, 2, False, True)


class OnMps(torch.Tensor):
    """Stands in for a tensor on MPS: it holds a CPU tensor, and refuses float64."""

    def __new__(cls, held):
        assert held.dtype != torch.float64, "MPS has no float64"
        return torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device="mps")

    def __init__(self, held):
        self.held = held

    def cpu(self):
        return self.held

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError(op)


def test_costs_on_mps_are_solved_on_the_cpu_and_total_float32(monkeypatch):
    with FakeTensorMode():
        assert linear_assignment(torch.empty(2, 2, device="mps")).total.dtype == torch.float32
    cost, move = torch.rand(2, 3, 3), torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda x, to: OnMps(x) if str(to).startswith("mps") else move(x, to))
    warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="no solver for mps") as caught:
        totals = [backend.solve(OnMps(cost), None, None, maximize=False, wait=True)[0] for _ in range(2)]
    assert len(caught) == 1 and torch.equal(totals[0].held, linear_assignment(cost).total.float())


def test_edit_distance_on_mps_runs_on_the_cpu():
    with pytest.warns(RuntimeWarning, match="mps has no float64"):
        assert edit_distance([nx.path_graph(4)], [nx.cycle_graph(4)], device="mps").upper == 1


FORKED = """
import multiprocessing, sys
import networkx as nx, torch
from g2n2_ext import dropin, linear_assignment, matching_cdist, wl
from g2n2_ext.ged import edit_distance

torch.set_num_threads(2)
cost, h, ptr = torch.rand(64, 60, 60), torch.rand(4000, 16), range(0, 4001, 40)
halves, large = cost.half().mT, torch.rand(400, 400).half()
gs, hs = ([nx.gnp_random_graph(20, 0.3, seed + offset) for seed in range(8)] for offset in (0, 8))
calls = [
    lambda: linear_assignment(cost).total,
    lambda: linear_assignment(halves).total,
    lambda: dropin.linear_sum_assignment(large)[1],
    lambda: matching_cdist(h, ptr, h, ptr),
    lambda: edit_distance(gs, hs, starts=16).lower,
    lambda: torch.tensor(wl.confused_pairs(wl.classes(gs + hs, 3))),
]
for call in calls:
    expected = call().tolist()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(call().tolist() != expected))
    child.start()
    child.join(30)
    child.kill()
    print(child.exitcode, torch.get_num_threads())
"""


def test_a_forked_child_answers():
    done = subprocess.run([sys.executable, "-c", FORKED], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["0 2"] * 6, done.stderr
