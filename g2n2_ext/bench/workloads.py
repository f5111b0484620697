"""The named workloads. Their graph sizes follow public data sets, and their values are random."""

import random
import re
from collections.abc import Iterable
from dataclasses import dataclass

from g2n2_ext.offsets import MAX_NODES

# How many of QM9's 130,831 molecules have 3, 4, ... 29 atoms (Ramakrishnan et al., 2014).
QM9_COUNTS = (
    *(2, 4, 5, 12, 20, 65, 172, 483, 1053, 2189, 4027, 6758, 10216, 13824),
    *(16969, 17442, 18146, 12403, 13166, 4428, 6362, 712, 1923, 59, 356, 0, 35),
)
# One batch from each of three sets of the TUDataset collection (Morris et al., 2020).
MUTAG_SIZES = "17 13 13 19 11 28 16 20 12 17 17 20 22 13 19 22"
PROTEINS_SIZES = "12 28 14 31 14 21 6 27 19 36 22 16 101 34 9 244 66 22 29 22 37 32 31 31 60 15 20 45 24 74 21 20"
NCI1_SIZES = "26 40 22 61 48 19 33 40 31 35 13 24 18 23 44 42 21 28 34 35 25 8 33 20 29 23 42 19 59 21 24 24"
MAX_GRAPHS = 2**20
PPGN_DEPTH = 2
TITLES = {"g2n2": "G²N²", "ppgn": "PPGN", "attention": "edge attention", "triangle": "triangle multiplication"}


@dataclass(frozen=True)
class Workload:
    """Forward and backward through `layers` layers that keep their widths. Only G²N² has node features."""

    name: str
    graphs: str  # in words
    sizes: tuple[int, ...]
    node_width: int
    pair_width: int
    model: str = "g2n2"
    layers: int = 1
    dropin: bool = False  # whether the drop-in layer runs too

    @property
    def pairs(self) -> int:
        return sum(n * n for n in self.sizes)

    @property
    def padded_pairs(self) -> int:
        return len(self.sizes) * max(self.sizes) ** 2

    @property
    def flops(self) -> int:
        """Of the matrix products alone. Backward has two for each one of forward."""
        c, d, nodes = self.pair_width, self.node_width, sum(self.sizes)
        terms = c * sum(n**3 for n in self.sizes)
        if self.model == "ppgn":
            terms += self.pairs * (2 * PPGN_DEPTH + 2) * c * c
        elif self.model == "attention":  # the scores, and the sum of the values
            terms += terms + self.pairs * 5 * c * c
        elif self.model == "triangle":
            terms += self.pairs * 6 * c * c
        else:
            terms += self.pairs * (20 * c * c + c * d) + nodes * (max(c, d) * (d + 4 * c) + (c + 8) * d * d)
        return 3 * 2 * terms * self.layers

    def __str__(self) -> str:
        layers = f"{self.layers} {TITLES[self.model]} layer{'s' * (self.layers > 1)}"
        widths = f"width {self.pair_width}" if self.model != "g2n2" else f"widths {self.node_width}, {self.pair_width}"
        return f"{self.graphs} ({self.pairs:,} pairs), {layers}, {widths}"


def parse_sizes(text: str) -> tuple[int, ...]:
    """Node counts between commas or spaces, where 4x96 stands for four graphs of 96 nodes."""
    sizes: list[int] = []
    for entry in text.replace(",", " ").split():
        match = re.fullmatch(r"(?:0*([1-9]\d*)[xX×])?0*([1-9]\d*)", entry)
        if not match:
            raise ValueError(f"sizes: {entry!r} is neither a positive node count nor like 4x96")
        count, size = int(match[1] or 1), int(match[2])
        if size > MAX_NODES or len(sizes) + count > MAX_GRAPHS:
            raise ValueError(f"sizes: {entry!r} is past the limit of {MAX_GRAPHS:,} graphs of {MAX_NODES:,} nodes")
        sizes += [size] * count
    if not sizes:
        raise ValueError("sizes names no graph")
    return tuple(sizes)


def _qm9(count: int) -> tuple[str, tuple[int, ...]]:
    return f"{count:,} QM9 molecules", tuple(random.Random(0).choices(range(3, 30), QM9_COUNTS, k=count))


def _equal(count: int, size: int) -> tuple[str, tuple[int, ...]]:
    return f"{count} graph{'s' * (count > 1)} of {size} nodes", (size,) * count


GROUPS = {
    "headline": [
        Workload("qm9", *_qm9(64), 32, 32),
        Workload("mutag", "16 MUTAG graphs", parse_sizes(MUTAG_SIZES), 16, 16),
        Workload("proteins", "32 PROTEINS graphs", parse_sizes(PROTEINS_SIZES), 16, 16),
        Workload("4x96", *_equal(4, 96), 64, 64),
        Workload("1x900", *_equal(1, 900), 2, 4),
    ],
    "large": [Workload("qm9-1024", *_qm9(1024), 32, 32), Workload("32x128", *_equal(32, 128), 64, 64)],
    "ppgn": [
        *(Workload(f"ppgn-qm9-{width}", *_qm9(64), 0, width, "ppgn") for width in (64, 400)),
        *(Workload(f"ppgn-equal-{width}", *_equal(64, 18), 0, width, "ppgn", dropin=True) for width in (64, 400)),
    ],
    "attention": [
        Workload("attention-nci1", "16 NCI1 graphs", parse_sizes(NCI1_SIZES)[:16], 0, 64, "attention"),
        Workload("attention-2x64", *_equal(2, 64), 0, 64, "attention"),
    ],
    "triangle": [
        Workload("triangle-nci1", "32 NCI1 graphs", parse_sizes(NCI1_SIZES), 0, 64, "triangle"),
        Workload("triangle-1x192", *_equal(1, 192), 0, 128, "triangle"),
    ],
    "memory": [Workload(f"stack-{count}", *_qm9(count), 32, 32, layers=3) for count in (128, 256, 512)],
}
WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}


def select_workloads(names: Iterable[str]) -> list[Workload]:
    """The workloads and groups of those names, each once."""
    known = {name: [workload] for name, workload in WORKLOADS.items()} | GROUPS | {"all": [*WORKLOADS.values()]}
    chosen: list[Workload] = []
    for name in names:
        if name.lower() not in known:
            raise ValueError(f"no workload is called {name!r}; choose from {', '.join(known)}")
        chosen += known[name.lower()]
    return list(dict.fromkeys(chosen))
