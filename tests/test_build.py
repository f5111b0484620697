"""How setup.py finds nvcc, and reads TORCH_CUDA_ARCH_LIST and MAX_JOBS."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def build(monkeypatch):
    for package in "ninja", "pybind11", "setuptools":
        pytest.importorskip(package)
    monkeypatch.setattr("setuptools.setup", lambda **_: None)
    for variable in "CUDA_HOME", "CUDA_PATH", "CC", "MAX_JOBS":
        monkeypatch.delenv(variable, raising=False)
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "setup.py")))


def test_architectures_from_sm_80_on_are_built(build):
    flags = build.gencode_flags("7.5;8.6 9.0a+PTX")
    assert [flag.rpartition("=")[2] for flag in flags] == ["sm_86", "sm_90a", "compute_90a"]
    assert build.gencode_flags("Hopper") == build.gencode_flags("9.0+PTX")
    with pytest.raises(build.NoCuda, match="no architecture from 8.0 on"):
        build.gencode_flags("7.0;7.5")
    with pytest.raises(SystemExit, match="'sm_90'"):
        build.gencode_flags("sm_90")


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def test_every_name_of_torch_is_known(build):
    assert build.gencode_flags("Turing") == ["-gencode=arch=compute_80,code=compute_80"]
    assert build.gencode_flags("Pascal Ampere+Tegra;Ampere") == build.gencode_flags("7.5+PTX;8.7;8.0;8.6+PTX")


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [("echo 8.6; echo 8.0; echo 8.6", "8.0;8.6+PTX"), ("echo 12.0", "9.0+PTX"), ("exit 9", "8.0;9.0+PTX")],
)
def test_native_names_the_gpus_that_are_present(build, monkeypatch, tmp_path, gpus, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "native")
    monkeypatch.setenv("PATH", str(tmp_path))
    program(tmp_path / "nvidia-smi", gpus)
    assert build.chosen_architectures(program(tmp_path / "nvcc", "echo sm_80 sm_86 sm_90")) == expected


def test_nvcc_is_looked_for_where_torch_looks(build, monkeypatch, tmp_path):
    monkeypatch.setitem(build.find_nvcc.__globals__, "DEFAULT_CUDA_HOME", str(tmp_path / "default"))
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    with pytest.raises(build.NoCuda, match="not found on PATH or in"):
        build.find_nvcc()
    assert program(tmp_path / "default/bin/nvcc", "") == build.find_nvcc()
    assert program(tmp_path / "path/nvcc", "") == build.find_nvcc()
    for variable in "CUDA_PATH", "CUDA_HOME":
        monkeypatch.setenv(variable, str(tmp_path / variable))
        with pytest.raises(build.NoCuda, match=f"not found in {variable}"):
            build.find_nvcc()
        assert program(tmp_path / variable / "bin/nvcc", "") == build.find_nvcc()


def test_a_broken_nvcc_is_explained(build, tmp_path):
    with pytest.raises(build.NoCuda, match="does not work: unsupported GNU version"):
        build.cuda_compiler(program(tmp_path / "nvcc", "echo unsupported GNU version >&2; exit 1"), "8.0")


def test_nvcc_uses_cc_unless_it_refuses_it(build, monkeypatch, tmp_path):
    nvcc = program(tmp_path / "nvcc", 'test "$2" != too-new')
    for compiler in "gcc-12", "too-new":
        monkeypatch.setenv("CC", compiler)
        assert (compiler in build.cuda_compiler(nvcc, "8.0")) == (compiler != "too-new")


def test_max_jobs_limits_ninja(build, monkeypatch):
    assert "-j" not in build.ninja_command("build")
    monkeypatch.setenv("MAX_JOBS", "1")
    assert build.ninja_command("build")[-2:] == ["-j", "1"]


OPENMP_SOURCE = """
extern "C" __attribute__((visibility("default"))) int count() {
  int total = 0;
#pragma omp parallel for reduction(+ : total)
  for (int i = 0; i < 100; ++i) total += 1;
  return total;
}
"""
CUDA_SOURCE = "__global__ void kernel() {}\nvoid launch() { kernel<<<1, 1>>>(); }\n"


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_a_module_with_openmp_and_cuda_loads_whichever_compiler_built_it(build, monkeypatch, tmp_path, compiler):
    from setuptools import Distribution, Extension

    if not (shutil.which(compiler) and shutil.which("nvcc")):
        pytest.skip(f"needs {compiler} and nvcc")
    (tmp_path / "cuda").mkdir()
    (tmp_path / "count.cpp").write_text(OPENMP_SOURCE)
    (tmp_path / "cuda" / "kernel.cu").write_text(CUDA_SOURCE)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    for name, value in ("CSRC", tmp_path), ("CXX", [compiler]):
        monkeypatch.setitem(build.find_nvcc.__globals__, name, value)
    extension = Extension("toy", sources=[])
    command = build.NinjaBuild(Distribution({"ext_modules": [extension]}))
    command.build_temp = command.build_lib = str(tmp_path / "build")
    command.ensure_finalized()
    command.build_extension(extension)
    assert (tmp_path / "build" / "kernel.cuda.o").exists()
    load = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).count())"  # elsewhere, as torch has an OpenMP of its own
    assert subprocess.check_output([sys.executable, "-c", load, command.get_ext_fullpath("toy")], text=True) == "100\n"
