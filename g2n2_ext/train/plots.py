"""Pictures, drawn without pyplot so that no window or global state is involved."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from g2n2_ext.text import printable
from g2n2_ext.train.scores import roc_counts

MOST_TARGETS = 12  # in one picture


def learning_curve(title: str, panels: Mapping[str, Mapping[str, Sequence[float]]], chosen_epoch: int) -> Figure:
    """A panel per quantity, each with named series of one value per epoch. Epochs count from 1."""
    figure = Figure(figsize=(5 * len(panels), 3.8))
    # Fixed margins, because a layout engine draws everything twice, which a short run would notice.
    figure.subplots_adjust(left=0.18 / len(panels), right=0.98, bottom=0.13, top=0.9, wspace=0.25)
    figure.suptitle(title, parse_math=False)
    for axes, (quantity, series) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for name, values in series.items():
            axes.plot(range(1, len(values) + 1), values, marker="." if len(values) <= 50 else "", label=name)
        axes.axvline(chosen_epoch, color="grey", linestyle=":", label="chosen epoch")
        everything = [value for values in series.values() for value in values]
        if 0 < 20 * min(everything) < max(everything):
            axes.set_yscale("log")
        axes.set_xlabel("epoch")
        axes.set_ylabel(quantity, parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def parity_plot(title: str, predicted: np.ndarray, true: np.ndarray, names: Sequence[str]) -> Figure:
    """Predicted against true values `[G, T]`, in a panel for each of the first targets."""
    names = names[:MOST_TARGETS]
    columns = math.ceil(len(names) ** 0.5)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(4 * columns, 4 * rows))
    figure.subplots_adjust(
        left=0.2 / columns, right=0.97, bottom=0.14 / rows, top=1 - 0.16 / rows, wspace=0.3, hspace=0.35
    )
    figure.suptitle(title, parse_math=False)
    for place, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, place + 1, xlabel="true", ylabel="predicted")
        axes.plot(true[:, place], predicted[:, place], ".", alpha=0.5)
        axes.axline((float(predicted[0, place]),) * 2, slope=1, color="grey", linestyle=":")
        axes.set_title(printable(name), parse_math=False)
    return figure


def roc_plot(title: str, predicted: np.ndarray, true: np.ndarray, names: Sequence[str]) -> Figure:
    """A ROC curve for each of the first columns of `[G, T]` in which both classes occur."""
    figure = Figure(figsize=(5, 5))
    axes = figure.add_subplot(xlabel="false positive rate", ylabel="true positive rate")
    axes.set_title(title, parse_math=False)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":", label="chance")
    for place, name in enumerate(names[:MOST_TARGETS]):
        known = ~np.isnan(true[:, place])
        if counts := roc_counts(predicted[known, place], true[known, place]):
            axes.plot(*(count / count[-1] for count in counts), "-" if place < 10 else "--", label=printable(name))
    for text in axes.legend(loc="lower right", fontsize="small").get_texts():
        text.set_parse_math(False)
    return figure
