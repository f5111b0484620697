import json
import subprocess
import tarfile

import psutil
import pytest

from benchmarks.gpu_check.jobs import ROOT, Job, Stage, python
from benchmarks.gpu_check.stages import Run, _save_machine_code, slowest_kernels
from benchmarks.gpu_check.worker import median_launches

SLEEPS = "import time; time.sleep(600)"


def statuses(folder):
    return {line["job"]: line["status"] for line in map(json.loads, (folder / "jobs.jsonl").read_text().splitlines())}


def test_a_stage_goes_on_past_failures_and_keeps_its_deadline(tmp_path):
    jobs = [
        Job("crashes", python("-c", "import os; os.abort()")),
        Job("missing", [tmp_path / "no-such-program"]),
        Job("hangs", python("-c", SLEEPS), share=0.0005),
        Job("leaves a child", ["sh", "-c", "sleep 600 & echo $!"]),
    ]
    with Stage("first", tmp_path, seconds=400, processes=2, dry_run=False) as stage:
        assert stage.run(jobs, at_once=2) == {"leaves a child"}
        assert not stage.run([Job("late", python("-c", ""))], until=0)
    assert not stage.passed and statuses(stage.folder) == {
        "crashes": "failed",
        "missing": "failed",
        "hangs": "out of time",
        "leaves a child": "passed",
        "late": "not started",
    }
    child = int(stage.log("leaves a child").read_text())
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.process_iter() if p.pid == child)
    with tarfile.open(tmp_path / "first.tar.xz") as archive:
        assert "first/jobs.jsonl" in archive.getnames()
    assert Stage("first", tmp_path, seconds=400, processes=2, dry_run=False).folder.name == "first-2"


def test_launches_get_their_median_time_and_the_slowest_are_counted():
    def trace(*times):
        launches = zip(("product", "torch's fill", "product", "mlp"), times, strict=False)
        events = [
            {"cat": "kernel", "name": name, "ts": start, "dur": time, "args": {"grid": [start, 1, 1], "stream": 7}}
            for start, (name, time) in enumerate(launches)
        ]
        return [{"cat": "cuda_runtime", "name": "cudaGraphLaunch"}, *reversed(events)]

    launches = median_launches(
        [trace(1, 50, 3, 5), trace(9, 50, 3, 5), trace(7), trace(2, 50, 4, 4)], {"product", "mlp"}
    )
    assert [launch["us"] for launch in launches] == [2, 50, 3, 5]
    assert launches[2] == {"name": "product", "ours": True, "us": 3, "grid": [2, 1, 1]}
    first, second = Run("a", "float32"), Run("b", "float32")
    results = {first: {"kernels": launches}, second: {"kernels": launches[3:]}, Run("cut short", "float32"): {}}
    assert slowest_kernels(results) == [("mlp", second), ("product", first)]


def test_variants_of_a_kernel_keep_their_own_machine_code(tmp_path):
    for name in "AAA/mlp.cubin", "AAA/mlp.json", "AAA/mlp.ttir", "BBB/mlp.cubin":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    _save_machine_code(tmp_path, tmp_path / "saved")
    assert {file.name for file in (tmp_path / "saved").iterdir()} == {"mlp-AAA.cubin", "mlp-AAA.json", "mlp-BBB.cubin"}


def test_a_dry_run_measures_and_checks_a_workload(tmp_path):
    pytest.importorskip("triton")
    command = python("-m", "benchmarks.gpu_check", "measure", "--dry-run", "--out", tmp_path, "--commit", "abc")
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "measure/tiny-float32.json").read_text())
    assert result["faults"] == [] and result["kernels"] and len(result["eager_errors"]) == len(result["tolerances"])
    assert json.loads((tmp_path / "measure/machine.json").read_text())["commit"] == "abc"
    assert any(job.startswith("counters-1") for job in statuses(tmp_path / "measure"))
