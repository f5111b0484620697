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
from collections.abc import Sequence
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
# The names that torch's builder takes.
NAMED_ARCHITECTURES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0;5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0;6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;10.3;12.0;12.1+PTX",
    "Blackwell+Tegra": "11.0",
}
OLDEST_ARCHITECTURE = 80  # the solver's warp reductions need it
DEFAULT_CUDA_HOME = "/usr/local/cuda"


class NoCuda(Exception):
    """Why the CUDA kernels are left out of this build."""


def probe(command: list[str], file_name: str, source: str, libraries: Sequence[str] = ()) -> str | None:
    """Build a small program. Returns the compiler's complaint, or None if it worked."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, file_name)
        path.write_text(source)
        arguments = [*command, path, *libraries, "-o", path.with_suffix(".out")]
        try:
            done = subprocess.run(arguments, capture_output=True, text=True)
        except OSError as error:
            return str(error)
    return (done.stderr.strip() or f"exit status {done.returncode}").splitlines()[0] if done.returncode else None


def output_of(*command: str) -> str:
    """What a program prints, or nothing if it is missing or fails."""
    try:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    except (OSError, subprocess.CalledProcessError):
        return ""


def find_nvcc() -> str:
    """In the places, and the order, of torch's builder."""
    for variable in "CUDA_HOME", "CUDA_PATH":
        if home := os.environ.get(variable):
            if nvcc := shutil.which("nvcc", path=Path(home, "bin")):
                return nvcc
            raise NoCuda(f"nvcc was not found in {variable}")
    if nvcc := shutil.which("nvcc") or shutil.which("nvcc", path=Path(DEFAULT_CUDA_HOME, "bin")):
        return nvcc
    raise NoCuda(f"nvcc was not found on PATH or in {DEFAULT_CUDA_HOME}")


def chosen_architectures(nvcc: str) -> str:
    """TORCH_CUDA_ARCH_LIST, where `native` stands for this machine's GPUs, or for the default if it has none."""
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if asked != "native":
        return asked or DEFAULT_ARCHITECTURES
    listing = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    present = [int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", listing, re.MULTILINE)]
    known = [int(number) for number in re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code"))]
    if not present or not known:
        return DEFAULT_ARCHITECTURES
    numbers = sorted({min(number, max(known)) for number in present})  # a GPU newer than nvcc runs the PTX
    return ";".join(f"{number // 10}.{number % 10}" for number in numbers) + "+PTX"


def gencode_flags(architectures: str) -> list[str]:
    flags = []
    for word in re.findall(r"[^;,\s]+", architectures):
        for entry in NAMED_ARCHITECTURES.get(word, word).split(";"):
            match = re.fullmatch(r"(?P<major>\d+)\.(?P<minor>\d)(?P<suffix>[af]?)(?P<ptx>\+PTX)?", entry)
            if not match:
                raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write entries like 8.6, 9.0+PTX or Hopper")
            number = match["major"] + match["minor"] + match["suffix"]
            if int(match["major"] + match["minor"]) >= OLDEST_ARCHITECTURE:
                flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
            else:  # its PTX is still meant to serve the newer GPUs
                number = str(OLDEST_ARCHITECTURE)
            if match["ptx"]:
                flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    if not flags:
        raise NoCuda("TORCH_CUDA_ARCH_LIST names no architecture from 8.0 on")
    return list(dict.fromkeys(flags))


def cuda_compiler(nvcc: str, architectures: str) -> list[str]:
    """nvcc's host compiler is $CC, as in torch's builder, or its own default if it refuses that one."""
    host_compilers = [["-ccbin", os.environ["CC"]], []] if os.environ.get("CC") else [[]]
    for host_compiler in host_compilers:
        command = [nvcc, *host_compiler, *NVCC_FLAGS, *gencode_flags(architectures)]
        if not (complaint := probe([*command, "-c"], "probe.cu", "__global__ void kernel() {}\n")):
            return command
    raise NoCuda(f"nvcc does not work: {complaint}")


def cuda_runtime(nvcc: list[str]) -> list[str]:
    """Flags with which $CXX links the CUDA runtime. nvcc's own linking would bring another compiler's OpenMP."""
    settings = re.search(r"LIBRARIES=(.*)", output_of(*nvcc, "--dryrun", "module.o"))
    flags = [*shlex.split(settings[1] if settings else ""), "-lcudart_static", "-lrt", "-lpthread", "-ldl"]
    if complaint := probe(CXX, "probe.cpp", 'extern "C" int cudaFree(void*);\nint main() { cudaFree(0); }\n', flags):
        raise NoCuda(f"the CUDA runtime cannot be linked: {complaint}")
    return [*flags, "-Wl,--exclude-libs,ALL"]


def ninja_command(folder: Path) -> list[str]:
    most_jobs = os.environ.get("MAX_JOBS", "")
    program = shutil.which("ninja") or str(Path(ninja.BIN_DIR, "ninja"))
    return [program, "-C", str(folder), *(["-j", most_jobs] if most_jobs.isdigit() else [])]


def text_macro(name: str, text: str) -> str:
    return '-D{}="{}"'.format(name, re.sub(r'["\\$]', "", text))


class NinjaBuild(build_ext):
    """Bindings and csrc/cpu/edit/ are compiled once, other CPU code per instruction set, and csrc/cuda/ by nvcc."""

    def build_extension(self, extension: Extension) -> None:
        has_openmp = not probe([*CXX, "-fopenmp"], "probe.cpp", "#include <omp.h>\nint main() { omp_get_wtime(); }\n")
        openmp = ["-fopenmp"] if has_openmp else []
        cxx = [*CXX, *CXX_FLAGS, *(openmp or ["-Wno-unknown-pragmas"]), f"-I{CSRC}"]
        instruction_sets: dict[str, list[str]] = {"baseline": []}
        if platform.machine().lower() in ("x86_64", "amd64"):
            instruction_sets |= X86_FLAGS
            cxx.append("-DG2N2_X86")
        jobs = [(source, "edit", cxx) for source in sorted(CSRC.glob("cpu/edit/*.cpp"))]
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
        link = [*CXX, "-shared", *openmp, *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
        try:
            program = find_nvcc()
            architectures = chosen_architectures(program)
            nvcc = cuda_compiler(program, architectures)
            libraries = cuda_runtime(nvcc)
        except NoCuda as reason:
            print(f"g2n2_ext: building without the CUDA solver: {reason}", file=sys.stderr)
            bindings.append(text_macro("G2N2_CUDA_NOTE", str(reason)))
            libraries = []
        else:
            bindings += ["-DG2N2_CUDA", text_macro("G2N2_CUDA_NOTE", f"built for {architectures}")]
            jobs += [(source, "cuda", [*nvcc, f"-I{CSRC}"]) for source in sorted(CSRC.glob("cuda/*.cu"))]
        jobs += [(source, "binding", bindings) for source in sorted(CSRC.glob("*.cpp"))]

        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "build.ninja", "w") as file:
            writer = ninja.Writer(file)
            writer.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
            writer.rule("link", "$tool $in $libraries -o $out")
            objects = [f"{source.stem}.{variant}.o" for source, variant, _ in jobs]
            for name, (source, _, command) in zip(objects, jobs, strict=True):
                writer.build(name, "compile", str(source), variables={"tool": ninja.escape(shlex.join(command))})
            linking = {"tool": ninja.escape(shlex.join(link)), "libraries": ninja.escape(shlex.join(libraries))}
            writer.build("module.so", "link", objects, variables=linking)
        subprocess.run(ninja_command(folder), check=True)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "module.so", target)


KERNEL_PACKAGES = ["g2n2_ext.kernels", *(f"g2n2_ext.kernels.{name}" for name in find_packages("kernels"))]

setup(
    packages=sorted({*find_packages(include=["g2n2_ext*"]), *KERNEL_PACKAGES}),
    package_dir={"g2n2_ext.kernels": "kernels"},
    ext_modules=[Extension("g2n2_ext._C", sources=[])],
    cmdclass={"build_ext": NinjaBuild},
)
