"""A network's answer to the test signal, in space and in frequency."""

import numpy as np
from matplotlib.figure import Figure

from spectral.signals import Grid

FREQUENCIES = np.linspace(0, 2, 21)


def frequency_response(grid: Grid, signal: np.ndarray, output: np.ndarray) -> np.ndarray:
    """At FREQUENCIES, the piecewise linear filter that, with a constant, best turns `signal` into `output`.

    A network is not linear, so it has a response only in this sense: least squares on the scored nodes.
    """
    eigenvalues, vectors = grid.spectrum
    hats = np.stack([np.interp(eigenvalues, FREQUENCIES, knot) for knot in np.eye(len(FREQUENCIES))], 1)
    bands = np.column_stack([vectors @ (hats * (signal @ vectors)[:, None]), np.ones(len(signal))])
    return np.linalg.lstsq(bands[grid.scored], output[grid.scored], rcond=None)[0][:-1]


def draw_filter(title: str, grid: Grid, signal: np.ndarray, prediction: np.ndarray, target: np.ndarray) -> Figure:
    figure = Figure(figsize=(14, 3.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    *images, curves = figure.subplots(1, 4)
    panels = {"prediction": (prediction, target), "input": (signal, signal), "target": (target, target)}
    for axes, (name, (values, scale)) in zip(images, panels.items(), strict=True):
        shown = np.where(grid.scored, values, np.nan).reshape(grid.side, grid.side).T
        figure.colorbar(axes.imshow(shown, vmin=scale[grid.scored].min(), vmax=scale[grid.scored].max()))
        axes.set(title=name, xticks=[], yticks=[])
    curves.plot(FREQUENCIES, frequency_response(grid, signal, target), "k--", label="target")
    curves.plot(FREQUENCIES, frequency_response(grid, signal, prediction), label="learned")
    curves.set(title="frequency response", xlabel="eigenvalue of the normalised Laplacian", ylabel="gain")
    curves.legend()
    return figure
