"""The scores that papers report, from predictions in the targets' own units. An undefined score is None."""

from collections.abc import Callable, Sequence

import numpy as np

Scores = dict[str, float | None]


def regression_scores(predicted: np.ndarray, true: np.ndarray) -> Scores:
    if not len(true):
        return dict.fromkeys(("mae", "rmse", "r2"))
    squared = np.square(predicted - true).mean()
    r2 = float(1 - squared / true.var()) if np.ptp(true) else None
    return {"mae": float(np.abs(predicted - true).mean()), "rmse": float(np.sqrt(squared)), "r2": r2}


def roc_counts(predicted: np.ndarray, true: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The false and true positives as the threshold falls, from (0, 0). None unless both classes occur."""
    if not 0 < true.sum() < len(true):
        return None
    _, level = np.unique(-predicted, return_inverse=True)  # equal predictions pass a threshold together
    false, hits = (np.bincount(level + 1, weights).cumsum() for weights in (1 - true, true))
    return false, hits


def binary_scores(predicted: np.ndarray, true: np.ndarray) -> Scores:
    if (counts := roc_counts(predicted, true)) is None:
        return dict.fromkeys(("roc_auc", "average_precision"))
    false, hits = counts
    area = np.diff(false) @ (hits[1:] + hits[:-1]) / (2 * false[-1] * hits[-1])
    precision = np.diff(hits) @ (hits[1:] / (hits[1:] + false[1:])) / hits[-1]
    return {"roc_auc": float(area), "average_precision": float(precision)}


def over_targets(
    measure: Callable[[np.ndarray, np.ndarray], Scores], predicted: np.ndarray, true: np.ndarray, names: Sequence[str]
) -> Scores:
    """Each score's mean over the columns of `[G, T]`, and for several, `SCORE_NAME`. NaN in `true` is left out."""
    each = [
        measure(mine[~np.isnan(right)], right[~np.isnan(right)])
        for mine, right in zip(predicted.T, true.T, strict=True)
    ]
    named = {f"{key}_{name}": one[key] for key in each[0] for name, one in zip(names, each, strict=True)}
    return mean_scores(each) | (named if len(each) > 1 else {})


def mean_scores(records: Sequence[Scores]) -> Scores:
    """Each score's mean over the records in which it is defined."""
    keys = dict.fromkeys(key for record in records for key in record)
    defined = {key: [value for record in records if (value := record.get(key)) is not None] for key in keys}
    return {key: float(np.mean(values)) if values else None for key, values in defined.items()}
