import json

import pytest
from typer.testing import CliRunner

from g2n2_ext.cli import app
from g2n2_ext.native import INSTRUCTION_SETS


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_own_sizes_give_a_table_json_and_chart(tmp_path):
    results, chart = tmp_path / "new" / "out.json", tmp_path / "out.svg"
    arguments = ["bench", "--sizes", "2x3,5", "--pair-width", 7, "--quick", "--seconds", 0, "--json", results]
    assert "(43 pairs), 1 G²N² layer, widths 32, 7" in run(*arguments, "--chart", chart)
    saved = results.read_text()
    timed = [entry["name"] for entry in json.loads(saved)["cases"][0]["measurements"] if entry["timings"]]
    assert timed == ["ours", "dense", "packed", "looped"]
    assert "<svg" in chart.read_text()
    with pytest.raises(ValueError, match="--overwrite"):
        run(*arguments)
    assert results.read_text() == saved


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("zinc", "no workload is called 'zinc'"),
        ("--sizes 3,-1", "'-1' is neither"),
        ("--sizes 0x4", "'0x4' is neither"),
        ("--sizes ,", "no graph"),
        ("--sizes 20000", "limit"),
        ("--sizes 99999999999x2", "limit"),
        ("--dtype int8", "--dtype takes"),
        ("--dtype tf32 --device cpu", "needs a GPU"),
        ("--baselines sparse", "--baselines takes"),
        ("--device tpu", "there is no device"),
        ("--model ppgn", "--model goes with --sizes"),
        ("--chart out.doc", "--chart must end in"),
    ],
)
def test_bad_options_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        run("bench", *arguments.split())


def test_warming_runs_ours_in_a_worker_and_times_nothing():
    (line,) = run("bench", "--sizes", 3, "--baselines", "none", "--warm", 1).splitlines()
    assert line.startswith("custom, float32, ours: ready")


def test_list_shows_the_workloads():
    assert "64 QM9 molecules" in run("bench", "--list")


def test_info_names_the_back_ends():
    shown, best = " ".join(run("info").split()), next(iter(INSTRUCTION_SETS))
    assert f"pair ops on cpu {best} for float32, float64; {best} in float32 for bfloat16, float16" in shown
    assert f"assignment and matching on cpu {best}" in shown
