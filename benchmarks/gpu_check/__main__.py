"""python -m benchmarks.gpu_check [measure] [prove] [compare]

This process only starts others. It imports neither torch nor the package, which it has yet to build.
"""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.gpu_check.jobs import ROOT, Job, Stage, python
from benchmarks.gpu_check.stages import STAGES, worker


def main(
    stages: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(STAGES)}. The default is all.")] = None,
    out: Annotated[Path, typer.Option(help="Each stage adds a new folder and its archive.")] = ROOT / "runs/gpu-check",
    seconds: Annotated[float, typer.Option(min=30, help="Each stage ends within this time.")] = 480,
    processes: Annotated[int, typer.Option(min=1, help="How many compile at once.")] = min(os.cpu_count() or 1, 16),
    commit: Annotated[str, typer.Option(help="What to record where the tree has no .git.")] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Tiny workloads on Triton's interpreter.")] = False,
) -> None:
    if unknown := set(stages or ()) - set(STAGES):
        raise typer.BadParameter(f"the stages are {', '.join(STAGES)}, not {', '.join(sorted(unknown))}")
    all_passed = True
    for name in stages or STAGES:
        with Stage(name, out.resolve(), seconds, processes, dry_run) as stage:
            if not all(stage.run([job]) for job in _preparation(stage, commit)):
                sys.exit(1)
            STAGES[name](stage)
        all_passed &= stage.passed
    sys.exit(0 if all_passed else 1)


def _preparation(stage: Stage, commit: str) -> list[Job]:
    """Find a GPU, build the package in place, and describe the machine. Nothing else can work if one of these fails."""
    architectures = {"TORCH_CUDA_ARCH_LIST": os.environ.get("TORCH_CUDA_ARCH_LIST", "native")}
    find = Job("find-gpu", python("-c", "import torch; print(torch.cuda.get_device_name())"))
    build = Job("build", python("setup.py", "-q", "build_ext", "--inplace"), architectures)
    describe = Job("machine", worker(stage, "machine", stage.folder / "machine.json", "--commit", commit))
    return [describe] if stage.dry_run else [find, build, describe]


if __name__ == "__main__":
    typer.run(main)
