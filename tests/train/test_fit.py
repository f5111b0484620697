import pytest
import torch
from torch_geometric.data import Data

from g2n2_ext.train.fit import fit
from g2n2_ext.train.predict import predict

SMALL = {"layers": 1, "width": 8, "head": [16], "device": "cpu", "batch_size": 8, "learning_rate": 0.02}


def path_graph(number, answer):
    """A path of 2 to 6 nodes, whose labels are 0 and 1. `answer` gives `y` from its share of ones."""
    size = 2 + number % 5
    labels, edges = (torch.arange(size) < number % 7).long(), torch.arange(size).unfold(0, 2, 1).T
    return Data(labels, torch.cat([edges, edges.flip(0)], 1), y=answer(labels.float().mean()))


def dataset(answer=lambda share: share):
    return [path_graph(number, answer) for number in range(70)]


@pytest.mark.parametrize(
    ("answer", "metric", "columns"),
    [
        (lambda share: share, "r2", 1),
        (lambda share: (share > 0.6).long(), "accuracy", 2),
        (lambda share: torch.tensor([[share > 0.6, torch.nan if share == 0.5 else share < 0.3]]), "roc_auc", 2),
    ],
)
def test_one_call_fits_and_one_predicts(tmp_path, answer, metric, columns):
    graphs = dataset(answer)
    metrics = fit(graphs, tmp_path, split=["train"] * 50 + ["val"] * 10 + ["test"] * 10, epochs=15, **SMALL)
    assert metrics["test"][metric] > 0.8 and metrics["train"]["graphs"] == 50
    values = predict(tmp_path, [Data(graph.x, graph.edge_index) for graph in graphs[60:]]).values
    assert values.shape == (10, columns)
    if metric == "r2":
        error = (values[:, 0] - torch.stack([graph.y for graph in graphs[60:]])).abs().mean()
        assert float(error) == pytest.approx(metrics["test"]["mae"], abs=1e-5)
    else:
        assert values.min() >= 0 and values.max() <= 1


def test_a_run_resumes_with_its_settings_and_flags_unseen_labels(tmp_path):
    graphs = dataset()
    fit(graphs, tmp_path, epochs=1, **SMALL)
    assert fit(graphs, tmp_path, epochs=2, resume=True, device="cpu")["settings"]["width"] == 8
    before = predict(tmp_path, graphs[:3]).values
    graphs[1].x[0] = 9
    found = predict(tmp_path, graphs[:3])
    assert found.notes == {1: "not seen in training: node label 9"} and found.values.isfinite().all()
    torch.testing.assert_close(found.values[::2], before[::2])
    assert found.to_csv().splitlines()[0] == "graph,y,note"


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"y": None}, {}, r"dataset\[3\] has no y"),
        ({"y": torch.ones(2)}, {}, r"dataset\[3\].y has 2 columns"),
        ({"edge_attr": torch.ones(8)}, {}, r"dataset\[0\] has no edge_attr"),
        ({"edge_index": torch.tensor([[0], [5]])}, {}, "joins two graphs"),
        ({}, {"split": ["train"]}, "split must hold"),
        ({}, {"split": ["train"] * 70}, "no graphs to test on"),
        ({}, {"task": "classes"}, "classes need one target"),
    ],
)
def test_bad_input_is_named(tmp_path, change, options, message):
    graphs = dataset()
    graphs[3].update(change)
    with pytest.raises(ValueError, match=message):
        fit(graphs, tmp_path, **options, **SMALL)
