"""Writes a plan out as one straight Python function, which is all that runs on the host for a batch.

The function allocates the results and one workspace, computes each distinct size and address once, and calls the
launchers. Walking the plan for every batch would take several times as long as the launches themselves.
"""

import ast
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from g2n2_ext.kernels.launching.compiling import Bound
from g2n2_ext.kernels.launching.plan import Plan
from g2n2_ext.kernels.launching.symbols import ALIGNMENT, Buffer, Pointer, Size, Symbol, round_up

LAYOUT_TENSORS = ("ptr", "pair_ptr", "batch", "diagonal", "source")
BUFFER_ALIGNMENT = 128  # bytes; a cache line


def write_function(plan: Plan, arguments: Sequence[Symbol], results: Any, bound: Sequence[Bound]) -> Callable:
    """`run(stream, layout, num_nodes, num_pairs, *tensors)`, which returns `results` with tensors for the symbols."""
    names = ", ".join(argument.name for argument in arguments)
    features = arguments[0].name
    scope: dict[str, Any] = {"torch": torch, "aligned": _aligned}
    lines = [f"{argument.data} = {argument.name}.data_ptr()" for argument in arguments]
    lines.append(f"if ({' | '.join(str(argument.data) for argument in arguments)}) % {ALIGNMENT}:")
    lines.append(f"    return run(stream, layout, num_nodes, num_pairs, *map(aligned, [{names}]))")
    lines.append("num_graphs = layout.num_graphs")
    used = {value.buffer.address for launch in plan.launches for value in launch.values() if isinstance(value, Pointer)}
    lines += [f"layout_{name}_at = layout.{name}.data_ptr()" for name in LAYOUT_TENSORS if f"layout_{name}_at" in used]
    known = _Known(lines)
    for launch, each in zip(plan.launches, bound, strict=True):
        for claim, share in zip(launch.claims, launch.shares(each.capacity), strict=True):
            lines.append(f"{claim.programs} = {known.name(share)}")
    for result, like in plan.results.items():
        shape = ", ".join(map(known.name, result.shape)) if like is None else ""
        shape += "" if result.dtype == plan.dtype else f", dtype={result.dtype}"
        allocation = f"torch.empty_like({like.name})" if like else f"{features}.new_empty({shape})"
        lines += f"{result.name} = {allocation}", f"{result.data} = {result.name}.data_ptr()"
    _write_workspace(plan, features, known)
    for launch, each in zip(plan.launches, bound, strict=True):
        constants = {f"{launch.name}_{k}": value for k, value in enumerate(each.fixed)}
        scope |= {f"launch_{launch.name}": each.launcher, **constants}
        programs = " + ".join(known.name(job.programs) for job in launch.jobs)
        values = "".join(f"{known.name(value)}, " for value in launch.values())
        given = ", ".join([*constants, f"({values})" if each.takes_tuple else values])
        lines.append(f"launch_{launch.name}({programs}, 1, 1, stream, {given})")
    lines.append(f"return {_literal(results, scope)}")
    source = f"def run(stream, layout, num_nodes, num_pairs, {names}):\n    " + "\n    ".join(lines)
    exec(compile(source, "<launch plan>", "exec"), scope)
    scope["run"].source = source
    return scope["run"]


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


class _Known(ast.NodeTransformer):
    """Gives each distinct operation a variable, so that none is computed twice."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self.names: dict[str, str] = {}

    def name(self, value: Pointer | Size | int) -> str:
        return ast.unparse(self.visit(ast.parse(str(value))))

    def _variable(self, operation: ast.AST) -> ast.Name:
        source = ast.unparse(self.generic_visit(operation))
        if source not in self.names:
            self.names[source] = f"value_{len(self.names)}"
            self.lines.append(f"{self.names[source]} = {source}")
        return ast.Name(self.names[source])

    def visit(self, node: ast.AST) -> Any:
        return self._variable(node) if isinstance(node, ast.BinOp | ast.Call | ast.IfExp) else self.generic_visit(node)


def _lowest_first(lives: Mapping[Buffer, range]) -> list[Buffer]:
    """The order of a good packing for a typical batch: the largest first, each in the lowest gap that fits it."""
    typical: Any = defaultdict(lambda: 64, num_pairs=2**18, num_nodes=2**13)  # 64 programs a job
    sizes = {buffer: eval(str(buffer.num_bytes), {}, typical) for buffer in lives}
    starts: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=lambda buffer: -sizes[buffer]):
        start = 0
        for other in sorted(starts, key=starts.__getitem__):
            if _meet(lives[buffer], lives[other]) and starts[other] < start + sizes[buffer]:
                start = max(start, starts[other] + sizes[other])
        starts[buffer] = start
    return sorted(starts, key=starts.__getitem__)


def _meet(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _write_workspace(plan: Plan, features: str, known: _Known) -> None:
    """Each buffer lies above all earlier ones that it meets in time, so that any batch fits."""
    lives: dict[Buffer, range] = {}
    for time, launch in enumerate(plan.launches):
        for value in launch.values():
            if isinstance(value, Pointer) and value.buffer in plan.workspace:
                lives[value.buffer] = range(lives[value.buffer].start if value.buffer in lives else time, time + 1)
    below: dict[Buffer, set[Buffer]] = {}
    starts: dict[Buffer, str] = {}
    ends: dict[Buffer, str] = {}

    def top_of(buffers: set[Buffer]) -> str:
        tops = sorted(ends[buffer] for buffer in buffers.difference(*[below[other] for other in buffers]))
        return f"max({', '.join(tops)})" if len(tops) > 1 else tops[0] if tops else "0"

    for buffer in _lowest_first(lives):
        met = {other for other in below if _meet(lives[buffer], lives[other])}
        size = known.name(round_up(buffer.num_bytes, BUFFER_ALIGNMENT))
        starts[buffer] = known.name(Size(top_of(met)))
        ends[buffer] = known.name(Size(starts[buffer]) + Size(size))
        below[buffer] = met.union(*[below[other] for other in met])
    if lives:
        known.lines.append(f"workspace = {features}.new_empty({top_of(set(lives))} // {plan.dtype.itemsize})")
        known.lines.append("workspace_at = workspace.data_ptr()")
        known.lines += [f"{buffer.address} = workspace_at + {start}" for buffer, start in starts.items()]


def _literal(tree: Any, scope: dict[str, Any]) -> str:
    if not isinstance(tree, tuple):
        return "None" if tree is None else tree.name
    branches = "".join(f"{_literal(branch, scope)}, " for branch in tree)
    if not hasattr(tree, "_fields"):
        return f"({branches})"
    scope[type(tree).__name__] = type(tree)
    return f"{type(tree).__name__}({branches})"
