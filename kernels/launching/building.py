"""Builds a plan for one call: describes it with symbols, finds tiles that compile well, and binds the kernels."""

import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from g2n2_ext.devices import first_line
from g2n2_ext.kernels.launching import compiling, winners
from g2n2_ext.kernels.launching.cards import card_of
from g2n2_ext.kernels.launching.plan import Plan, leaves
from g2n2_ext.kernels.launching.source import write_function
from g2n2_ext.kernels.launching.symbols import Symbol
from g2n2_ext.kernels.launching.tiles import Situation, SizeClass, Tiles, shortlist

INTERPRETED = triton.knobs.runtime.interpret


class Unusable(Exception):
    """Why a plan must not run."""


class Built(NamedTuple):
    run: Callable
    plan: Plan
    arguments: list[Symbol]
    results: Any
    bound: list[compiling.Bound]


def rows_of(unit: str, layout: Any, named: Mapping[str, Any]) -> Any:
    """The rows of a tensor of "pairs" or "nodes", or of the "rows" or "segments" of an op that takes `of_pairs`."""
    if unit in ("rows", "segments"):
        unit = {"rows": ("nodes", "pairs"), "segments": ("graphs", "nodes")}[unit][named["of_pairs"]]
    return 0 if unit == "saved" else getattr(layout, f"num_{unit}")


def precision_of(dtype: torch.dtype) -> str:
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return str(dtype).removeprefix("torch.")


def _symbols(named: Mapping[str, Any], units: Mapping[str, str]) -> dict[str, Any]:
    def symbol(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return type(value)(*[symbol(f"{name}_{field}", weight) for field, weight in value._asdict().items()])  # type: ignore[attr-defined]
        if not isinstance(value, Tensor):
            return value
        shape = (rows_of(units[name], Plan.layout, named), *value.shape[1:]) if name in units else tuple(value.shape)
        return Symbol(name, shape, value.dtype)

    return {name: symbol(name, value) for name, value in named.items() if name != "layout"}


def build(
    describe: Callable,
    named: Mapping[str, Any],
    units: Mapping[str, str],
    size_class: SizeClass,
    preferred: Mapping[str, Tiles] | None = None,
) -> Built:
    """A launch whose kernel is miscompiled, needs too much shared memory or spills moves down its shortlist.

    It starts from the `preferred` tiles for its situation, which are by default the winners of `g2n2 tune`.
    """
    card, symbols = card_of(named["layout"].device), _symbols(named, units)
    features_first = tuple(
        symbols[name] for name in sorted(symbols, key=lambda name: (name not in units, name == "weights"))
    )
    arguments = [leaf for leaf in leaves(features_first) if isinstance(leaf, Symbol)]
    dtype = arguments[0].dtype
    choices = dict(winners.of(card) if preferred is None else preferred)
    tried: dict[Situation, dict[Tiles, compiling.Compiled]] = {}

    def choose(situation: Situation) -> Tiles:
        return choices.get(str(situation)) or shortlist(situation, card)[0]

    while True:
        plan = Plan(describe.__name__, card, dtype, precision_of(dtype), size_class, choose)
        results = describe(plan, **symbols)
        if INTERPRETED:
            bound = [compiling.bind_interpreted(launch) for launch in plan.launches]
            break
        with _from_triton():
            compiled = compiling.compile_launches(plan.launches)
        for each in compiled:
            situation = each.launch.situation
            tried.setdefault(situation, {})[each.launch.tiles] = each
            choices[str(situation)] = _next_choice(each, tried[situation])
        if all(choose(launch.situation) == launch.tiles for launch in plan.launches):
            with _from_triton():
                bound = [compiling.bind(each) for each in compiled]
            break
    return Built(write_function(plan, arguments, results, bound), plan, arguments, results, bound)


@contextmanager
def _from_triton() -> Iterator[None]:
    try:
        yield
    except (triton.TritonError, RuntimeError, subprocess.SubprocessError) as error:
        cause: Any = error
        while cause.__cause__:  # Triton wraps an error once for each device function on the way to it
            cause = cause.__cause__
        raise Unusable(f"Triton could not compile or load it: {first_line(cause)}") from error


def _next_choice(latest: compiling.Compiled, tried: Mapping[Tiles, compiling.Compiled]) -> Tiles:
    launch = latest.launch
    if latest.is_safe and not latest.findings.spill_bytes:
        return launch.tiles
    for tiles in shortlist(launch.situation, launch.plan.card):
        if tiles not in tried:
            return tiles
    safe = [each for each in tried.values() if each.is_safe]
    if not safe:
        raise Unusable(
            f"no tiles for its launch {launch.name!r} fit this GPU and compile without a known fault of ptxas"
        )
    return min(safe, key=lambda each: each.findings.spill_bytes).launch.tiles
