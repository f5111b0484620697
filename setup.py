"""Builds g2n2_ext._C with ninja. The module does not link libtorch, so one build serves every torch."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
CXX = shlex.split(os.environ.get("CXX", "c++"))
CXX_FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-fvisibility=hidden", "-Wall"]
NVCC_FLAGS = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden"]
X86_FLAGS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx2", "-mfma", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"],
}
# The baseline's vectors of doubles are wider than its registers, which changes no exported function's ABI.
REAL_FLAGS = {"f32": [], "f64": ["-DG2N2_FLOAT64", "-Wno-psabi"]}
DEFAULT_ARCHITECTURES = "8.0;9.0+PTX"
NAMED_ARCHITECTURES = {"Ampere": "8.0;8.6+PTX", "Ada": "8.9+PTX", "Hopper": "9.0+PTX", "Blackwell": "10.0;12.0+PTX"}


class NoCuda(Exception):
    """Why the CUDA kernels are left out of this build."""


def probe(command: list[str], file_name: str, source: str) -> str | None:
    """Build a small program. Returns the compiler's complaint, or None if it worked."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, file_name)
        path.write_text(source)
        try:
            done = subprocess.run([*command, path, "-o", path.with_suffix(".out")], capture_output=True, text=True)
        except OSError as error:
            return str(error)
    return (done.stderr.strip() or f"exit status {done.returncode}").splitlines()[0] if done.returncode else None


def gencode_flags(architectures: str) -> list[str]:
    for name, numbers in NAMED_ARCHITECTURES.items():
        architectures = architectures.replace(name, numbers)
    flags = []
    for entry in re.findall(r"[^;,\s]+", architectures):
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write entries like 8.6 or 9.0+PTX")
        if int(match[1]) >= 8:  # the solver's warp reductions need sm_80
            number = match[1] + match[2]
            flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
            if match[3]:
                flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    if not flags:
        raise NoCuda("TORCH_CUDA_ARCH_LIST names no architecture from 8.0 on")
    return flags


def cuda_compiler(architectures: str) -> list[str]:
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=str(Path(home, "bin")) if home else None)
    if nvcc is None:
        raise NoCuda("nvcc was not found in CUDA_HOME" if home else "nvcc was not found on PATH")
    command = [nvcc, *NVCC_FLAGS, *gencode_flags(architectures)]
    if complaint := probe(command, "probe.cu", "__global__ void kernel() {}\nint main() {}\n"):
        raise NoCuda(f"nvcc does not work: {complaint}")
    return command


def text_macro(name: str, text: str) -> str:
    return '-D{}="{}"'.format(name, re.sub(r'["\\$]', "", text))


class NinjaBuild(build_ext):
    """csrc/*.cpp is compiled once, csrc/cpu/ once per instruction set, and csrc/cuda/*.cu by nvcc."""

    def build_extension(self, extension: Extension) -> None:
        has_openmp = not probe([*CXX, "-fopenmp"], "probe.cpp", "#include <omp.h>\nint main() { omp_get_wtime(); }\n")
        openmp = ["-fopenmp"] if has_openmp else []
        cxx = [*CXX, *CXX_FLAGS, *(openmp or ["-Wno-unknown-pragmas"]), f"-I{CSRC}"]
        instruction_sets: dict[str, list[str]] = {"baseline": []}
        if platform.machine().lower() in ("x86_64", "amd64"):
            instruction_sets |= X86_FLAGS
            cxx.append("-DG2N2_X86")
        jobs = []
        for isa, flags in instruction_sets.items():
            solver = [*cxx, *flags, f"-DG2N2_ISA={isa}"]
            jobs += [(source, isa, solver) for source in sorted(CSRC.glob("cpu/assignment/*.cpp"))]
            for real, defines in REAL_FLAGS.items():
                command = [*cxx, *flags, *defines, f"-DG2N2_BUILD={isa}::{real}"]
                jobs += [(source, f"{isa}.{real}", command) for source in sorted(CSRC.glob("cpu/pairs/*.cpp"))]

        bindings = [
            *cxx,
            "-O1",
            "-ftree-vectorize",
            f"-I{pybind11.get_include()}",
            f"-I{sysconfig.get_path('include')}",
        ]
        architectures = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or DEFAULT_ARCHITECTURES
        try:
            nvcc = cuda_compiler(architectures)
        except NoCuda as reason:
            print(f"g2n2_ext: building without the CUDA solver: {reason}", file=sys.stderr)
            bindings.append(text_macro("G2N2_CUDA_NOTE", str(reason)))
            link = [*CXX, "-shared", *openmp, *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
        else:
            bindings += ["-DG2N2_CUDA", text_macro("G2N2_CUDA_NOTE", f"built for {architectures}")]
            jobs += [(source, "cuda", [*nvcc, f"-I{CSRC}"]) for source in sorted(CSRC.glob("cuda/*.cu"))]
            link = [*nvcc, "-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL"]
            link += [f"-Xcompiler={flag}" for flag in openmp]
        jobs += [(source, "binding", bindings) for source in sorted(CSRC.glob("*.cpp"))]

        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "build.ninja", "w") as file:
            writer = ninja.Writer(file)
            writer.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
            writer.rule("link", "$tool $in -o $out")
            objects = [f"{source.stem}.{variant}.o" for source, variant, _ in jobs]
            for name, (source, _, command) in zip(objects, jobs, strict=True):
                writer.build(name, "compile", str(source), variables={"tool": ninja.escape(shlex.join(command))})
            writer.build("module.so", "link", objects, variables={"tool": ninja.escape(shlex.join(link))})
        subprocess.run([shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=True)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "module.so", target)


setup(
    packages=sorted({*find_packages(include=["g2n2_ext*"]), "g2n2_ext.kernels"}),
    package_dir={"g2n2_ext.kernels": "kernels"},
    ext_modules=[Extension("g2n2_ext._C", sources=[])],
    cmdclass={"build_ext": NinjaBuild},
)
