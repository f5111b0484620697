"""Pictures, drawn without pyplot so that no window or global state is involved."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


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
