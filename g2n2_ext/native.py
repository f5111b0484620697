"""The compiled module, and when a tensor may become an address."""

import importlib
import os
from collections.abc import Iterable
from typing import Any

import torch  # before the module, so that both use one OpenMP runtime
from torch import Tensor

from g2n2_ext.torch_internals import is_dispatcher_idle, may_be_lazy_zero, may_be_wrapper

try:
    C: Any = importlib.import_module("g2n2_ext._C")
except ModuleNotFoundError as error:
    raise ImportError(
        f"{os.path.dirname(__file__)} is a source tree without its compiled module. "
        "Start Python in another folder, or build in place with `pip install -e .`"
    ) from error

INSTRUCTION_SETS: dict[str, int] = C.instruction_sets  # best first

ORDINARY_TYPES = (Tensor, torch.nn.Parameter)


def are_ordinary(values: Iterable[Any]) -> bool:
    """Whether a kernel may read these tensors behind the dispatcher's back: their memory holds their values, and no
    compiler, mode, transform or profiler is watching."""
    return is_unwatched() and hold_their_values(values)


def is_unwatched() -> bool:
    return not torch.compiler.is_compiling() and is_dispatcher_idle()


def hold_their_values(values: Iterable[Any]) -> bool:
    for value in values:
        if type(value) in ORDINARY_TYPES:
            if value.is_neg() or may_be_lazy_zero(value) or may_be_wrapper(value):
                return False
        elif isinstance(value, Tensor):
            return False
    return True


def addresses(dtype: torch.dtype, *tensors: Tensor | None, device_type: str = "cpu") -> list[int]:
    """Where contiguous tensors start, or 0 for None. The caller keeps them alive during the native call."""
    found, on_cpu = [], device_type == "cpu"
    for tensor in tensors:
        if tensor is None:
            found.append(0)
        elif tensor.dtype is dtype and (tensor.is_cpu if on_cpu else tensor.is_cuda) and tensor.is_contiguous():
            found.append(tensor.data_ptr())
        else:
            raise ValueError(
                f"a native kernel needs a contiguous {dtype} tensor on {device_type}, "
                f"not {tensor.dtype} on {tensor.device} with strides {tensor.stride()}"
            )
    return found


def address(tensor: Tensor | None, dtype: torch.dtype, device_type: str = "cpu") -> int:
    return addresses(dtype, tensor, device_type=device_type)[0]
