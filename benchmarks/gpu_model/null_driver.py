"""Triton's real launcher, on a libcuda that does nothing."""

import ctypes
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

from benchmarks.gpu_model import h100
from benchmarks.gpu_model.absent_gpu import absent_gpu
from benchmarks.gpu_model.recorder import OfflineDriver


class NullDriver(OfflineDriver):
    launcher_cls = CudaLauncher

    def __init__(self) -> None:
        super().__init__()
        self.utils = SimpleNamespace(**vars(CudaUtils()))
        self.utils.load_binary = lambda *_: (1, 1, 32, 0, 1024)  # module, function, registers, spills, most threads
        self.utils.unload_module = lambda module: None
        self.utils.get_device_properties = lambda device: {"max_shared_mem": h100.MOST_SHARED_BYTES}


@contextmanager
def null_gpu() -> Iterator[ctypes.CDLL]:
    """Gives the library. It answers to libcuda's name until the process ends, so use a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
        loaded = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        triton.knobs.nvidia.libcuda_path = folder
        with absent_gpu(NullDriver()):
            yield loaded
