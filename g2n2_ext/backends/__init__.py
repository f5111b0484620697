"""The one place that decides which code serves a device and a dtype."""

import functools
import importlib
import importlib.util
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from g2n2_ext.backends.contract import Kernels
from g2n2_ext.backends.cpu import CpuKernels
from g2n2_ext.devices import first_line, gpu_obstacle, warn_once
from g2n2_ext.native import INSTRUCTION_SETS
from g2n2_ext.torch_internals import constant_when_compiled

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
CPU_FLOATS = (torch.float32, torch.float64)  # what the CPU kernels compute in
CPU_BACKENDS = ("avx512", "avx2", "baseline")  # this processor runs those in INSTRUCTION_SETS
BACKENDS = ("reference", "triton", *INSTRUCTION_SETS)
_BEST_INSTRUCTION_SET = next(iter(INSTRUCTION_SETS))

# Tests and the cost model set `backends.triton_on_cpu = True` to send CPU tensors to the Triton back end without the
# interpreter. They must then stand in for its driver. Nothing else needs patching.
triton_on_cpu = False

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


def forced_backend() -> str | None:
    """The name that `use_backend` has in force. That back end raises where it would otherwise fall back."""
    return _forced


def instruction_set() -> str:
    """The build of the CPU kernels in use."""
    return _forced if _forced in INSTRUCTION_SETS else _BEST_INSTRUCTION_SET


@functools.cache
def triton_obstacle(index: int) -> str | None:
    """Why the GPU of this index cannot run the Triton kernels."""
    if obstacle := gpu_obstacle(index):
        return obstacle
    if torch.version.hip or torch.cuda.get_device_capability(index) < (8, 0):
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or more"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    # Triton builds its driver and its launchers in C. The driver may be in its cache when a launcher is not.
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton finds no C compiler; install gcc, or name one in CC"
    try:
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # such as a failed build for want of Python.h, or no libcuda.so
        return f"Triton cannot start: {first_line(error)}"
    return None


@constant_when_compiled
def _gpu_backend(index: int | None) -> str:
    index = torch.cuda.current_device() if index is None else index
    if (obstacle := triton_obstacle(index)) is None:
        return "triton"
    if _forced == "triton":
        raise ValueError(f"the triton back end cannot run on cuda:{index}: {obstacle}")
    warn_once(f"the pair ops run as plain PyTorch on cuda:{index}: {obstacle}")
    return "reference"


def backend_name(device: torch.device, dtype: torch.dtype) -> str:
    """Which of `BACKENDS` the pair ops use. On a CPU, half types go through the float32 kernels."""
    kind = device.type
    name = _forced or (_BEST_INSTRUCTION_SET if kind == "cpu" and not triton_on_cpu else "triton")
    if name == "reference" or (dtype == torch.float64 and (kind != "cpu" or name == "triton")):
        return "reference"
    if name == "triton" and kind != "cpu":
        return _gpu_backend(device.index) if kind == "cuda" else "reference"
    _check_device(name, kind == "cpu", kind == "cuda")
    return name


def check_backend(name: str, features: Tensor) -> None:
    """Raise unless the back end of this name has kernels for these features as they are."""
    if name == "reference":
        return
    if name != "triton" and name not in CPU_BACKENDS:
        raise ValueError(f"backend must be one of reference, triton, {', '.join(CPU_BACKENDS)}, not {name!r}")
    _check_device(name, features.is_cpu, features.is_cuda)
    if features.dtype == torch.float64 if name == "triton" else features.dtype not in CPU_FLOATS:
        raise TypeError(f"the {name} back end has no kernels for {features.dtype}")


def _check_device(name: str, is_cpu: bool, is_cuda: bool) -> None:
    if name != "triton":
        if not is_cpu:
            raise ValueError(f"the {name} back end needs CPU tensors")
    elif not (is_cuda or (is_cpu and (triton_on_cpu or os.environ.get("TRITON_INTERPRET") == "1"))):
        raise ValueError("the triton back end needs CUDA tensors, or TRITON_INTERPRET=1")


@functools.cache
def load(name: str) -> Kernels:
    """A back end's functions. A program exported on a wider processor gets this one's best."""
    if name in CPU_BACKENDS:
        return CpuKernels(INSTRUCTION_SETS.get(name, INSTRUCTION_SETS[_BEST_INSTRUCTION_SET]))
    return importlib.import_module("g2n2_ext.kernels" if name == "triton" else "g2n2_ext.backends.reference")
