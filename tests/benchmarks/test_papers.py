"""The scripts of the papers' tables, on data small enough to take seconds."""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io

from tests.graph_sets import random_graphs, write_tu


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "papers")
    return importlib.import_module


def cells_of(output, first):
    (line,) = [line for line in output.splitlines() if line.startswith(f"| {first} ")]
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_the_tu_table_shows_the_runs_metrics(script, tmp_path, capsys):
    shutil.make_archive(tmp_path / "MUTAG", "zip", write_tu(random_graphs([3, 4, 5] * 14), tmp_path / "raw"))
    script("tu").main(["mutag"], data=tmp_path, quick=True, out=tmp_path / "runs", device="cpu")
    metrics = json.loads((tmp_path / "runs/MUTAG/metrics.json").read_text())
    folds, epochs, honest, *_ = cells_of(capsys.readouterr().out, "MUTAG")
    assert (folds, epochs, honest) == ("1", "2", f"{100 * metrics['test']['accuracy']:.1f} ± 0.0")


def test_label_counts(script):
    graphs = random_graphs([3, 6, 4])
    counts = script("tu").label_counts(graphs)
    kinds = len(graphs.node_labels.unique())
    assert counts[:, 0].tolist() == counts[:, 1 : 1 + kinds].sum(1).tolist() == [3, 6, 4]
    assert counts[:, 1 + kinds].sum() == graphs.edge_index.shape[1]


def test_the_qm9_table_says_what_was_not_run(script, data_folder, tmp_path, capsys):
    sample = dict(np.load(data_folder / "qm9/qm9_10k.npz"))
    atoms, bonds = (sample[name][:60].sum(dtype=int) for name in ("num_atoms", "num_bonds"))
    ends = {"z": atoms, "pos": atoms, "bonds": bonds, "bond_type": bonds}
    np.savez(tmp_path / "few.npz", **{name: array[: ends.get(name, 60)] for name, array in sample.items()})
    script("qm9").errors(["mu"], str(tmp_path / "few.npz"), quick=True, out=tmp_path, device="cpu")
    output, error = capsys.readouterr().out, json.loads((tmp_path / "mu/metrics.json").read_text())["test"]["mae"]
    assert cells_of(output, "mu")[1::2] == [f"{error:.3g}", "not run"]
    assert cells_of(output, "cv")[1::2] == ["not run", "not run"]


def test_every_network_learns_a_filter_and_a_run_resumes(script, tmp_path, capsys):
    def run(out, epochs, models):
        script("filters").main(None, models, ["high"], True, epochs, side=8, out=tmp_path / out, device="cpu")
        runs = (tmp_path / out / "grid-8").iterdir()
        return {folder.name: json.loads((folder / "metrics.json").read_text()) for folder in runs}

    found = run("all", 2, None)
    assert len(found) == 5 and (tmp_path / "all/grid-8/g2n2-high-0/filter.png").exists()
    assert all(metrics["history"][1]["train_loss"] < metrics["history"][0]["train_loss"] for metrics in found.values())
    assert run("all", 3, ["g2n2"])["g2n2-high-0"]["test"] == run("once", 3, ["g2n2"])["g2n2-high-0"]["test"]


def test_the_frequency_response_of_a_known_filter(script):
    grid, pictures = script("spectral.signals").generate_grid(12), script("spectral.pictures")
    output = grid.signals[0] @ grid.operator(5 - 4 * grid.spectrum[0]) + 7
    found = pictures.frequency_response(grid, grid.signals[0], output)
    np.testing.assert_allclose(found, 5 - 4 * pictures.FREQUENCIES, atol=1e-6)


def test_the_published_file_is_read_in_its_own_order(script, data_folder):
    grid = script("spectral.signals").read_grid(data_folder / "filtering/TwoDGrid30.mat")
    five_point_sums = grid.signals @ (grid.adjacency + np.eye(900))
    np.testing.assert_allclose(
        grid.filtered["low"][:, grid.scored], (255 * five_point_sums[:, grid.scored] - 54) / 1202
    )
    assert grid.scored.sum() == 676 and grid.signals[1].mean() == pytest.approx(0.39579085)  # the validation signal


def test_bad_input_gets_its_remedy(script, tmp_path, monkeypatch):
    read_grid, path = script("spectral.signals").read_grid, tmp_path / "grid.mat"
    with pytest.raises(OSError, match="no file .*leave --mat out"):
        read_grid(path)
    scipy.io.savemat(path, {"A": np.eye(4), "F": np.ones((4, 3))})
    with pytest.raises(ValueError, match="13 columns"):
        read_grid(path)
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(ValueError, match="not a MATLAB file"):
        read_grid(path)
    with pytest.raises(ValueError, match="no target 'dipole': choose from all, mu"):
        script("qm9").errors(["dipole"])
    with pytest.raises(OSError, match="no MUTAG.zip: put it there, or leave --data out"):
        script("tu").main(["MUTAG"], data=tmp_path, device="cpu")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(OSError, match="pip install scikit-learn"):
        script("tu").main(["MUTAG"], data=tmp_path, device="cpu")
