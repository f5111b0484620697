"""A launch plan: the launches of one pass, their jobs and their buffers, for any batch of one size class."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from g2n2_ext.kernels.launching.cards import Card
from g2n2_ext.kernels.launching.symbols import Buffer, LayoutSymbols, Pointer, Size, Symbol, ceil_div, smaller
from g2n2_ext.kernels.launching.tiles import Situation, SizeClass, Tiles


class Job(NamedTuple):
    run: Any  # a device function of (program, programs, arguments)
    programs: Size | int
    arguments: Any


class Claim(NamedTuple):
    programs: Size
    tiles: Size
    cost: int
    groups: int


@dataclass(eq=False)
class Launch:
    """Jobs that do not depend on each other. They share one grid, and so a number of warps."""

    plan: "Plan"
    name: str
    situation: Situation
    tiles: Tiles
    jobs: list[Job] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)

    def add(self, run: Callable, programs: Size | int, arguments: Any) -> None:
        self.jobs.append(Job(run, programs, arguments))

    def tiles_for(self, kind: str) -> Tiles:
        """A job that only rides in this launch gets modest tiles, so that it takes no registers from the main one."""
        modest = 64 if self.plan.card.keeps_weights and self.tiles.resident else 32
        return self.tiles if kind == self.situation.kind else self.tiles._replace(step=modest, block=64)

    def persistent(self, tiles: Size, clocks: int, groups: int = 1) -> Size:
        """The number of programs that loop over `tiles`, each of which takes about `clocks`.

        `groups` such sets of programs do the job. The jobs of a launch divide the GPU by their work, and so go through
        the rows abreast: an input that they share comes from memory once.
        """
        self.claims.append(Claim(Size(f"{self.name}_programs_{len(self.claims)}"), tiles, clocks, groups))
        return self.claims[-1].programs

    def shares(self, capacity: int) -> list[Size]:
        """What each claim gets, if the GPU runs `capacity` programs at once."""
        if len(self.claims) == 1:
            return [smaller(self.claims[0].tiles, max(1, capacity // self.claims[0].groups))]
        groups = sum(claim.groups for claim in self.claims)
        spare = capacity * ceil_div(4 * groups, capacity) - groups  # more waves, if rounding would unbalance one
        work: Any = sum(claim.tiles * (claim.cost * claim.groups) for claim in self.claims)
        return [smaller(claim.tiles, claim.tiles * (claim.cost * spare) // work + 1) for claim in self.claims]

    def values(self) -> list[Pointer | Size]:
        """The kernel's run-time parameters, in order."""
        return [leaf for leaf in leaves(tuple(self.jobs)) if isinstance(leaf, Pointer | Size)]


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    branches = [map_leaves(function, branch) for branch in tree]
    return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)


class Plan:
    """What a pass fills in. `choose` gives the tiles for each launch."""

    layout = LayoutSymbols()

    def __init__(
        self,
        name: str,
        card: Card,
        dtype: torch.dtype,
        precision: str,
        size_class: SizeClass,
        choose: Callable[[Situation], Tiles],
    ) -> None:
        self.name = name
        self.card, self.dtype, self.precision, self.size_class, self.choose = card, dtype, precision, size_class, choose
        self.keeps_infinity = True  # a pass clears this if its products meet a LayerNorm, which makes NaN of infinity
        self.workspace: list[Buffer] = []
        self.results: dict[Symbol, Symbol | None] = {}  # each with the argument that it is shaped like, if any
        self._launches: list[Launch] = []

    @property
    def launches(self) -> list[Launch]:
        return [launch for launch in self._launches if launch.jobs]

    def launch(self, name: str, kind: str, width: int = 0, on_nodes: bool = False) -> Launch:
        """The next launch. Its tiles suit a job of this kind on `width` channels. It is dropped if it gets no job."""
        situation = Situation(self.name, name, kind, width, on_nodes, self.precision, self.size_class)
        self._launches.append(Launch(self, name, situation, self.choose(situation)))
        return self._launches[-1]

    def first_launch(self, before: Launch) -> Launch:
        """A launch that runs before the given one: the first that has a job, or else a new one in front."""
        for launch in self._launches[: self._launches.index(before)]:
            if launch.jobs:
                return launch
        self.launch("prepare", "rows")
        self._launches.insert(0, self._launches.pop())
        return self._launches[0]

    def allocate(self, elements: Size | int, dtype: torch.dtype) -> Pointer:
        """Room in the workspace, from the first launch that names it to the last."""
        self.workspace.append(Buffer(f"work_{len(self.workspace)}", elements * dtype.itemsize))
        return Pointer(self.workspace[-1], dtype)

    def result(self, *shape: Size | int, dtype: torch.dtype | None = None) -> Symbol:
        """A new tensor, by default of the features' dtype."""
        symbol = Symbol(f"result_{len(self.results)}", shape, dtype or self.dtype)
        self.results[symbol] = None
        return symbol

    def gradient_of(self, argument: Symbol) -> Symbol:
        symbol = Symbol(f"result_{len(self.results)}", argument.shape, argument.dtype)
        self.results[symbol] = argument
        return symbol
