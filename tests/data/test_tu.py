import shutil
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from g2n2_ext.data import read_tu
from g2n2_ext.data.tu import fetch_tu
from tests.graph_sets import random_graphs, write_tu

FILES = {  # a path and an isolated node, a graph without nodes, then an edge, a self-loop and an isolated last node
    "A": "1, 2\n2, 1\n2, 3\n3, 2\n5, 5\n5, 6\n6, 5\n",
    "graph_indicator": "1\n1\n1\n1\n3\n3\n3\n",
    "graph_labels": "-1\n1\n1\n",
    "edge_labels": "4\n4\n7\n7\n4\n7\n7\n",
    "node_attributes": "".join(f"{k}.5, -1e-3\n" for k in range(7)),
}


def write(folder, change=lambda text: text, **replaced):
    folder.mkdir(parents=True, exist_ok=True)
    for part, text in (FILES | replaced).items():
        if text is not None:
            (folder / f"X_{part}.txt").write_bytes(change(text).encode())
    return folder


def test_values(tmp_path):
    graphs = read_tu(write(tmp_path))
    assert (graphs.name, graphs.sizes.tolist(), graphs.classes.tolist()) == ("X", [4, 0, 3], [-1, 1, 1])
    assert graphs.edge_index.tolist() == [[0, 1, 1, 2, 4, 4, 5], [1, 0, 2, 1, 4, 5, 4]]
    assert graphs.edge_labels[:, 0].tolist() == [4, 4, 7, 7, 4, 7, 7]
    assert graphs.node_attributes[6].tolist() == [6.5, -0.001]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: "\ufeff" + text,
        lambda text: text.rstrip(),
        lambda text: text.replace("4\n", '"4"\n'),
        lambda text: text.replace(", 2\n", '," 2"\n'),
        lambda text: text.replace(", ", "\t"),
        lambda text: text.replace(", ", "  "),
        lambda text: text.replace(", ", ";"),
        lambda text: text.replace("\n", ",\n") + ",,\n",
        lambda text: text.replace("4\n", "4.0\n"),
    ],
)
def test_other_spellings_give_the_clean_result(tmp_path, change):
    assert read_tu(write(tmp_path / "a", change)).fingerprint() == read_tu(write(tmp_path / "b")).fingerprint()


def test_repeated_edges_count_once_unless_their_labels_differ(tmp_path):
    clean = read_tu(write(tmp_path / "a"))
    twice = read_tu(write(tmp_path / "b", A=FILES["A"] * 2, edge_labels=FILES["edge_labels"] * 2))
    assert twice.fingerprint() == clean.fingerprint()
    parallel = read_tu(write(tmp_path / "c", A=FILES["A"] + "1, 2\n", edge_labels=FILES["edge_labels"] + "9\n"))
    assert parallel.edge_labels[:2, 0].tolist() == [4, 9]


def test_the_last_graphs_may_be_empty(tmp_path):
    assert read_tu(write(tmp_path, graph_labels="1\n2\n1\n2\n1\n")).sizes.tolist() == [4, 0, 3, 0, 0]


def test_integer_attributes_are_no_decimal_commas(tmp_path):
    graphs = read_tu(write(tmp_path, node_attributes="0,0,1\n" * 7, graph_attributes="1, 5\n" * 3))
    assert graphs.node_attributes[0].tolist() == [0, 0, 1] and len(graphs.targets) == 2


def test_a_data_set_without_edges(tmp_path):
    assert read_tu(write(tmp_path, A="", edge_labels="")).edge_index.shape == (2, 0)


@pytest.mark.parametrize("regression", [False, True])
def test_zip_folder_and_name_agree(tmp_path, regression):
    graphs = random_graphs([3, 1, 6, 4], regression=regression)
    raw = write_tu(graphs, tmp_path / "root/toy/raw")
    archive = shutil.make_archive(tmp_path / "packed", "zip", raw.parent)
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("__MACOSX/raw/._toy_A.txt", b"\0\5\x16")
    for source in (raw, raw.parent, archive, fetch_tu("toy", tmp_path / "root")):
        assert read_tu(source).fingerprint() == graphs.fingerprint()


def test_a_download_is_kept_whole_or_not_at_all(tmp_path, monkeypatch):
    from torch_geometric.datasets import TUDataset

    graphs = random_graphs([4, 5, 6])

    def download(dataset):
        write_tu(graphs, type(tmp_path)(dataset.raw_dir))

    def break_off(dataset):
        download(dataset)
        raise ConnectionError("cut")

    monkeypatch.setattr(TUDataset, "download", break_off)
    with pytest.raises(OSError, match="downloading a TU data set"):
        fetch_tu("toy", tmp_path)
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(TUDataset, "download", download)
    assert read_tu(fetch_tu("toy", tmp_path)).fingerprint() == graphs.fingerprint()


@pytest.mark.parametrize(
    "replaced, message",
    [
        ({"A": None}, "no file named NAME_A.txt"),
        ({"graph_indicator": None}, "no X_graph_indicator.txt"),
        ({"A": "from, to\n" + FILES["A"]}, "X_A.txt, line 1: expected 2 integers, found 'from, to'"),
        ({"A": "1, 2\n\n2\n"}, "X_A.txt, line 3: expected 2 integers"),
        ({"A": "1, 2.5\n"}, "line 1: expected 2 integers"),
        ({"A": "0, 1\n", "edge_labels": None}, r"edge 1 \(0 → 1, counting from 1\) names a missing node"),
        ({"A": "1, 8\n", "edge_labels": None}, "names a missing node"),
        ({"A": "4, 5\n", "edge_labels": None}, "joins two graphs"),
        ({"graph_indicator": "1\n1\n1\n3\n1\n3\n3\n"}, "ascending"),
        ({"graph_indicator": ""}, "counting from 1"),
        ({"graph_indicator": "1\n" * 6 + "999999999999\n"}, "only 7 nodes"),
        ({"graph_indicator": "1\n" * 16385}, "the limit is 16,384"),
        ({"graph_attributes": "0,05\n1,5\n2,5\n"}, "X_graph_attributes.txt, line 1: '0,05' may have a decimal comma"),
        ({"graph_attributes": "2\n1,5\n2\n"}, "line 2: '1,5' may have a decimal comma"),
        ({"node_attributes": "1,5, 2,5\n" * 7}, "may have a decimal comma"),
        ({"graph_labels": "1\n" * 7}, "3 graphs, but 7 rows of graph labels"),
        ({"graph_labels": "1\n-1\n"}, "3 graphs, but 2 rows of graph labels"),
        ({"edge_labels": "1\n"}, "7 edges, but 1 rows of edge labels"),
        ({"node_attributes": "1\nnan\n"}, "line 2: expected 1 finite number"),
        ({"node_attributes": "1e300\n" * 7}, "not finite in float32"),
        ({"node_attributes": "1,5; 2\n" * 7}, "line 1: expected only finite numbers"),
        ({"node_attributes": '"1,000.5", 2\n' * 7}, "line 1: expected only finite numbers"),
    ],
)
def test_malformed(tmp_path, replaced, message):
    with pytest.raises(ValueError, match=message):
        read_tu(write(tmp_path, **replaced))


def test_not_one_data_set(tmp_path):
    write(tmp_path / "a"), write(tmp_path / "b")
    with pytest.raises(ValueError, match="several data sets"):
        read_tu(tmp_path)
    with pytest.raises(ValueError, match="neither a folder nor an intact zip"):
        read_tu(tmp_path / "a/X_A.txt")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from(list(FILES)), st.text(alphabet='0123, ;.\n\t-e"x\0', max_size=30))
def test_any_text_is_read_or_refused(tmp_path_factory, part, text):
    try:
        graphs = read_tu(write(tmp_path_factory.mktemp("tu"), **{part: text}))
    except ValueError as error:
        assert "X" in str(error)  # names the data set or its file
    else:
        assert graphs.edge_index.numel() == 0 or graphs.edge_index.max() < graphs.sizes.sum()


@pytest.mark.parametrize(
    "name, count, nodes, edges, classes",
    [
        ("MUTAG", 188, 3371, 3721, [63, 125]),
        ("PTC_MR", 344, 4915, 5054, [192, 152]),
        ("PROTEINS", 1113, 43471, 81044, [663, 450]),
        ("NCI1", 4110, 122747, 132753, [2053, 2057]),
        ("IMDB-BINARY", 1000, 19773, 96531, [500, 500]),
        ("IMDB-MULTI", 1500, 19502, 98903, [500, 500, 500]),
    ],
)
def test_published_statistics(data_folder, name, count, nodes, edges, classes):
    graphs = read_tu(data_folder / "tu" / f"{name}.zip")
    assert (len(graphs), graphs.sizes.sum(), graphs.edge_index.shape[1]) == (count, nodes, 2 * edges)
    assert torch.unique(graphs.classes, return_counts=True)[1].tolist() == classes
