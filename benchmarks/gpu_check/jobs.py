"""A stage runs jobs under one deadline. Each job is a process, so a crash or a CUDA fault ends only that job."""

import contextlib
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import tarfile
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

ROOT = Path(__file__).resolve().parents[2]
PACKING_SHARE = 0.04  # of a stage's time, which is kept for stopping jobs and packing the results
GRACE_SECONDS = 3  # between Ctrl-C, on which pytest still prints its failures, and the kill
POLL_SECONDS = 0.05

Command = Sequence[str | Path | float]


def python(*arguments: str | Path | float) -> Command:
    return [sys.executable, *arguments]


@dataclass(frozen=True)
class Job:
    name: str
    command: Command
    environment: Mapping[str, str] = field(default_factory=dict)
    share: float = 1.0  # of the stage's time, that it may take at most
    may_be_cut: bool = False  # whether running out of time is no failure


class _Running(NamedTuple):
    job: Job
    process: subprocess.Popen
    start: float
    end: float


class Stage:
    """Its folder gets each job's output in `logs/` and a line in `jobs.jsonl`, and is packed at the end."""

    def __init__(self, name: str, out: Path, seconds: float, processes: int, dry_run: bool) -> None:
        self.name, self.processes, self.dry_run = name, processes, dry_run
        self.seconds, self.passed = seconds * (1 - PACKING_SHARE), True
        self._start, self._counts = time.monotonic(), Counter[str]()
        folders = (out / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
        self.folder = next(folder for folder in folders if not (folder.exists() or _archive(folder).exists()))
        (self.folder / "logs").mkdir(parents=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with tarfile.open(_archive(self.folder), "w:xz", preset=1) as archive:
            archive.add(self.folder, self.folder.name)
        counts = ", ".join(f"{count} {status}" for status, count in self._counts.items())
        print(f"{self.name}: {counts}, in {time.monotonic() - self._start:.0f} s; see {self.folder}", flush=True)

    def run(self, jobs: Sequence[Job], at_once: int = 1, until: float = 1.0) -> set[str]:
        """Start the jobs in order, and stop them once the share `until` of the time is gone. Returns who passed."""
        deadline, waiting = self._start + until * self.seconds, deque(jobs)
        running: list[_Running] = []
        passed = set()
        try:
            while waiting or running:
                while waiting and len(running) < at_once:
                    if entry := self._launch(waiting.popleft(), deadline):
                        running.append(entry)
                time.sleep(POLL_SECONDS)
                now = time.monotonic()
                statuses = [(entry, entry.process.poll()) for entry in running]
                ended = [(entry, code) for entry, code in statuses if code is not None or now > entry.end]
                _stop([entry.process for entry, _ in ended])
                for entry, code in ended:
                    running.remove(entry)
                    status = "out of time" if code is None else "failed" if code else "passed"
                    self._record(entry.job, status, now - entry.start)
                    if code == 0:
                        passed.add(entry.job.name)
        finally:
            _stop([entry.process for entry in running])
        return passed

    def log(self, job_name: str) -> Path:
        return self.folder / "logs" / f"{job_name}.txt"

    def _launch(self, job: Job, deadline: float) -> _Running | None:
        if (now := time.monotonic()) >= deadline:
            self._record(job, "not started", 0)
            return None
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"} | dict(job.environment)
        if self.dry_run:
            environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        with self.log(job.name).open("w") as log:
            try:
                process = subprocess.Popen(
                    list(map(str, job.command)),
                    cwd=ROOT,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=0,  # so that its own children can be stopped with it
                )
            except OSError as error:
                print(error, file=log, flush=True)
                self._record(job, "failed", 0)
                return None
        return _Running(job, process, now, min(deadline, now + job.share * self.seconds))

    def _record(self, job: Job, status: str, seconds: float) -> None:
        self._counts[status] += 1
        self.passed &= status == "passed" or (job.may_be_cut and status != "failed")
        line = {"job": job.name, "status": status, "seconds": round(seconds, 1)}
        with (self.folder / "jobs.jsonl").open("a") as file:
            print(json.dumps(line | {"command": shlex.join(map(str, job.command))}), file=file)
        output = self.log(job.name).read_text(errors="replace") if status != "not started" else ""
        last_line = output.strip().rpartition("\n")[2][:120]
        print(f"{time.monotonic() - self._start:4.0f} s  {job.name}: {status}  {last_line}".rstrip(), flush=True)


def _archive(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.tar.xz")


def _stop(processes: Sequence[subprocess.Popen]) -> None:
    """End these processes, if they still run, and whatever they started."""

    def send(signal_number: int) -> None:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal_number)

    send(signal.SIGINT)
    end = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < end and any(process.poll() is None for process in processes):
        time.sleep(POLL_SECONDS)
    send(signal.SIGKILL)
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver must not hold the stage
            process.wait(POLL_SECONDS)
