"""The checks that all pair ops share, and the choice of dtype and back end for one call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from g2n2_ext.backends import FLOATS, backend_name
from g2n2_ext.layout import PairLayout
from g2n2_ext.native import INSTRUCTION_SETS
from g2n2_ext.torch_internals import CPU_HAS_BFLOAT16_PRODUCTS, is_transformed

WIDE_IN_BFLOAT16 = 64


class Plan:
    """How one call runs. Building it checks the features against the layout and each other.

    Attributes:
        dtype: of the results.
        backend: one of `backends.BACKENDS`.
        transformed: a `torch.func` transform or forward-mode AD is active, which only plain PyTorch can serve.
    """

    def __init__(
        self,
        layout: PairLayout,
        pairs: Mapping[str, Tensor],
        nodes: Mapping[str, Tensor],
        follows_autocast: bool = True,
    ) -> None:
        check_layout(layout)
        for name, tensor in pairs.items():
            layout.check_pairs(name, tensor)
        for name, tensor in nodes.items():
            layout.check_nodes(name, tensor)
        features = {**pairs, **nodes}
        self._lead_name, lead = next(iter(features.items()))
        self._lead_dtype, self._device = lead.dtype, lead.device
        kind = "cpu" if lead.is_cpu else lead.device.type
        self.autocast = kind != "meta" and torch.is_autocast_enabled(kind) and lead.dtype != torch.float64
        for name, tensor in features.items():
            if tensor is lead or tensor.dtype != lead.dtype:
                self._check_dtype(name, tensor)
            if tensor.shape[1] == 0:
                raise ValueError(f"{name} must have at least one channel")
        self.dtype = torch.get_autocast_dtype(kind) if self.autocast and follows_autocast else lead.dtype
        self.transformed = is_transformed()
        self.backend = "reference" if self.transformed else backend_name(self._device, self.dtype)
        self._work = torch.float32 if self.dtype.itemsize < 4 and self.backend in INSTRUCTION_SETS else self.dtype

    def _check_dtype(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype not in FLOATS:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {tensor.dtype}")
        if tensor.dtype != self._lead_dtype and not (self.autocast and tensor.dtype != torch.float64):
            raise TypeError(f"{name} is {tensor.dtype}, but {self._lead_name} is {self._lead_dtype}")

    def check_weights(
        self, names: Sequence[str], weights: Sequence[Any], shapes: Sequence[tuple[int, ...]], prefix: str = ""
    ) -> None:
        """Each weight must have its shape, or be None."""
        for name, weight, shape in zip(names, weights, shapes, strict=True):
            if weight is None:
                continue
            if not isinstance(weight, Tensor):
                raise TypeError(f"{prefix}{name} must be a tensor, not {type(weight).__name__}")
            if weight.shape != shape:
                found = list(weight.shape)
                raise ValueError(f"{prefix}{name} must have shape {list(shape)} for these inputs, not {found}")
            if weight.device != self._device:
                raise ValueError(f"{prefix}{name} is on {weight.device}, but {self._lead_name} is on {self._device}")
            if weight.dtype != self._lead_dtype:
                self._check_dtype(prefix + name, weight)

    def prefers_library(self, inputs: int, outputs: int) -> bool:
        """Whether to leave a linear map to torch: wide products in native bfloat16 beat our float32 ones."""
        on_vectors = self.dtype == torch.bfloat16 and self.backend in INSTRUCTION_SETS and CPU_HAS_BFLOAT16_PRODUCTS
        return self.backend == "reference" or (on_vectors and min(inputs, outputs) >= WIDE_IN_BFLOAT16)

    def feature(self, tensor: Tensor) -> Tensor:
        """In the dtype that the back end computes in."""
        return tensor if tensor.dtype == self._work else tensor.to(self._work)

    def weights(self, checked: Sequence[Any]) -> Sequence[Any]:
        """Likewise, except that the Triton kernels convert weights as they load them."""
        if self.backend == "triton" or (self._lead_dtype == self._work and not self.autocast):
            return checked
        return [None if weight is None else self.feature(weight) for weight in checked]

    def result(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.dtype == self.dtype else tensor.to(self.dtype)


def cpu_backend(tensor: Tensor) -> str | None:
    """For the ops that only a CPU has kernels for: the back end that takes this tensor as it is, if there is one."""
    if not tensor.is_cpu or tensor.dtype not in (torch.float32, torch.float64) or is_transformed():
        return None
    backend = backend_name(tensor.device, tensor.dtype)
    return backend if backend in INSTRUCTION_SETS else None


def check_layout(layout: PairLayout) -> None:
    if not isinstance(layout, PairLayout):
        raise TypeError(f"layout must be a PairLayout, not {type(layout).__name__}")


def free_size(name: str, weight: Tensor, dims: int = 2, axis: int = 0) -> int:
    """A size that the caller chooses through a weight's shape."""
    if not isinstance(weight, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(weight).__name__}")
    if weight.dim() != dims or weight.shape[axis] == 0:
        raise ValueError(f"{name} must have {dims} dimensions, none empty, not shape {list(weight.shape)}")
    return weight.shape[axis]
