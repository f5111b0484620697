import itertools
import math

import pytest
import torch
from scipy.optimize import linear_sum_assignment

from g2n2_ext import PairLayout, matching_cdist, matching_distance
from g2n2_ext.backends import assignment as backend


def graphs(sizes, width, device, dtype=torch.float64):
    h = torch.randn(sum(sizes), width, dtype=dtype).to(device).requires_grad_()
    return h, [0, *itertools.accumulate(sizes)]


def by_definition(a, b, p):
    """The square assignment in which the smaller graph's missing nodes lie at the origin."""
    size = max(len(a), len(b))
    a, b = (torch.nn.functional.pad(h.cpu(), (0, 0, 0, size - len(h))) for h in (a, b))
    cost = torch.linalg.vector_norm(a[:, None] - b, p, dim=-1)
    return cost[linear_sum_assignment(cost.detach().numpy())].sum()


def expected_distances(op, h1, ptr1, h2, ptr2, p):
    lefts, rights = h1.tensor_split(ptr1[1:-1]), h2.tensor_split(ptr2[1:-1])
    if op is matching_distance:
        return torch.stack([by_definition(a, b, p) for a, b in zip(lefts, rights, strict=True)]).to(h1.device)
    return torch.stack([torch.stack([by_definition(a, b, p) for b in rights]) for a in lefts]).to(h1.device)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("op", "sizes1", "sizes2", "width"), [
    (matching_distance, [3, 0, 0, 32, 7, 17], [3, 4, 0, 9, 0, 20], 131),
    (matching_distance, [70, 5, 0, 12], [9, 5, 3, 50], 21),
    (matching_cdist, [4, 0, 9], [6, 1, 9, 2], 64),
    (matching_cdist, [3], [1, 2, 4] * 12, 19),
    (matching_cdist, [34, 2], [5, 0], 24),
])  # fmt: skip
def test_values_and_gradients_follow_the_definition(solver, op, sizes1, sizes2, width, dtype, p):
    (h1, ptr1), (h2, ptr2) = graphs(sizes1, width, solver.device, dtype), graphs(sizes2, width, solver.device, dtype)
    result, expected = op(h1, ptr1, h2, ptr2, p), expected_distances(op, h1.double(), ptr1, h2.double(), ptr2, p)
    ulp = torch.finfo(dtype).eps
    assert result.dtype == dtype
    torch.testing.assert_close(result.double(), expected, rtol=4 * ulp, atol=0)
    upstream = torch.randn_like(result)
    gradients = torch.autograd.grad(result, (h1, h2), upstream)
    for gradient, wanted in zip(gradients, torch.autograd.grad(expected, (h1, h2), upstream.double()), strict=True):
        torch.testing.assert_close(gradient, wanted, rtol=0, atol=8 * ulp * wanted.abs().max().item())


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("size", [12, 50])
def test_a_shuffled_copy_is_at_exactly_zero(solver, size, p):
    points = torch.randn(5, 16) * 100
    nearby = points[torch.randint(5, (size,))] + torch.randn(size, 16) * 1e-5 * (torch.rand(size, 1) < 0.5)
    h = nearby.to(solver.device).requires_grad_()
    distance = matching_distance(h, [0, size], h.detach()[torch.randperm(size)], [0, size], p)
    assert distance.item() == 0
    assert (torch.autograd.grad(distance, h)[0] == 0).all()


@pytest.mark.parametrize("p", [1, 2])
def test_it_is_a_metric(device, p):
    h, ptr = graphs(torch.randint(0, 12, (40,)).tolist(), 3, device)
    distances = matching_cdist(h, ptr, h, ptr, p)
    assert (distances.diagonal() == 0).all()
    torch.testing.assert_close(distances, distances.T, rtol=1e-14, atol=0)
    assert (distances[:, None] <= (distances[:, :, None] + distances) * (1 + 1e-14)).all()


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("op", [matching_distance, matching_cdist])
def test_first_and_second_derivatives(device, op, p):
    (h1, ptr1), (h2, ptr2) = graphs([2, 0, 3], 5, device), graphs([1, 2, 3], 5, device)

    def distances(h1, h2):
        return op(h1, ptr1, h2, ptr2, p)

    assert torch.autograd.gradcheck(distances, (h1, h2))
    assert torch.autograd.gradgradcheck(distances, (h1, h2))
    once, again = (torch.autograd.grad(distances(h1, h2).sum(), (h1, h2), create_graph=flag) for flag in (False, True))
    torch.testing.assert_close(once, again)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("size", [4, 34])
def test_a_bad_embedding_spoils_only_its_own_pair(solver, size, bad):
    (h1, ptr1), (h2, ptr2) = graphs([3, size, 2, 2], 4, solver.device), graphs([3, 2, 5, 4], 4, solver.device)
    clean = matching_distance(h1, ptr1, h2, ptr2)
    spoiled = h1.detach().clone()
    spoiled[[0, 4, size + 3], 1] = bad
    result = matching_distance(spoiled, ptr1, h2, ptr2)
    assert not result[:3].isfinite().any() and result[3] == clean[3]
    gradients = [torch.autograd.grad(distances[3], h2)[0] for distances in (result, clean)]
    assert torch.equal(*gradients)


@pytest.mark.parametrize("op", [matching_distance, matching_cdist])
def test_spare_nodes_of_a_layout_count_for_nothing(solver, op):
    h, ptr = graphs([3, 5, 0], 6, solver.device)
    layout = PairLayout.with_capacity(3, 12, 99, 7, solver.device).refill_([3, 5])
    spare = torch.cat([h, h.new_full((4, 6), math.nan)])
    result, expected = op(spare, layout, spare.exp(), layout), op(h, ptr, h.exp(), ptr)
    assert torch.equal(result, expected)
    other = h.detach().exp()
    for create_graph in False, True:
        (gradient,) = torch.autograd.grad(op(spare, layout, other, ptr).sum(), spare, create_graph=create_graph)
        torch.testing.assert_close(gradient[:8], torch.autograd.grad(op(h, ptr, other, ptr).sum(), h)[0])
        assert (gradient[8:] == 0).all()


def test_no_graphs_no_nodes_and_no_channels(solver):
    h, ptr = graphs([2, 3], 4, solver.device)
    assert matching_distance(h[:0], [0], h[:0], [0]).shape == (0,)
    assert matching_cdist(h[:, :0], ptr, h[:, :0], ptr).tolist() == [[0, 0], [0, 0]]
    nothing = matching_cdist(h, ptr, h[:0], [0])
    assert nothing.shape == (2, 0) and (torch.autograd.grad(nothing.sum(), h)[0] == 0).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_half_types_and_strided_embeddings(device, dtype):
    base, ptr = graphs([4, 6], 17, device, dtype)
    h1, h2 = base[:, 1::2], base.flatten()[1:81].view(10, 8)
    result = matching_cdist(h1, ptr, h2, ptr)
    assert torch.equal(result, matching_cdist(h1.float().clone(), ptr, h2.float().clone(), ptr))
    assert result.dtype == torch.float32 and torch.autograd.grad(result.sum(), base)[0].dtype == dtype


def test_cdist_keeps_nothing_without_a_gradient():
    h, ptr = graphs([30] * 40, 2, "cpu", torch.float32)
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        result = matching_cdist(h, ptr, h, ptr)
    assert max(event.cpu_memory_usage for event in profile.events()) == result.nbytes


def test_bad_arguments_are_refused():
    h = torch.randn(5, 3)
    for arguments, message in [
        ((h, [0, 4], h, [0, 5]), "ptr1 must .* end at the 5 rows"),
        ((h, [0, 5], h, [0, 6, 5]), "ptr2 must start at 0, never decrease"),
        ((h, [0.0, 5.0], h, [0, 5]), "ptr1 must hold integers"),
        ((h, [0, 5], h, [0, 2, 5]), "ptr1 has 1 graphs, but ptr2 has 2"),
        ((h, [0, 5], h[:, :2], [0, 5]), "h1 has 3 channels, but h2 has 2"),
        ((h[0], [0, 3], h, [0, 5]), "h1 must have shape"),
        ((h, PairLayout.from_sizes([4]), h, [0, 5]), "h1 must have shape"),
        ((h[:1].expand(20_000, 3), [0, 20_000], h, [0, 5]), "the limit is 16,384"),
        ((h, [0, 5], h, [0, 5], 3), "p must be 1 or 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            matching_distance(*arguments)
    with pytest.raises(TypeError, match="h2 must be a tensor of floats"):
        matching_distance(h, [0, 5], h.long(), [0, 5])


@pytest.mark.parametrize("op", [matching_distance, matching_cdist])
def test_registration_and_compilation(device, op):
    (h1, _), (h2, _) = graphs([3, 4], 5, device), graphs([2, 6], 5, device)
    layout1, layout2 = PairLayout.from_sizes([3, 4], device), PairLayout.from_sizes([2, 6], device)
    arguments = (h1, layout1.ptr, 4, h2, layout2.ptr, 6, 2, op is matching_cdist, True)
    torch.library.opcheck(torch.ops.g2n2_ext.matching.default, arguments)
    results = [f(h1, layout1, h2, layout2) for f in (op, torch.compile(op, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*[(result, *torch.autograd.grad(result.sum(), (h1, h2))) for result in results])


@pytest.mark.cuda
@pytest.mark.parametrize("has_kernel", [True, False])
def test_cuda_agrees_with_the_cpu_and_repeats(monkeypatch, has_kernel):
    if not has_kernel:
        monkeypatch.setattr(backend, "_obstacle", lambda index: "too old")
    for sizes in [30, 5, 17] * 30, [40, 3, 33] * 30, [1100, 7]:
        h, ptr = graphs(sizes, 32, "cpu")
        results = []
        for device in "cpu", "cuda", "cuda":
            distances = matching_cdist(h.to(device), ptr, h.flip(1).to(device), ptr).cpu()
            results.append((distances, *torch.autograd.grad(distances.square().sum(), h)))
        torch.testing.assert_close(results[0], results[1])
        torch.testing.assert_close(results[1], results[2], rtol=0, atol=0)


@pytest.mark.cuda
def test_cuda_graph_replays_on_new_graphs():
    layout = PairLayout.with_capacity(3, 60, 3000, 40, "cuda")
    h = torch.randn(60, 8, device="cuda", requires_grad=True)

    def step():
        distances = matching_cdist(h, layout, h.flip(1), layout)
        return distances.detach(), *torch.autograd.grad(distances.sum(), h)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for sizes in [5, 40, 9], [20, 3]:
        layout.refill_(sizes)
        graph.replay()
        torch.testing.assert_close(captured, step(), rtol=0, atol=0)
