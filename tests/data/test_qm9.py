import importlib.util

import numpy as np
import pytest

from g2n2_ext.data.qm9 import TARGET_COLUMNS, convert_molecules, qm9_rows, read_molecules
from g2n2_ext.train import sources

CYANIDE = {
    "SMILES": "C#N",
    "Elements": "['H','N','C']",
    "XYZ_Ang": "[[0.,0.,-1.07],[0.,0.,1.15],[0.,0.,0.]]",
} | {column: str(k) for k, column in enumerate(TARGET_COLUMNS.values())}


def test_conversion_is_cached_whole_or_not_at_all(tmp_path, monkeypatch):
    pytest.importorskip("rdkit")

    def interrupted():
        yield CYANIDE
        raise KeyboardInterrupt

    monkeypatch.setattr(sources, "qm9_rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sources.load_graphs("qm9", tmp_path)
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(sources, "qm9_rows", lambda: [CYANIDE] * 2)
    sources.load_graphs("qm9", tmp_path)
    monkeypatch.setattr(sources, "qm9_rows", interrupted)
    graphs = sources.load_graphs("qm9", tmp_path)
    assert graphs.node_labels[:, 0].tolist() == [1, 7, 6] * 2 and graphs.targets["cv"].tolist() == [11, 11]
    assert graphs.edge_index[:, :4].tolist() == [[0, 1, 3, 4], [2, 2, 5, 5]]
    assert graphs.edge_labels[:4, 0].tolist() == [0, 2, 0, 2]


def test_missing_packages_name_the_remedy(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(OSError, match="pip install qm9pack rdkit"):
        qm9_rows()


def test_other_files_are_refused(tmp_path):
    np.savez(tmp_path / "other.npz", z=np.ones(3))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "other.npz").read_bytes()[:50])
    for name in ("other.npz", "cut.npz"):
        with pytest.raises(ValueError, match=f"{name} is not an intact .npz file of molecules"):
            read_molecules(tmp_path / name)


def test_sample(data_folder):
    graphs = read_molecules(data_folder / "qm9/qm9_10k.npz")
    assert (len(graphs), graphs.sizes.sum(), graphs.edge_index.shape[1]) == (10_000, 180_011, 2 * 186_163)
    lengths = graphs.positions[graphs.edge_index].diff(dim=0)[0].norm(dim=1)
    assert 0.95 < lengths.min() < lengths.max() < 1.75


def test_conversion_gives_the_sample(data_folder):
    if not all(map(importlib.util.find_spec, ("rdkit", "qm9pack"))):
        pytest.skip("needs the qm9 extra")
    sample = np.load(data_folder / "qm9/qm9_10k.npz")
    wanted = set(map(str, sample["index"][:300]))
    arrays = convert_molecules(row for row in qm9_rows() if row["Index"] in wanted)
    assert len(arrays["y"]) == 300
    for name, values in arrays.items():
        np.testing.assert_array_equal(values, sample[name][: len(values)], err_msg=name)
