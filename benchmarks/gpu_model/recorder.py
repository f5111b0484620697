"""Records the kernels that a piece of code would launch, from CPU tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

from benchmarks.gpu_model.records import Buffer, Launch, TorchOp

MATMULS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set", "resize"}
WRITE_ONLY = {"copy", "fill", "zero"}  # these do not read their first argument
SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
# One pass over memory is a fair guess for these, and for what torch tags as pointwise or as a reduction.
STREAMING = WRITE_ONLY | SHAPE_ONLY | {
    "zeros", "ones", "full", "arange", "scalar_tensor", "_to_copy", "clone", "cat", "stack", "constant_pad_nd",
    "repeat", "sum", "mean", "amax", "cumsum", "index", "index_select", "gather", "where", "masked_fill", "gelu",
    "gelu_backward", "native_layer_norm", "native_layer_norm_backward", "slice_backward", "select_backward",
}  # fmt: skip


class OfflineDriver:
    """As much of a driver as compiling takes."""

    def __init__(self, capability: int = 90) -> None:
        self.capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return -self.capability  # keeps these kernels apart from a real device's in Triton's caches

    def get_current_stream(self, device: int) -> int:
        return 0

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a recording has no GPU to give `{name}`. Fix one configuration in place of autotuning, and append "
            "`Launch.from_triton(...)` in place of calling a compiled kernel"
        )


class _TorchRecorder(TorchDispatchMode):
    def __init__(self, launches: list[Launch | TorchOp]) -> None:
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace not in ("aten", "prim", "profiler"):
            return self._look_inside(op, args, kwargs)
        name = op.overloadpacket.__name__.removesuffix("_")
        is_matmul = name in MATMULS and args[0].is_floating_point()
        result = _skip(op, args, kwargs) if is_matmul else op(*args, **kwargs)
        if op.namespace != "aten" or op.is_view or torch.Tag.inplace_view in op.tags or name in NO_KERNEL:
            return result

        given = args[1:] if name in WRITE_ONLY | SHAPE_ONLY else args
        reads = _buffers((given, {key: value for key, value in kwargs.items() if key != "out"}))
        writes = _buffers(args[0] if result is None else result)
        label = f"torch.{name} " + " ".join("x".join(map(str, t.shape)) for t in _tensors(args)[:3])
        if is_matmul:
            left, right = _tensors(args)[-2:]
            flops = 2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1)
            self.launches.append(TorchOp(label, reads, writes, flops))
        elif name == "_local_scalar_dense":
            self.launches.append(TorchOp(label, reads, [], doubts=("the host would wait for the device here",)))
        elif any(buffer.size for buffer in reads + writes):
            known = name in STREAMING or any(tag.name in ("pointwise", "reduction") for tag in op.tags)
            self.launches.append(TorchOp(label, reads, writes, doubts=() if known else ("no cost rule for this op",)))
        return result

    def _look_inside(self, op: Any, args: tuple, kwargs: dict) -> Any:
        """A custom op costs what it launches. Torch turns a mode off inside an op, so this turns it on again."""
        before = len(self.launches)
        with self:
            result = op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if len(self.launches) == before:
            doubts = ("this custom op launched nothing that was recorded",)
            self.launches.append(TorchOp(str(op), _buffers((args, kwargs)), _buffers(result), doubts=doubts))
        return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _buffers(tree: Any) -> list[Buffer]:
    return [Buffer.of(tensor, with_contents=False) for tensor in _tensors(tree)]


def _skip(op: Any, args: tuple, kwargs: dict) -> torch.Tensor:
    """A result of the right shape. Its inputs are mostly unwritten memory, and a CPU can take minutes over them."""
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    shaped = op(*tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args), **kwargs)
    return torch.empty_like(shaped, device="cpu")


@contextmanager
def recording() -> Iterator[list[Launch | TorchOp]]:
    """Inside, `kernel[grid](...)` compiles for sm_90 and is listed, not run. Torch's ops are listed too."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("unset TRITON_INTERPRET: interpreted kernels would go unrecorded, and look free")
    launches: list[Launch | TorchOp] = []
    run = triton.JITFunction.run

    def compile_and_record(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        compiled = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        if not warmup:
            named = {parameter.name: parameter.default for parameter in kernel.params}
            named |= dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            grid = grid(named) if callable(grid) else grid
            launches.append(Launch.from_triton(compiled, grid, [named[name] for name in kernel.arg_names]))
        return compiled

    with (
        mock.patch.object(triton.runtime.driver, "_active", OfflineDriver()),
        mock.patch.object(triton.JITFunction, "run", compile_and_record),
        _TorchRecorder(launches),
    ):
        yield launches
