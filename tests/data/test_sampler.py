import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from g2n2_ext.data import PairBudgetSampler, split_graphs
from tests.graph_sets import random_graphs


@settings(deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 30), max_size=40), st.integers(1, 1000), st.none() | st.integers(1, 8), st.booleans())
def test_every_epoch_has_one_length_keeps_the_budget_and_covers_every_graph(sizes, budget, limit, shuffle):
    sampler = PairBudgetSampler(sizes, budget, limit, shuffle)
    announced = len(sampler)
    for _ in range(12):
        batches = list(sampler)
        assert announced == len(batches) == len(sampler) and sorted(sum(batches, [])) == list(range(len(sizes)))
        for batch, following in zip(batches, [*batches[1:], None], strict=False):
            pairs = sum(sizes[graph] ** 2 for graph in batch)
            assert (pairs <= budget or len(batch) == 1) and 1 <= len(batch) <= (limit or len(sizes))
            assert shuffle or following is None or len(batch) == limit or pairs + sizes[following[0]] ** 2 > budget


def test_one_cycle_schedule_ends_with_the_last_batch_and_batches_stay_full():
    sizes = torch.randint(5, 60, (200,))
    sampler, optimizer = PairBudgetSampler(sizes, 10_000), torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, epochs=50, steps_per_epoch=len(sampler))
    epochs = [list(sampler) for _ in range(50)]
    assert sum(map(len, epochs)) == schedule.total_steps
    assert len({frozenset(map(frozenset, batches)) for batches in epochs}) == 50
    assert len(sampler) < 1.2 * sizes.square().sum() / 10_000


def test_an_epoch_whose_orders_all_need_more_batches_still_has_the_length(monkeypatch):
    monkeypatch.setattr("g2n2_ext.data.sampler.MOST_DRAWS", 0)
    sampler = PairBudgetSampler(torch.randint(5, 60, (200,)), 10_000)
    batches = list(sampler)
    assert len(batches) == len(sampler) and sorted(sum(batches, [])) == list(range(200))


def test_order_follows_seed_and_epoch():
    sampler = PairBudgetSampler([3] * 30, 50, seed=1)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(0)
    assert list(sampler) == first != second
    assert first != list(PairBudgetSampler([3] * 30, 50, seed=2))


def test_drives_a_data_loader():
    sizes = [2, 9, 2, 2, 2]
    sampler = PairBudgetSampler(sizes, 10, shuffle=False)
    assert [b.tolist() for b in torch.utils.data.DataLoader(sizes, batch_sampler=sampler)] == [[2], [9], [2, 2], [2]]


@pytest.mark.parametrize("arguments", [([-1], 5), ([1.5], 5), ([[1]], 5), ([1], 0), ([1], 5, 0)])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError):
        PairBudgetSampler(*arguments)


@pytest.mark.parametrize("count, folds", [(4, 2), (4, 4), (5, 2), (10, 10), (103, 10), (103, 3)])
def test_folds_are_disjoint_stratified_and_cover_every_graph(count, folds):
    graphs = random_graphs([3] * count, seed=1)
    splits = [split_graphs(graphs, 7, fold, folds) for fold in range(folds)]
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(count))
    for split in splits:
        assert sorted(np.concatenate(split)) == list(range(count)) and min(map(len, split)) > 0
        assert abs((graphs.classes[split.test] == 1).sum() - (graphs.classes == 1).sum() / folds) < 1


def test_ten_folds_validate_on_every_graph_once():
    graphs = random_graphs([3] * 200, seed=1)
    assert sorted(np.concatenate([split_graphs(graphs, 7, fold).valid for fold in range(10)])) == list(range(200))


def test_default_split():
    graphs = random_graphs([2] * 200)
    assert [len(part) for part in split_graphs(graphs, 0)] == [160, 20, 20]
    assert split_graphs(graphs, 0).test.tolist() != split_graphs(graphs, 1).test.tolist()
    with pytest.raises(ValueError, match="need 4 or more"):
        split_graphs(random_graphs([2] * 3), 0)
