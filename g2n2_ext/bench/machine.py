"""What the measurements ran on, and how fast it can be at best."""

import functools
import importlib.metadata
import math
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

from g2n2_ext.bench.measure import time_step
from g2n2_ext.devices import gpu_obstacle
from g2n2_ext.native import INSTRUCTION_SETS, C

# The tensors' dtype. tf32 is float32 under torch.set_float32_matmul_precision("high"), and autocast is to bfloat16.
PRECISIONS = dict.fromkeys(("float32", "tf32", "autocast"), torch.float32) | {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float64": torch.float64,
}


@contextmanager
def use_precision(name: str) -> Iterator[None]:
    """Give products and convolutions one precision. Left alone, cuDNN uses TF32 where cuBLAS does not."""
    matmul, convolution = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
    torch.backends.cudnn.allow_tf32 = name == "tf32"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        torch.backends.cudnn.allow_tf32 = convolution


def autocast(device: torch.device, precision: str) -> AbstractContextManager:
    """The context of a forward pass."""
    return torch.autocast(device.type, torch.bfloat16) if precision == "autocast" else nullcontext()


def computed_in(precision: str) -> torch.dtype:
    return torch.bfloat16 if precision == "autocast" else PRECISIONS[precision]


@functools.cache
def peak_flops(device: torch.device, precision: str) -> float:
    """FLOP/s, measured now, of a large matrix product. On a CPU, always in float32."""
    size, dtype = (4096, computed_in(precision)) if device.type == "cuda" else (1024, torch.float32)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    products = [lambda: matrix @ matrix]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():  # MKL leaves half of an AMD core idle
        blocked = matrix.to_mkldnn()
        products.append(lambda: torch.ops.aten.mkldnn_linear(blocked, blocked))
    enough = 0 if device.type == "cpu" else math.inf  # one call fills a sample there
    with use_precision(precision):  # the best of several tries, since other work only ever slows one down
        return 2 * size**3 / min(time_step(product, device, 0, enough).seconds for product in products * 5)


def describe_machine() -> dict[str, str]:
    """Versions, the build and the hardware."""
    facts = {name: _version(name) for name in ("g2n2_ext", "torch", "triton", "torch_geometric")}
    gpus = [gpu_obstacle(index) or torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return facts | {
        "python": platform.python_version(),
        "compiler": C.compiler,
        "instruction sets": ", ".join(INSTRUCTION_SETS),
        "OpenMP": "yes" if C.has_openmp else "no",
        "CUDA solver": C.cuda_note if C.has_cuda else f"not built: {C.cuda_note}",
        "processor": _processor(),
        "threads": str(torch.get_num_threads()),
        "GPU": ", ".join(gpus) or "none",
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return match[1] if match else platform.processor() or platform.machine()
