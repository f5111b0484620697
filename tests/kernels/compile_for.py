"""Compile the Triton kernels for a GPU that need not be there: `python -m tests.kernels.compile_for 90`.

The real launchers run on CPU tensors against a stand-in driver, and each launch only compiles. Prints a line of JSON
for each distinct kernel.
"""

import json
import sys
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.kernels.machine_code import inspect

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


class AbsentGpu:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_launches(capability, report):
    """From now on a launch compiles its kernel, and calls `report` with what that needs."""
    from g2n2_ext.kernels import tiles
    from g2n2_ext.ops import plan

    triton.runtime.driver.set_active(AbsentGpu(capability))
    run, seen = triton.JITFunction.run, set()

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            report({"kernel": kernel.name} | inspect(kernel))

    triton.JITFunction.run = compile_only
    tiles.shared_memory = lambda: SHARED_MEMORY[capability]
    plan.backend_name = lambda device, dtype: "triton"


def main(capability):
    from g2n2_ext.nn import G2N2Layer
    from tests.ops import cases
    from tests.targets import Target, outputs_and_gradients

    compile_launches(capability, lambda found: print(json.dumps(found), flush=True))
    single, half = Target("triton"), Target("triton", dtype=torch.bfloat16)
    small, large = single.layout([20, 9]), single.layout([130])
    for target, width, out, layout in (
        (single, 4, 4, large),
        (single, 32, 32, small),
        (single, 32, 128, large),
        (single, 128, 128, large),
        (half, 32, 32, large),
        (half, 64, 64, large),
    ):
        layer = G2N2Layer(width, out, width, out).to(target.dtype)
        inputs = target.randn(layout.num_nodes, width), target.randn(layout.num_pairs, width)
        outputs_and_gradients(partial(layer, layout=layout), inputs)
    for case in (cases.matmul(64), cases.pool(64, "graph", "max"), cases.linear(400, 400, 400, relu=True)):
        outputs_and_gradients(partial(case.op, small), case.inputs(single, small))


if __name__ == "__main__":
    main(int(sys.argv[1]))
