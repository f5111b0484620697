"""A square grid with three signals (to train, validate and test on), and what each filter makes of them."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import networkx as nx
import numpy as np
import scipy.io

FILTERS = ("low", "high", "band")
BORDER = 2  # nodes this close to the edge are not scored
# Responses to the eigenvalues of the normalised Laplacian, which lie in [0, 2].
GENERATED_RESPONSES = {
    "low": lambda frequency: np.exp(-10 * frequency**2),
    "high": lambda frequency: 1 - np.exp(-10 * frequency**2),
    "band": lambda frequency: np.exp(-25 * (frequency - 0.5) ** 2),
}
# In the published F, each signal is followed by its band-, low- and high-pass, and the mask comes last.
PUBLISHED_SIGNALS, PUBLISHED_OFFSETS = np.array([0, 8, 4]), {"band": 1, "low": 2, "high": 3}


@dataclass(frozen=True)
class Grid:
    name: str
    adjacency: np.ndarray  # [n, n]
    scored: np.ndarray  # [n], boolean
    signals: np.ndarray  # [3, n]
    filtered: dict[str, np.ndarray]  # [3, n] for each of FILTERS

    @property
    def side(self) -> int:
        return math.isqrt(len(self.adjacency))

    @functools.cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The normalised Laplacian's eigenvalues, and its eigenvectors as columns."""
        return np.linalg.eigh(nx.normalized_laplacian_matrix(nx.from_numpy_array(self.adjacency)).toarray())

    def operator(self, response: np.ndarray) -> np.ndarray:
        """`[n, n]`: the filter with this response to each eigenvalue."""
        vectors = self.spectrum[1]
        return (vectors * response) @ vectors.T


def generate_grid(side: int, seed: int = 0) -> Grid:
    """Noise whose power falls with frequency, as a photograph's does, through exact filters of the Laplacian."""
    adjacency = nx.to_numpy_array(nx.grid_2d_graph(side, side))
    scored = np.pad(np.ones((side - 2 * BORDER,) * 2, bool), BORDER).ravel()
    bare = Grid(f"grid-{side}", adjacency, scored, np.empty(0), {})
    frequencies = bare.spectrum[0]
    noise = np.random.default_rng(seed).normal(size=(3, side * side))
    signals = noise @ bare.operator((frequencies + 0.05) ** -0.5)
    filtered = {name: signals @ bare.operator(GENERATED_RESPONSES[name](frequencies)) for name in FILTERS}
    return Grid(bare.name, adjacency, scored, signals, filtered)


def read_grid(path: Path) -> Grid:
    """`TwoDGrid30.mat` of Balcilar et al. (ICML 2021)."""
    remedy = "give TwoDGrid30.mat from the GNNML3 authors' repository, or leave --mat out for a generated grid"
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {str(path)!r}: {remedy}")
    try:
        content = scipy.io.loadmat(path, variable_names=("A", "F"))
        adjacency, table = (np.asarray(content[name], dtype=float) for name in "AF")
    except Exception as error:  # damage, another format and a missing array each have their own
        raise ValueError(f"{path} is not a MATLAB file with the arrays A and F: {remedy}") from error
    nodes = len(adjacency)
    if adjacency.shape != (nodes, nodes) or table.shape != (nodes, 13) or math.isqrt(nodes) ** 2 != nodes:
        raise ValueError(f"{path} needs a square grid's A and 13 columns in F, not {adjacency.shape} and {table.shape}")
    if not np.isfinite(table).all() or not table[:, -1].any():
        raise ValueError(f"{path}: F must be finite, and its last column must mark the nodes to score")
    filtered = {name: table.T[PUBLISHED_SIGNALS + PUBLISHED_OFFSETS[name]] for name in FILTERS}
    return Grid(path.stem, adjacency, table[:, -1] > 0, table.T[PUBLISHED_SIGNALS], filtered)
