import numpy as np
import pytest
import torch

from g2n2_ext.train.evaluation import graph_losses
from g2n2_ext.train.scores import binary_scores, over_targets, regression_scores


@pytest.mark.parametrize("seed", range(5))
def test_scores_are_scikit_learns(seed):
    metrics, rng = pytest.importorskip("sklearn.metrics"), np.random.default_rng(seed)
    predicted, true, flags = rng.normal(size=40).round(1), rng.normal(size=40), rng.integers(2, size=40).astype(float)
    area, precision = metrics.roc_auc_score(flags, predicted), metrics.average_precision_score(flags, predicted)
    assert binary_scores(predicted, flags) == pytest.approx({"roc_auc": area, "average_precision": precision})
    expected = {
        "mae": metrics.mean_absolute_error(true, predicted),
        "rmse": metrics.mean_squared_error(true, predicted) ** 0.5,
        "r2": metrics.r2_score(true, predicted),
    }
    assert regression_scores(predicted, true) == pytest.approx(expected)


def test_means_leave_out_missing_labels_and_undefined_scores():
    predicted, true = np.array([[0.1, 0.5], [0.9, 0.2], [1.0, 0.3]]), np.array([[0, 1], [1, 1], [np.nan, 1]])
    scores = over_targets(binary_scores, predicted, true, ["a", "b"])
    assert scores["roc_auc"] == scores["roc_auc_a"] == 1 and scores["roc_auc_b"] is None


@pytest.mark.parametrize("binary", [False, True])
def test_a_missing_label_adds_neither_loss_nor_gradient(binary):
    outputs, answers = torch.randn(2, 2, requires_grad=True), torch.tensor([[1, torch.nan], [0, torch.nan]])
    losses = graph_losses(outputs, answers, binary)
    torch.testing.assert_close(losses, graph_losses(outputs[:, :1], answers[:, :1], binary) / 2)
    (gradient,) = torch.autograd.grad(losses.sum(), outputs)
    assert gradient[:, 0].all() and not gradient[:, 1].any()
