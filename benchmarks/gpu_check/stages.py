"""The three stages. In each, the most valuable work comes first, and nothing else runs while something is timed."""

import json
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_check.jobs import ROOT, Command, Job, Stage, python
from benchmarks.gpu_check.workloads import precisions, workloads

ONE_CORE = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # for jobs that run side by side
COUNTED_KERNELS = 5
EAGER_BASELINES = ("dense", "packed", "looped")
COMPILED_BASELINES = ("looped-compiled", "packed-compiled", "dense-compiled")  # the slowest to compile first


class Run(NamedTuple):
    workload: str
    precision: str

    def __str__(self) -> str:
        return f"{self.workload}-{self.precision}"


def worker(stage: Stage, *arguments: str | Path | float) -> Command:
    return python("-m", "benchmarks.gpu_check.worker", *["--dry-run"] * stage.dry_run, *arguments)


def _runs(stage: Stage, precision: str) -> list[Run]:
    return [Run(workload, precision) for workload in workloads(stage.dry_run)]


def measure(stage: Stage) -> None:
    """Each workload's check, times and machine code, then hardware counters for the slowest kernels."""
    runs = [run for precision in precisions(stage.dry_run) for run in _runs(stage, precision)]
    with tempfile.TemporaryDirectory() as caches:

        def own_cache(run: Run) -> dict[str, str]:
            """It starts empty, so it ends up with the kernels of this run and no others."""
            return ONE_CORE | {"TRITON_CACHE_DIR": str(Path(caches, str(run)))}

        compiling = [Job(f"compile-{r}", worker(stage, "step", *r), own_cache(r), may_be_cut=True) for r in runs]
        stage.run(compiling, stage.processes, until=0.45)
        for run in runs:
            command = worker(stage, "measure", *run, stage.folder / f"{run}.json")
            stage.run([Job(f"measure-{run}", command, own_cache(run), share=0.15)], until=0.9)
            _save_machine_code(Path(caches, str(run)), stage.folder / "machine-code" / str(run))

        results = {run: json.loads(p.read_text()) for run in runs if (p := stage.folder / f"{run}.json").exists()}
        (stage.folder / "counters").mkdir()
        for number, (kernel, run) in enumerate(slowest_kernels(results), 1):
            # The clocks stay as they are, so the counters describe the times above and the card is left as found.
            profiler = ["ncu", "--clock-control", "none", "--profile-from-start", "off", "--set", "full"]
            profiler += ["--kernel-name", kernel, "--launch-count", "3", "--page", "raw", "--csv"]
            profiler += ["--export", str(stage.folder / "counters" / f"{number}-{run}")]
            command = [*([] if stage.dry_run else profiler), *worker(stage, "step", *run, "--profiled")]
            stage.run([Job(f"counters-{number}-{run}", command, own_cache(run), share=0.1)])


def slowest_kernels(results: dict[Run, dict[str, Any]]) -> list[tuple[str, Run]]:
    """Our kernels with the largest shares of a step, summed over the runs, each with the run of its largest share."""
    shares: dict[str, Counter[Run]] = {}
    for run, result in results.items():
        launches = result.get("kernels", [])
        step_time = sum(launch["us"] for launch in launches)
        for launch in launches:
            if launch["ours"]:
                shares.setdefault(launch["name"], Counter())[run] += launch["us"] / step_time
    names = sorted(shares, key=lambda name: -shares[name].total())[:COUNTED_KERNELS]
    return [(name, max(shares[name], key=shares[name].__getitem__)) for name in names]


def _save_machine_code(cache: Path, folder: Path) -> None:
    """Each kernel's cubin, which `nvdisasm` reads anywhere, and Triton's record of its warps and shared memory."""
    for cubin in cache.glob("*/*.cubin"):
        folder.mkdir(parents=True, exist_ok=True)
        for file in filter(Path.exists, (cubin, cubin.with_suffix(".json"))):
            shutil.copy(file, folder / f"{file.stem}-{file.parent.name[:8]}{file.suffix}")


def prove(stage: Stage) -> None:
    """The CUDA tests. Then, on the kernels that those compiled, the sanitizers beside the tests that fill the GPU."""

    def tests(name: str, selection: str, processes: int) -> Job:
        chosen = ["-m", "cuda", "-k", selection]
        if stage.dry_run:
            chosen = ["tests/test_cuda_guarantees.py", "-k", f"pair_matmul and {selection}"]
        options = ["-q", "--tb=short", "--continue-on-collection-errors", "-p", "benchmarks.gpu_check.pytest_plugin"]
        options += ["-n", str(processes), "--maxschedchunk", "4", "--max-worker-restart", "100"]
        options += [f"--outcomes={stage.folder / name}.jsonl"]
        return Job(name, python("-m", "pytest", *chosen, *options), ONE_CORE)

    def sanitized(tool: str) -> Job:
        launches = python("-m", "tests.kernels.launch_all")
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *launches]
        if stage.dry_run:
            command = list(python("-c", "import tests.kernels.launch_all"))
        # Without the caching allocator, each tensor is an allocation of its own, whose bounds the sanitizer knows.
        return Job(tool, command, ONE_CORE | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})

    stage.run([tests("tests", "not two_billion", stage.processes)], until=0.72)
    last = [sanitized("memcheck"), tests("large-tests", "two_billion", 1), sanitized("racecheck")]
    stage.run(last, at_once=min(len(last), stage.processes))


def compare(stage: Stage) -> None:
    """Tuning, the baselines in float32, the solver, an epoch, and the baselines in half precision."""
    full, half = (_runs(stage, precision) for precision in precisions(stage.dry_run))
    tuning = ["--widths", "16,32,64", "--precision", "float32", "--seconds", str(round(0.13 * stage.seconds))]
    stage.run([Job("tune", python("-m", "g2n2_ext", "tune", *tuning, *["--help"] * stage.dry_run), share=0.2)])

    contenders = ["ours", *COMPILED_BASELINES[: 1 if stage.dry_run else None]]
    compiling = [
        Job(f"compile-{run}-{name}", worker(stage, "step", *run, "--contender", name), ONE_CORE, may_be_cut=True)
        for runs in (full, half)
        for name in contenders
        for run in runs
    ]
    compiled = stage.run(compiling, stage.processes, until=0.52)

    def baselines(run: Run) -> Job:
        """A baseline that is not compiled yet is left out, since it would compile alone, on one core."""
        names = [*EAGER_BASELINES, *(name for name in COMPILED_BASELINES if f"compile-{run}-{name}" in compiled)]
        return Job(f"baselines-{run}", worker(stage, "compare", *run, stage.folder / f"{run}.json", *names), share=0.1)

    solver = ["solver-dropin", "--seconds", "0"] if stage.dry_run else ["solver-batches", "matching-pairs"]
    solving = Job(
        "solver", python("-m", "g2n2_ext", "bench", *solver, "--json", stage.folder / "solver.json"), share=0.1
    )
    epoch = Job("epoch", python("benchmarks/epoch_time.py", *_epoch_data(stage.dry_run), "--epochs", 1), share=0.2)
    stage.run([*map(baselines, full), solving, epoch, *map(baselines, half)])


def _epoch_data(dry_run: bool) -> list[str | Path]:
    """QM9 where `G2N2_DATA` has it, and else the task that needs no data."""
    molecules = Path(os.environ.get("G2N2_DATA", ROOT), "qm9/qm9_10k.npz").resolve()
    if molecules.exists() and not dry_run:
        return [molecules, "--qm9", "--batch-size", "512", "--batch-size", "32"]
    return ["cycles"]


STAGES = {"measure": measure, "prove": prove, "compare": compare}
