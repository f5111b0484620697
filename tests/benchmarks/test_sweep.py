import pytest

import g2n2_ext.dropin
from benchmarks.sweep.cells import MAX_WIDTH, draw_cells
from benchmarks.sweep.timing import FEATURES, chosen, run_cell

each_feature = pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.name)


@each_feature
def test_ours_and_the_peers_give_the_same_answer(feature):
    cell = next(cell for cell in draw_cells(feature, seed=0) if cell.shape == "tiny")
    result = run_cell(cell, compiled=False, seconds=0)
    assert result.speed_up > 0, result.cells["target"]


def test_a_seed_decides_the_cells():
    (feature,) = chosen(["G2N2Layer"])
    assert list(draw_cells(feature, 1)) == list(draw_cells(feature, 1)) != list(draw_cells(feature, 2))
    widths = {cell.pair_width for seed in range(300) for cell in draw_cells(feature, seed)}
    assert min(widths) == 1 and 0.9 * MAX_WIDTH < max(widths) <= MAX_WIDTH


def test_every_public_op_and_module_has_a_feature():

    public = [name for name in g2n2_ext.__all__ if name.startswith(("pair_", "node_", "to_", "linear", "matching"))]
    public += [*g2n2_ext.nn.__all__, *(f"dropin.{name}" for name in g2n2_ext.dropin.__all__)]
    public.remove("dropin.patch")  # it only swaps in the others
    assert set(public) <= {feature.name for feature in FEATURES}
