"""What a sweep draws: batches of graphs, widths, and the ways to run them."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from g2n2_ext.bench import Case

SHAPES = ("tiny", "usual", "10×usual", "5 nodes", "4096 tiny", "giant", "wide", "2000 nodes")
VARIANTS = ("1 thread", "avx2", "float64", "autocast")  # of the usual shape
MAX_WIDTH, USUAL_MAX_WIDTH = 512, 128
# Pairs × width², and pairs × width. They keep a peer's step near a second, and its float64 check under 4 GB.
MOST_WORK, MOST_NUMBERS = 1.5e8, 4e6
MOST_MIXING_WEIGHTS = 2**22  # the aggregation has pair width × node width² of them


@dataclass(frozen=True)
class Cell:
    feature: "Feature"
    shape: str
    sizes: tuple[int, ...]
    pair_width: int
    node_width: int
    training: bool
    seed: int
    variant: str = ""

    @property
    def precision(self) -> str:
        return self.variant if self.variant in ("float64", "autocast") else "float32"

    @property
    def pairs(self) -> int:
        return sum(n * n for n in self.sizes)

    @property
    def is_core(self) -> bool:
        """A layer or model in float32 at a usual width, which has the higher target."""
        narrow = max(self.pair_width, self.node_width) <= USUAL_MAX_WIDTH
        return self.feature.kind == "layer" and self.precision == "float32" and narrow

    def __str__(self) -> str:
        widths = f", widths {self.node_width}, {self.pair_width}" if self.feature.has_widths else ""
        return f"{self.shape}: {len(self.sizes):,} graph(s) of up to {max(self.sizes):,} nodes{widths}"


@dataclass(frozen=True)
class Feature:
    name: str
    kind: str  # "op", "layer" (models and drop-ins too) or "graphs"
    case: Callable[[Cell], Case]
    shapes: tuple[str, ...] = SHAPES
    variants: tuple[str, ...] = VARIANTS
    trains: bool = True
    has_widths: bool = True


def draw_sizes(shape: str, rng: random.Random) -> tuple[int, ...]:
    def around(count: int, mean: int) -> list[int]:
        return [max(1, round(rng.gauss(mean, mean / 4))) for _ in range(count)]

    match shape:
        case "tiny":
            sizes = around(rng.randint(2, 4), rng.randint(4, 8))
        case "usual":
            sizes = around(rng.randint(16, 48), rng.randint(12, 26))
        case "5 nodes":
            sizes = [5]
        case "4096 tiny":
            sizes = around(4096, rng.randint(3, 6))
        case "giant":
            sizes = [rng.randint(150, 300), *around(rng.randint(50, 150), 5)]
            rng.shuffle(sizes)
        case "wide":
            sizes = around(rng.randint(2, 6), rng.randint(10, 16))
        case _:
            sizes = [2000]
    return tuple(sizes)


def widest(pairs: int) -> float:
    return min(USUAL_MAX_WIDTH, (MOST_WORK / pairs) ** 0.5, MOST_NUMBERS / pairs)


def draw_widths(shape: str, pairs: int, rng: random.Random) -> tuple[int, int]:
    """A pair and a node width, each evenly spread on a log scale."""

    def between(low: float, high: float) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))

    pair_width = between(USUAL_MAX_WIDTH + 1, MAX_WIDTH) if shape == "wide" else between(1, widest(pairs))
    return pair_width, between(max(1, pair_width / 4), min(2 * pair_width, (MOST_MIXING_WEIGHTS / pair_width) ** 0.5))


def draw_cells(feature: Feature, seed: int) -> Iterator[Cell]:
    """Tiny, usual and ten times that in both modes; the other shapes, and each variant, in one of them."""
    rng = random.Random(f"{seed} {feature.name}")
    modes = (True, False) if feature.trains else (False,)

    def draw(shape: str, variant: str = "") -> Cell:
        sizes = draw_sizes(shape, rng)
        widths = draw_widths(shape, sum(n * n for n in sizes), rng)
        return Cell(feature, shape, sizes, *widths, rng.choice(modes), rng.getrandbits(32), variant)

    for shape in feature.shapes:
        if shape == "10×usual":
            usual = draw("usual")
            widths = draw_widths(shape, 10 * usual.pairs, rng)
            cell = replace(usual, shape=shape, sizes=usual.sizes * 10, pair_width=widths[0], node_width=widths[1])
        else:
            cell = draw(shape)
        yield from (replace(cell, training=mode) for mode in modes) if shape in SHAPES[:3] else [cell]
    for variant in feature.variants:
        yield draw("usual", variant)
