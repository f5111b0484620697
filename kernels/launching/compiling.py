"""Turns each launch of a plan into a kernel that can be called with plain integers."""

import functools
import os
from collections import namedtuple
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from g2n2_ext.kernels.launching.machine_code import Findings, inspect
from g2n2_ext.kernels.launching.plan import Launch, leaves, map_leaves
from g2n2_ext.kernels.launching.symbols import Pointer, Size


@triton.jit(repr=lambda specialisation: "g2n2_" + specialisation.constants["NAME"])
def run_jobs(jobs, COUNT: tl.constexpr, NAME: tl.constexpr):
    """The only kernel. The first programs run the first job, and so on. `NAME` is what a profiler shows."""
    program = tl.program_id(0)
    for k in tl.static_range(COUNT):
        if COUNT == 1 or (program >= 0) & (program < jobs[k].programs):
            tl.assume(program >= 0)
            jobs[k].run(program, jobs[k].programs, jobs[k].arguments)
        program -= jobs[k].programs


class Compiled(NamedTuple):
    launch: Launch
    kernel: Any  # Triton's CompiledKernel
    findings: Findings

    @property
    def is_safe(self) -> bool:
        return not self.findings.is_miscompiled and self.kernel.metadata.shared <= self.launch.plan.card.shared_bytes

    @property
    def capacity(self) -> int:
        needs = self.launch.tiles.warps, self.findings.registers, self.kernel.metadata.shared
        return self.launch.plan.card.programs_at_once(*needs)


class Bound(NamedTuple):
    """Called as `launcher(programs, 1, 1, stream, *fixed, *values)`, which is how Triton calls its launchers."""

    launcher: Callable
    fixed: tuple[Any, ...]
    capacity: int
    takes_tuple: bool = False  # of the values, in place of `*values`


@dataclass
class _Address:
    """As much of a tensor as Triton looks at."""

    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


def _example(tree: Any) -> Any:
    """Arguments from which Triton assumes only what holds for every batch. It looks for 1 and for multiples of 16."""
    if isinstance(tree, tuple):
        branches = [_example(branch) for branch in tree]
        return _sealed(type(tree))(*branches, tl.constexpr(0)) if hasattr(tree, "_fields") else tuple(branches)
    if isinstance(tree, Pointer):
        return _Address(tree.dtype, 0 if tree.is_aligned else tree.dtype.itemsize)
    if isinstance(tree, Size):
        return 2**32 if tree.multiple % 16 == 0 else 17  # the former are the pitches of planes, and need 64 bits
    return tl.constexpr(tree) if isinstance(tree, int | float | str) else tree


@functools.cache
def _sealed(kind: Any) -> Any:
    """With one more field. After a loop, Triton 3.6 forgets an inner tuple's constants unless a constant follows."""
    return namedtuple(kind.__name__, [*kind._fields, "seal"])


def example_arguments(launch: Launch) -> tuple[Any, int, str]:
    return _example(tuple(launch.jobs)), len(launch.jobs), launch.name


def compile_launches(launches: Sequence[Launch]) -> list[Compiled]:
    """For the current device. Triton's passes and ptxas run outside the interpreter lock, so threads help."""
    with ThreadPoolExecutor(min(len(launches), os.cpu_count() or 1)) as pool:
        with triton.AsyncCompileMode(pool):
            started = [
                run_jobs.warmup(
                    *example_arguments(launch), grid=(1,), num_warps=launch.tiles.warps, num_stages=launch.tiles.stages
                )
                for launch in launches
            ]
        kernels = [kernel.result() if hasattr(kernel, "result") else kernel for kernel in started]
        return [Compiled(*each) for each in zip(launches, kernels, pool.map(inspect, kernels), strict=True)]


def parameter_kinds(kernel: Any) -> list[str]:
    """Triton's names for the types of `Launch.values`."""
    return [kind for kind in leaves(tuple(kernel.src.signature.values())) if kind != "constexpr"]


def bind(compiled: Compiled) -> Bound:
    """Loads a kernel. Its launcher is Triton's, built for the run-time parameters alone: no call walks a constant."""
    kernel, driver = compiled.kernel, triton.runtime.driver.active
    # As a plain integer an address takes the same eight bytes, and none of the launcher's code for tensors.
    kinds = ["u64" if kind.startswith("*") else kind for kind in parameter_kinds(kernel)]
    launcher = driver.launcher_cls(SimpleNamespace(signature=dict(enumerate(kinds))), kernel.metadata)
    loaded = driver.utils.load_binary(kernel.name, kernel.kernel, kernel.metadata.shared, driver.get_current_device())
    no_hooks = None, None, None
    return _unwrapped(Bound(launcher, (loaded[1], kernel.packed_metadata, *no_hooks), compiled.capacity), kernel)


def _unwrapped(bound: Bound, kernel: Any) -> Bound:
    """Skips the Python that Triton puts around its C launcher, by watching once what that passes on."""
    wrapper: Any = bound.launcher
    if kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size or not hasattr(wrapper, "launch"):
        return bound
    in_c, seen = wrapper.launch, []
    grid_and_stream, values = (object(), object(), object(), object()), tuple(object() for _ in parameter_kinds(kernel))
    wrapper.launch = lambda *passed: seen.append(passed)
    wrapper(*grid_and_stream, *bound.fixed, *values)
    wrapper.launch, (passed,) = in_c, seen
    for ending, takes_tuple in ((values, False), ((values,), True)):
        if passed[:4] == grid_and_stream and passed[-len(ending) :] == ending:
            return Bound(in_c, passed[4 : -len(ending)], bound.capacity, takes_tuple)
    return bound


def bind_interpreted(launch: Launch) -> Bound:
    """The same call for Triton's interpreter, on addresses of CPU memory."""

    def launcher(programs: int, across: int, deep: int, stream: int, *values: int) -> None:
        remaining = iter(values)

        def argument(leaf: Any) -> Any:
            if isinstance(leaf, Pointer):
                return interpreter._implicit_cvt(_Address(leaf.dtype, next(remaining)))
            return interpreter._implicit_cvt(next(remaining)) if isinstance(leaf, Size) else leaf

        # The interpreter would make tensors of the constants in a tuple, and leaves a list alone.
        run_jobs[(programs,)](list(map_leaves(argument, tuple(launch.jobs))), len(launch.jobs), launch.name)

    return Bound(launcher, (), launch.plan.card.multiprocessors)
