"""A fixture that runs one test body on every build of the assignment solver."""

from typing import NamedTuple

import pytest
import torch

from g2n2_ext import use_backend
from g2n2_ext.backends import assignment as backend
from g2n2_ext.native import INSTRUCTION_SETS
from tests import emulator

EMULATORS = ["emulator", "emulator_reversed"]


class Solver(NamedTuple):
    device: torch.device
    emulated: bool = False


@pytest.fixture(params=[*INSTRUCTION_SETS, *EMULATORS, pytest.param("cuda", marks=pytest.mark.cuda)])
def solver(request, monkeypatch):
    if request.param == "cuda":
        yield Solver(torch.device("cuda"))
    elif request.param in EMULATORS:
        with emulator.Emulator(emulator.build(), reverse=request.param.endswith("reversed")) as module:
            monkeypatch.setattr(backend, "C", module)
            monkeypatch.setattr(backend, "_vector_bytes", lambda nodes: backend.CUDA_VECTOR_BYTES)
            yield Solver(torch.device("cpu"), emulated=True)
    else:
        with use_backend(request.param):
            yield Solver(torch.device("cpu"))
