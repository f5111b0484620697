"""Host microseconds of an eager layer step, with Triton's real launcher on a libcuda that does nothing.

python -m benchmarks.gpu_model.host_time [--ppgn] [workload]
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.gpu_model import layer
from benchmarks.gpu_model.null_driver import null_gpu

CALLS, ROUNDS = 20, 40
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def empty_step(leaves: list[torch.Tensor], results: int) -> Callable[[], object]:
    """Autograd's own cost for these tensors, which no launcher can go below."""
    gradients = tuple(map(torch.zeros_like, leaves))

    class Empty(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *given: torch.Tensor) -> tuple[torch.Tensor, ...]:
            ctx.save_for_backward(*given)
            first = given[0].new_empty(given[0].shape)
            return (first,) if results == 1 else (first, given[1].new_empty(given[1].shape))

        @staticmethod
        def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, ...]:
            _ = ctx.saved_tensors
            return gradients

    apply = super(torch.autograd.Function, Empty).apply  # without the wrapper for torch.func
    return lambda: torch.autograd.grad(apply(*leaves), leaves, gradients[:results])


def microseconds(step: Callable[[], object]) -> float:
    start = time.thread_time()
    for _ in range(CALLS):
        step()
    return (time.thread_time() - start) / CALLS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", nargs="?", choices=layer.WORKLOADS, default="mutag")
    layer.add_workload_options(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    # Keep freed memory, as the CUDA allocator does.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
    step, leaves = layer.build_step(layer.chosen_workload(options.workload, options), options.dtype)
    steps = {
        "layer step": step,
        f"empty Function of {len(leaves)} tensors": empty_step(leaves, 1 if options.ppgn else 2),
    }
    with null_gpu():
        step()  # compiles
        rounds = [
            [microseconds(each) for each in steps.values()] for _ in range(ROUNDS)
        ]  # in turns, under the same load
    for label, times in zip(steps, zip(*rounds, strict=True), strict=True):
        print(f"{label:32}{min(times):8.0f} µs (median {statistics.median(times):.0f})")
    print(f"{'ratio':32}{statistics.median(ours / empty for ours, empty in rounds):8.2f}")


if __name__ == "__main__":
    main()
