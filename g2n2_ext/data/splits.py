"""Seeded, stratified splits."""

from typing import NamedTuple

import numpy as np

from g2n2_ext.data.graphs import Graphs


class Split(NamedTuple):
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray


def split_graphs(graphs: Graphs, seed: int, fold: int = 0, folds: int = 10, rotate_validation: bool = True) -> Split:
    """One fold to test on, and a ninth of the rest to validate on: 80/10/10 by default.

    Under one seed the folds' test sets hold every graph once. With `rotate_validation`, so do ten folds' validation
    sets; without it the folds validate on nearly the same graphs, and all share their luck.

    A data set's own split is kept; if it has no validation graphs, a ninth of its training graphs become those.
    """
    if graphs.parts is not None:
        return _given_split(graphs.name, graphs.parts.numpy(), seed)
    if len(graphs) < 4:
        raise ValueError(f"{graphs.name} has {len(graphs)} graphs, and training, validating and testing need 4 or more")
    order = np.random.default_rng(seed).permutation(len(graphs))
    if graphs.classes is not None:  # taking every k-th of a list sorted by class keeps the classes' shares
        order = order[np.argsort(graphs.classes.numpy()[order], kind="stable")]
    tested = slice(fold, None, folds)
    rest = np.delete(order, tested)
    validated = slice((min(4, len(rest) // 2) + fold * rotate_validation) % min(9, len(rest)), None, 9)
    return Split(np.sort(np.delete(rest, validated)), np.sort(rest[validated]), np.sort(order[tested]))


def _given_split(name: str, parts: np.ndarray, seed: int) -> Split:
    train, valid, test = (np.flatnonzero(parts == part) for part in range(3))
    if not len(valid):
        valid = np.sort(np.random.default_rng(seed).permutation(train)[::9])
        train = np.setdiff1d(train, valid)
    if not len(train) or not len(test):
        raise ValueError(f"the split of {name} leaves no graphs to {'test' if len(train) else 'train'} on")
    return Split(train, valid, test)
