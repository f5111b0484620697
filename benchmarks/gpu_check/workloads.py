"""The seven workloads of the cost model, and their stand-in for a dry run."""

import json
from typing import Any

from benchmarks.gpu_check.jobs import ROOT

DRY_RUN = {"tiny": {"node_width": 3, "pair_width": 4, "sizes": "3 2"}}


def workloads(dry_run: bool) -> dict[str, dict[str, Any]]:
    return DRY_RUN if dry_run else json.loads((ROOT / "benchmarks/gpu_model/workloads.json").read_text())


def precisions(dry_run: bool) -> list[str]:
    return ["float32", "float16" if dry_run else "bfloat16"]  # the interpreter's bfloat16 is wrong
