import sys

import pytest

from g2n2_ext import cli
from tests.graph_sets import random_graphs, write_tu


@pytest.fixture
def g2n2(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds the data set `toy/`, and gives the exit message and what it printed."""
    monkeypatch.chdir(tmp_path)
    write_tu(random_graphs([3, 5, 1, 6] * 10), tmp_path / "toy")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["g2n2", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or None, capsys.readouterr().out

    return run
