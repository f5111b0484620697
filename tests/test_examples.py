import re
import runpy
from pathlib import Path

import pytest
from scipy.optimize import linear_sum_assignment

ROOT = Path(__file__).parents[1]


def matches_scipy(names):
    costs = [cost[:, :count].cpu().double() for cost, count in zip(names["cost"], names["num_objects"], strict=True)]
    totals = [cost[linear_sum_assignment(cost.numpy())].sum().item() for cost in costs]
    return names["match"].total.tolist() == pytest.approx(totals)


# What each example claims, from the names that it leaves behind.
CLAIMS = {
    "custom_layer": lambda names: names["loss"] < 0.1,
    "detr_matching": matches_scipy,
    "dropin_swap": lambda names: names["leak_with_sizes"] < 1e-5 and names["leak"] > 1e-3,
    "pyg_loop": lambda names: names["error"] < names["guess"] / 2,
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example_does_what_it_says(path):
    assert CLAIMS[path.stem](runpy.run_path(str(path), run_name="__main__"))


def test_the_switching_pages_code_gives_the_drop_ins_result():
    names = runpy.run_path(str(ROOT / "examples" / "dropin_swap.py"))
    layer = names["layer"]
    indices = [names[key] for key in ("edge_index", "node_index", "C", "batch_node", "batch_edge", "num_node")]
    expected = layer(names["x"], *indices)
    *_, code = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "switching.md").read_text(encoding="utf-8"), re.S)
    exec(code, names := names | {"state_dict": layer.state_dict()})
    assert names["x"].equal(expected[0]) and names["C"].equal(expected[1])
