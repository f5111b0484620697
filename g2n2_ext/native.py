"""The compiled module, and the one place where a tensor becomes an address."""

import importlib
import os
from typing import Any

import torch  # before the module, so that both use one OpenMP runtime
from torch import Tensor

try:
    C: Any = importlib.import_module("g2n2_ext._C")
except ModuleNotFoundError as error:
    raise ImportError(
        f"{os.path.dirname(__file__)} is a source tree without its compiled module. "
        "Start Python in another folder, or build in place with `pip install -e .`"
    ) from error

INSTRUCTION_SETS: dict[str, int] = C.instruction_sets  # best first


def address(tensor: Tensor | None, dtype: torch.dtype, device_type: str = "cpu") -> int:
    """Where a contiguous tensor starts, or 0 for None. The caller keeps the tensor alive during the native call."""
    if tensor is None:
        return 0
    on_device = tensor.is_cpu if device_type == "cpu" else tensor.is_cuda
    if tensor.dtype != dtype or not on_device or not tensor.is_contiguous():
        raise ValueError(
            f"a native kernel needs a contiguous {dtype} tensor on {device_type}, "
            f"not {tensor.dtype} on {tensor.device} with strides {tensor.stride()}"
        )
    return tensor.data_ptr()
