"""A GPU that is listed but cannot serve gives way to the next best path, and the reason is given once."""

import sys
import warnings
from unittest import mock

import pytest
import torch

from g2n2_ext import backends, devices, use_backend
from g2n2_ext.backends import backend_name
from g2n2_ext.cli.info import info
from g2n2_ext.devices import choose_device


@pytest.fixture(autouse=True)
def forgetful():
    """Each finding is cached for the life of the process."""
    caches = devices.gpu_obstacle, devices.warn_once, backends.triton_obstacle
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def old_driver(monkeypatch):
    """torch counts a GPU, and its first tensor there fails."""
    ones = torch.ones

    def ones_on_cpu_only(*size, device=None, **options):
        if device is not None and torch.device(device).type == "cuda":
            raise RuntimeError("The NVIDIA driver on your system is too old.\nPlease update it.")
        return ones(*size, device=device, **options)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones_on_cpu_only)


def test_the_default_is_the_cpu_if_the_gpu_cannot_start(old_driver):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert choose_device() == choose_device() == torch.device("cpu")
    assert [str(warning.message) for warning in said] == [
        "running on the CPU, because cuda:0 cannot start: The NVIDIA driver on your system is too old."
    ]


def test_a_named_gpu_that_cannot_start_is_refused(old_driver):
    with pytest.raises(ValueError, match="^cuda:0 cannot start: The NVIDIA driver"):
        choose_device("cuda")
    with pytest.raises(ValueError, match="^there is no device 'cuda:1'; this machine has cpu, cuda:0"):
        choose_device("cuda:1")


def test_info_gives_the_reason(old_driver, capsys):
    info()
    shown = " ".join(capsys.readouterr().out.split())
    assert "GPU cuda:0 cannot start: The NVIDIA driver" in shown and "default device cpu" in shown


@pytest.fixture
def hopper(monkeypatch):
    """A GPU that torch can use."""
    monkeypatch.setattr(backends, "gpu_obstacle", lambda index: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    monkeypatch.delenv("CC", raising=False)
    return torch.device("cuda", 0)


def test_triton_without_a_c_compiler_gives_way_to_the_reference(hopper, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.warns(RuntimeWarning, match="plain PyTorch on cuda:0: Triton finds no C compiler") as said:
        assert backend_name(hopper, torch.float32) == backend_name(hopper, torch.bfloat16) == "reference"
    assert len(said) == 1
    with use_backend("triton"), pytest.raises(ValueError, match="finds no C compiler"):
        backend_name(hopper, torch.float32)


def test_triton_serves_only_if_its_driver_starts(hopper, monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("CC", sys.executable)  # any program that exists
    start = mock.Mock(side_effect=[RuntimeError("Python.h: No such file"), None])
    monkeypatch.setattr(triton.runtime, "driver", mock.Mock(**{"active.get_current_target": start}))
    with pytest.warns(RuntimeWarning, match="Triton cannot start: Python.h"):
        assert backend_name(hopper, torch.float32) == "reference"
    backends.triton_obstacle.cache_clear()
    assert backend_name(hopper, torch.float32) == "triton"


def test_a_compiled_function_takes_the_choice_as_a_constant(hopper, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))

    @torch.compile(backend="eager", fullgraph=True)
    def count_letters(tensor):
        return tensor + len(backend_name(hopper, tensor.dtype))

    with pytest.warns(RuntimeWarning, match="compute capability 8.0"):
        assert count_letters(torch.zeros(())) == len("reference")
