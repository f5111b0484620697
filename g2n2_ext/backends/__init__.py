"""The one place that decides which code serves a device and a dtype."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from g2n2_ext.backends.contract import Kernels
from g2n2_ext.backends.cpu import CpuKernels
from g2n2_ext.backends.from_parts import FromParts
from g2n2_ext.native import INSTRUCTION_SETS

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
BACKENDS = ("reference", "triton", *INSTRUCTION_SETS)
_BEST_INSTRUCTION_SET = next(iter(INSTRUCTION_SETS))
_HAS_TRITON = importlib.util.find_spec("triton") is not None

_forced: str | None = None  # not thread-local: checkpointing repeats forward passes on autograd's threads


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the ops of all threads on one of `BACKENDS`, to test or to compare."""
    global _forced
    if name not in BACKENDS:
        raise ValueError(f"name must be one of {', '.join(BACKENDS)}, not {name!r}")
    before, _forced = _forced, name
    try:
        yield
    finally:
        _forced = before


def instruction_set() -> str:
    """The build of the CPU kernels in use."""
    return _forced if _forced in INSTRUCTION_SETS else _BEST_INSTRUCTION_SET


def _runs_triton(index: int | None) -> bool:
    return _HAS_TRITON and not torch.version.hip and torch.cuda.get_device_capability(index) >= (8, 0)


_runs_triton_cached = functools.cache(_runs_triton)


def backend_name(device: torch.device, dtype: torch.dtype) -> str:
    """Which of `BACKENDS` the pair ops use. On a CPU, half types go through the float32 kernels."""
    if _forced == "reference" or (dtype == torch.float64 and (device.type != "cpu" or _forced == "triton")):
        return "reference"
    if device.type == "cpu":
        if _forced == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError("the triton back end needs CUDA tensors, or TRITON_INTERPRET=1")
        return _forced or _BEST_INSTRUCTION_SET
    if _forced in INSTRUCTION_SETS:
        raise ValueError(f"the {_forced} back end needs CPU tensors, not {device}")
    runs_triton = _runs_triton if torch.compiler.is_compiling() else _runs_triton_cached  # Dynamo warns of caches
    return "triton" if device.type == "cuda" and runs_triton(device.index) else "reference"


@functools.cache
def load(name: str) -> Kernels:
    """A back end's functions."""
    if name in INSTRUCTION_SETS:
        return FromParts(CpuKernels(INSTRUCTION_SETS[name]))  # type: ignore[return-value]
    return importlib.import_module("g2n2_ext.kernels" if name == "triton" else "g2n2_ext.backends.reference")
