"""Launches every GPU kernel on ragged batches of odd widths, for compute-sanitizer to watch."""

from functools import partial

import torch

import g2n2_ext as ext
from tests.ops import cases
from tests.targets import Target, outputs_and_gradients


def launch_pair_kernels():
    target = Target("triton", "cuda")
    padded = ext.PairLayout.with_capacity(5, 30, 300, 12, "cuda").refill_([3, 0, 11, 1])
    for layout in (target.layout([3, 0, 1, 70]), padded):
        for case in (*cases.EACH_OP.values(), cases.MORE_WIDTHS["update-67"]):
            outputs_and_gradients(partial(case.op, layout), case.inputs(target, layout))


def launch_assignment_kernels():
    for shape in ((9, 7, 5), (9, 30, 30), (3, 40, 90), (3, 90, 40), (2, 12, 700)):
        cost = torch.rand(shape, device="cuda")
        rows, columns = (torch.randint(size // 2, size + 1, shape[:1], device="cuda") for size in shape[1:])
        ext.linear_assignment(cost, rows, columns, check=False)
    for sizes in ([3, 0, 17], [45, 2, 9]):
        first, second = (ext.PairLayout.from_sizes(order, "cuda") for order in (sizes, sizes[::-1]))
        embeddings = [torch.randn(first.num_nodes, 13, device="cuda") for _ in range(2)]
        for op in (ext.matching_distance, ext.matching_cdist):
            outputs_and_gradients(lambda a, b, op=op, p=first, q=second: op(a, p, b, q), embeddings)


if __name__ == "__main__":
    launch_pair_kernels()
    launch_assignment_kernels()
    torch.cuda.synchronize()
