"""Prints the bytes that a plan hands to the driver, and those that Triton's own way to launch does."""

import ctypes
import json
from unittest import mock

import torch

from benchmarks.gpu_model.null_driver import null_gpu
from g2n2_ext import PairLayout, pair_matmul, use_backend
from g2n2_ext.kernels.launching import compiling
from g2n2_ext.kernels.launching.plan import leaves
from g2n2_ext.kernels.launching.symbols import Pointer, Size

CONFIG_BYTES = 28  # a CUlaunchConfig starts with the grid, the block and the shared memory


def with_values(example, symbol, values):
    """Triton's arguments, with real values in place of the examples."""
    if isinstance(symbol, tuple):
        branches = [with_values(*pair, values) for pair in zip(example, symbol, strict=False)]
        return (*branches, *example[len(symbol) :])
    return next(values) if isinstance(symbol, Pointer | Size) else example


def main():
    handed, sizes, bind = [], [], compiling.bind

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, parameters):
        pieces = [ctypes.string_at(parameters[k], size) for k, size in enumerate(sizes)]
        handed.append([piece.hex() for piece in (ctypes.string_at(config, CONFIG_BYTES), *pieces)])

    def bind_both(compiled):
        ours, launch = bind(compiled), compiled.launch
        kinds = [kind for kind in leaves(tuple(compiled.kernel.src.signature.values())) if kind != "constexpr"]

        def launcher(programs, across, deep, stream, *passed):
            sizes[:] = [4 if kind == "i32" else 8 for kind in kinds] + [8, 8]  # and two scratch pointers
            ours.launcher(programs, across, deep, stream, *passed)
            jobs, *constants = compiling.example_arguments(launch)
            values = iter(passed[-1] if ours.takes_tuple else passed[len(ours.fixed) :])
            compiled.kernel[(programs, 1, 1)](with_values(jobs, tuple(launch.jobs), values), *constants, stream=stream)

        return ours._replace(launcher=launcher)

    with null_gpu() as library, mock.patch.object(compiling, "bind", bind_both), use_backend("triton"):
        ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
        layout = PairLayout.from_sizes([3, 70])
        pair_matmul(torch.empty(layout.num_pairs, 3), torch.empty(layout.num_pairs, 3), layout)
    print(json.dumps({"ours": handed[::2], "triton": handed[1::2]}))


if __name__ == "__main__":
    main()
