"""Compile the Triton kernels for a GPU that need not be there: `python -m tests.kernels.compile_for 90`.

Plans are built as on that GPU, and nothing is launched. Prints a line of JSON for each launch.
"""

import json
import sys
from functools import partial

import torch

from benchmarks.gpu_model.absent_gpu import compiling_only
from g2n2_ext import pair_attention, use_backend
from g2n2_ext.nn import G2N2Layer, PPGNLayer
from tests.ops import cases
from tests.targets import Target, outputs_and_gradients

MOLECULES, LARGE = [18] * 64, [130]
WITH_DROPOUT = cases.attention(64, 8)._replace(op=lambda layout, *inputs: pair_attention(*inputs, layout, 8, 0.2))


def layer_step(layer, widths, sizes, dtype):
    target = Target("triton", dtype=dtype)
    layout = target.layout(sizes)
    inputs = map(target.randn, (layout.num_nodes, layout.num_pairs)[-len(widths) :], widths)
    outputs_and_gradients(partial(layer.to(dtype), layout=layout), list(inputs))


def op_step(case, sizes, dtype):
    target = Target("triton", dtype=dtype)
    layout = target.layout(sizes)
    outputs_and_gradients(partial(case.op, layout), case.inputs(target, layout))


STEPS = {
    "narrow": partial(layer_step, G2N2Layer(32, 32, 32, 32), (32, 32), MOLECULES, torch.float32),
    "wide": partial(layer_step, G2N2Layer(40, 24, 64, 64), (40, 64), LARGE, torch.bfloat16),
    "ppgn": partial(layer_step, PPGNLayer(5, 20), (5,), LARGE, torch.float16),
    "widest": partial(op_step, cases.node_update(130, 520, 70), MOLECULES, torch.float32),
    "matmul": partial(op_step, cases.matmul(3), LARGE, torch.float32),
    "matvec": partial(op_step, cases.matvec(3, 5), MOLECULES, torch.float16),
    "attention": partial(op_step, WITH_DROPOUT, MOLECULES, torch.float32),
    "triangle": partial(op_step, cases.triangle(64, incoming=False), LARGE, torch.bfloat16),
    "pool": partial(op_step, cases.pool(64, "node", "max"), MOLECULES, torch.float32),
}


def main(capability, names):
    def report(step, compiled, _):
        jobs = [job.run.__name__ for job in compiled.launch.jobs]
        found = {"step": step, "launch": compiled.launch.name, "jobs": jobs, "shared": compiled.kernel.metadata.shared}
        print(json.dumps(found | compiled.findings._asdict()), flush=True)

    for name in names or STEPS:
        with compiling_only(capability, partial(report, name)), use_backend("triton"):
            STEPS[name]()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
