"""A real call of every registered pair op."""

from functools import partial

from torch.utils._python_dispatch import TorchDispatchMode

import g2n2_ext as ext
from g2n2_ext import PairLayout
from tests.ops import cases
from tests.targets import Target, outputs_and_gradients


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "g2n2_ext":
            self.calls[op] = args
        return op(*args, **(kwargs or {}))


def record_every_op(device):
    target, layout = Target("any", device.type), PairLayout.from_sizes([2, 0, 3], device)
    layer = ext.nn.G2N2Layer(2, 3, 3, 2).to(device)
    with RecordOps() as recorded:
        for case in cases.EACH_OP.values():
            outputs_and_gradients(partial(case.op, layout), case.inputs(target, layout))
        outputs_and_gradients(lambda *inputs: layer(*inputs, layout), [target.randn(5, 2), target.randn(13, 3)])
        outputs_and_gradients(partial(ext.nn.PPGNLayer(3, 2).to(device), layout=layout), [target.randn(13, 3)])
    return recorded.calls
