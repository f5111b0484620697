import csv
from pathlib import Path

import numpy as np
import pytest

from g2n2_ext.train import predict_table
from tests.cli.test_train import SMALL, metrics

pytest.importorskip("rdkit")

MOLECULES = ["C" * carbons + end for carbons in range(1, 11) for end in ("", "O", "N", "Cl")]
PARTS = ["train"] * 32 + ["valid"] * 4 + ["test"] * 4


def write(name, header, *columns):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *zip(*columns, strict=True)])


def test_from_a_table_to_predictions(g2n2, monkeypatch):
    sizes = [len(smiles) / 4 for smiles in MOLECULES]
    write("t.csv", "Structure,size,other,part", [*MOLECULES, "C("], [*sizes, 1], [*sizes, 1], [*PARTS, "test"])
    options = "--smiles", "structure", "--target", "SIZE", "--split-column", "part"
    error, printed = g2n2("train", "t.csv", *options, "--epochs", 1, *SMALL)
    assert error is None and "regression of size\n" in printed and "line 42: not valid SMILES" in printed
    assert g2n2("train", "t.csv", "--resume", "--epochs", 2)[0] is None
    assert Path("runs/t/test_predictions.png").exists()

    monkeypatch.setattr(predict_table, "ROWS_AT_ONCE", 2)
    names = ["=1+1", "-5", "salt", "a", "b", "c", "d"]
    write("new.csv", "name,Structure,size", names, ["C(", "", "[Ca+2]", *MOLECULES[36:]], [""] * 7)
    error, printed = g2n2("predict", "runs/t", "new.csv")
    rows = list(csv.DictReader(printed.splitlines()))
    assert error is None and list(rows[0]) == ["name", "Structure", "size_input", "size", "note"]
    assert [row["name"] for row in rows] == ["'=1+1", *names[1:]]
    assert [(row["size"], row["note"]) for row in rows[:2]] == [("", "not valid SMILES"), ("", "no SMILES")]
    assert rows[2]["size"] and "element Ca" in rows[2]["note"] and not rows[3]["note"]
    errors = np.array([float(row["size"]) for row in rows[3:]]) - sizes[36:]
    assert np.sqrt(np.square(errors).mean()) == pytest.approx(metrics("runs/t")["test"]["rmse"], rel=1e-4)
    assert g2n2("predict", "runs/t", "new.csv", "--out", "p.csv")[0] is None and Path("p.csv").read_text() == printed
    assert "trained on a table of molecules" in g2n2("predict", "runs/t", "toy")[0]


@pytest.mark.parametrize("options", [[], ["--folds", 2]])
def test_a_part_with_one_class_has_no_roc_auc(g2n2, options):
    rare = [1, ""] + [0] * 38
    write("t.csv", "smiles,alcohol,rare,split", MOLECULES, [int("O" in smiles) for smiles in MOLECULES], rare, PARTS)
    error, printed = g2n2("train", "t.csv", "--epochs", 1, "--out", "two", *options, *SMALL)
    assert error is None and "binary classification of alcohol, rare" in printed and "ROC-AUC is undefined" in printed
    error, printed = g2n2("train", "t.csv", "--target", "rare", "--epochs", 1, "--out", "one", *options, *SMALL)
    assert error is None and metrics("one")["valid"]["roc_auc"] is None and "valid undefined" in printed
    if not options:
        test = metrics("two")["test"]
        assert test["roc_auc_rare"] is None and test["roc_auc"] == test["roc_auc_alcohol"]


def test_classes_keep_their_words(g2n2):
    write("t.csv", "smiles,kind", MOLECULES, ["alkane", "alcohol", "amine", "=halide"] * 10)
    assert g2n2("train", "t.csv", "--epochs", 1, *SMALL)[0] is None
    header, first, *_ = csv.reader(g2n2("predict", "runs/t", "t.csv")[1].splitlines())
    assert header[:4] == ["smiles", "kind_input", "kind", "probability_=halide"]
    assert first[2] == ["'=halide", "alcohol", "alkane", "amine"][np.argmax(list(map(float, first[3:7])))]
    assert {"accuracy", "roc_auc", "roc_auc_amine"} <= metrics("runs/t")["test"].keys()


def test_options_that_do_not_fit_are_refused(g2n2):
    assert "--split is for a CSV" in g2n2("train", "toy", "--split", "scaffold")[0]
    assert "either --split or" in g2n2("train", "t.csv", "--split", "random", "--split-column", "a")[0]
    assert "--folds draws its own" in g2n2("train", "t.csv", "--split", "scaffold", "--folds", 2)[0]
    assert "there is no file 't.csv'" in g2n2("train", "t.csv")[0]
