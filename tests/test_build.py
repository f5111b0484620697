"""How setup.py finds nvcc and reads TORCH_CUDA_ARCH_LIST."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def build(monkeypatch):
    for package in "ninja", "pybind11", "setuptools":
        pytest.importorskip(package)
    monkeypatch.setattr("setuptools.setup", lambda **_: None)
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "setup.py")))


def test_architectures_from_sm_80_on_are_built(build):
    flags = build.gencode_flags("7.5;8.6 9.0a+PTX")
    assert [flag.rpartition("=")[2] for flag in flags] == ["sm_86", "sm_90a", "compute_90a"]
    assert build.gencode_flags("Hopper") == build.gencode_flags("9.0+PTX")
    with pytest.raises(build.NoCuda, match="no architecture from 8.0 on"):
        build.gencode_flags("7.0;7.5")
    with pytest.raises(SystemExit, match="'sm_90'"):
        build.gencode_flags("sm_90")


def test_a_missing_or_broken_nvcc_is_explained(build, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(build.NoCuda, match="not found in CUDA_HOME"):
        build.cuda_compiler("8.0")
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho unsupported GNU version >&2\nexit 1\n")
    nvcc.chmod(0o755)
    with pytest.raises(build.NoCuda, match="does not work: unsupported GNU version"):
        build.cuda_compiler("8.0")
