"""A GPU that is listed but cannot serve gives way to the next best path, and the reason is given once."""

import warnings

import pytest
import torch

from g2n2_ext import devices
from g2n2_ext.devices import choose_device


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
    caches = devices.gpu_obstacle, devices.warn_once
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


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
