import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.utils import to_dense_adj

from g2n2_ext import PairLayout, pair_distances, to_pairs

seeded_sizes = given(sizes=st.lists(st.integers(0, 6), max_size=6))
quick = settings(max_examples=40, derandomize=True, deadline=None)


def listed_pairs(sizes):
    starts = [sum(sizes[:graph]) for graph in range(len(sizes))]
    return [[first + i, first + j] for first, n in zip(starts, sizes, strict=True) for i in range(n) for j in range(n)]


@quick
@seeded_sizes
def test_every_constructor_lists_the_pairs_row_major(sizes):
    layout = PairLayout.from_sizes(sizes)
    for built in (layout, PairLayout.from_ptr(layout.ptr), PairLayout.from_batch(layout.batch, len(sizes))):
        assert built.sizes.tolist() == sizes
        assert built.pair_nodes().T.tolist() == listed_pairs(sizes)
        assert built.edge_rows(built.pair_nodes()).tolist() == list(range(built.num_pairs))


@quick
@seeded_sizes
def test_dense_round_trip(sizes):
    exact = PairLayout.from_sizes(sizes)
    for layout in (exact, PairLayout.with_capacity(7, 40, 220, 6).refill_(sizes)):
        pairs = layout.mask_pairs(torch.randn(layout.num_pairs, 2))
        dense = layout.to_dense(pairs)
        blocks = [dense[graph, :, :n, :n].flatten(1).T for graph, n in enumerate(sizes)]
        assert torch.equal(torch.cat([pairs[:0], *blocks]), pairs[: exact.num_pairs])
        assert dense.count_nonzero() == 2 * exact.num_pairs
        assert torch.equal(layout.from_dense(dense.masked_fill(dense == 0, torch.nan), channels_last=False), pairs)


@quick
@seeded_sizes
def test_a_masked_batch_with_its_channels_last_makes_the_round_trip(sizes):
    nodes = torch.arange(7) < torch.tensor(sizes, dtype=torch.long)[:, None]
    real = nodes[:, :, None] & nodes[:, None]
    dense = torch.randn(len(sizes), 7, 7, 7).masked_fill(~real[..., None], torch.nan)
    for mask in (nodes, nodes.long(), real, real.float()):
        layout = PairLayout.from_mask(mask)
        pairs = layout.from_dense(dense, channels_last=True)
        assert layout.sizes.tolist() == sizes
        assert torch.equal(pairs, dense[real])
        assert torch.equal(layout.to_dense(pairs, channels_last=True, size=7), dense.nan_to_num())


def test_to_pairs_keeps_direction_and_sums_repeats_as_pyg_does(device):
    layout = PairLayout.from_sizes([2, 3], device)
    edges = torch.tensor([[0, 2, 2, 4, 3], [1, 3, 3, 4, 2]], device=device)
    attributes = torch.randn(5, 2, device=device, requires_grad=True)
    pairs = to_pairs(edges, layout, attributes)
    dense = layout.to_dense(pairs).permute(0, 2, 3, 1)
    assert dense[..., 0].tolist() == [[[1, 0, 0], [0, 1, 0], [0, 0, 0]], torch.eye(3).tolist()]
    assert torch.equal(dense[..., 1], to_dense_adj(edges, layout.batch))
    assert torch.equal(dense[..., 2:], to_dense_adj(edges, layout.batch, attributes))
    pairs.sum().backward()
    assert (attributes.grad == 1).all()


def test_unchecked_bad_input_stays_in_bounds(device):
    layout = PairLayout.with_capacity(5, 8, 20, 4, device)
    assert layout.refill_(torch.tensor([3, -2, 9, 3, 2], device=device), check=False).sizes.tolist() == [3, 0, 0, 3, 0]
    rows = layout.edge_rows(torch.tensor([[-7, 99, 0], [99, -7, 5]], device=device), check=False)
    assert rows.min() >= 0 and rows.max() < 20


def test_distances_have_finite_derivatives_where_nodes_coincide():
    pos = torch.tensor([[0.0, 0], [3, 4], [3, 4]], requires_grad=True)
    distances = pair_distances(pos, PairLayout.from_sizes([3]))
    assert distances.flatten().tolist() == [0, 5, 5, 5, 0, 0, 5, 0, 0]
    (force,) = torch.autograd.grad(distances.sum(), pos, create_graph=True)
    assert torch.autograd.grad(force.square().sum(), pos)[0].isfinite().all()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: PairLayout.from_sizes([3, -1]), ValueError, "^sizes must not be negative"),
        (lambda: PairLayout.from_sizes([2.5]), TypeError, "^sizes must hold integers"),
        (lambda: PairLayout.from_sizes([16_385]), ValueError, "limit is 16,384"),
        (lambda: PairLayout.from_sizes([2**40]), ValueError, "limit is 16,384"),
        (lambda: PairLayout.from_sizes([16_384] * 8), ValueError, "limit is 2,147,483,647"),
        (lambda: PairLayout.from_batch(torch.tensor([0, 1, 0])), ValueError, "^batch must be sorted"),
        (lambda: PairLayout.from_batch(torch.tensor([0, 2]), 2), ValueError, "num_graphs is 2"),
        (lambda: PairLayout.from_batch(torch.tensor([2**40])), ValueError, "^batch has"),
        (lambda: PairLayout.from_ptr(torch.tensor([1, 2])), ValueError, "^ptr must start at 0"),
        (lambda: PairLayout.from_ptr(torch.tensor([0, 3, 2])), ValueError, "^ptr must"),
        (lambda: PairLayout.from_sizes([2]).refill_([2]), ValueError, "with_capacity"),
        (lambda: PairLayout.with_capacity(2, 9, 20, 5).refill_([4, 3]), ValueError, "pairs=25"),
        (lambda: PairLayout.with_capacity(2, 9, 20, 5).refill_([1, 1, 1], check=False), ValueError, "graphs=3"),
        (lambda: PairLayout.from_sizes([3]).from_dense(torch.ones(1, 4, 2, 2)), ValueError, "^dense must have"),
        (lambda: PairLayout.from_sizes([3]).from_dense(torch.ones(1, 3, 3, 4)), ValueError, "channels_last=True"),
        (lambda: PairLayout.from_sizes([3]).from_dense(torch.ones(1, 3, 3, 3)), ValueError, "axis .* is ambiguous"),
        (lambda: PairLayout.from_sizes([3]).to_dense(torch.ones(9, 1), size=2), ValueError, "^size must be at least"),
        (lambda: PairLayout.from_mask([[True]]), TypeError, "^mask must be a tensor"),
        (lambda: PairLayout.from_mask(torch.ones(2, 3, 4)), ValueError, "^mask must have shape"),
        (lambda: PairLayout.from_mask(torch.tensor([[1, 0.5]])), ValueError, "^mask must hold only"),
        (lambda: PairLayout.from_mask(torch.tensor([[1, 0], [0, 1]])), ValueError, "^mask: graph 1 must be true"),
        (lambda: PairLayout.from_mask(torch.ones(1, 3, 3).tril()), ValueError, "^mask: graph 0 .* all pairs"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_layout_built_inside_a_transform_serves_after_it():
    built, pos = [], torch.randn(5, 2)

    def total(pos):
        built.append(PairLayout.from_sizes([2, 3]))
        return pair_distances(pos, built[0]).sum()

    expected = torch.func.grad(total)(pos)
    torch.testing.assert_close(torch.autograd.grad(total(pos.requires_grad_()), pos)[0], expected)
