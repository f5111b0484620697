import os
import signal
from pathlib import Path

import pytest
import torch

from g2n2_ext import use_backend
from tests import interpreter
from tests.targets import TARGETS

if not torch.cuda.is_available():
    interpreter.start()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Each back end, at each dtype and precision. Fresh tensors hold NaN, so that an unwritten element shows."""
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoned(getattr(owner, name)))
    torch.set_float32_matmul_precision(request.param.precision)
    with use_backend(request.param.backend):
        yield request.param
    torch.set_float32_matmul_precision("highest")


def poisoned(allocate):
    def allocate_poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() and not tensor.requires_grad else tensor

    return allocate_poisoned


@pytest.fixture
def data_folder():
    """The public data sets (tu/, qm9/, ged/, graph6/), which the repository does not ship."""
    if "G2N2_DATA" not in os.environ:
        pytest.skip("G2N2_DATA does not name a folder of public data sets")
    return Path(os.environ["G2N2_DATA"])


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    # A shell's background job ignores Ctrl-C, and the tests that send it would then hang.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
