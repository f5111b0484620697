"""Makes a test run worth having even if it is cut short, or a kernel faults."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

# Tests whose names match these come after the others, in this order: bfloat16, TF32, float16, torch's compiler.
LATER = (r"bfloat16", r"-high\b|tf32", r"(?<!b)float16", r"compil|inductor")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, required=True, help="A file that gets a JSON line as each test ends.")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to this process
        config.pluginmanager.register(Outcomes(config.getoption("outcomes")))


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    def rank(item: pytest.Item) -> int:
        return max((place for place, pattern in enumerate(LATER, 1) if re.search(pattern, item.name)), default=0)

    items.sort(key=rank)


def pytest_runtest_logfinish() -> None:
    """After a fault such as an illegal address, every later CUDA call fails. xdist replaces a worker that exits."""
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


class Outcomes:
    def __init__(self, path: Path) -> None:
        self.path = path

    def _write(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        why = "" if report.passed else report.longreprtext[-3000:]
        line = {"test": report.nodeid, "outcome": report.outcome, "why": why}
        with self.path.open("a") as file:
            print(json.dumps(line | {"seconds": round(getattr(report, "duration", 0), 1)}), file=file)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write(report)
