import gzip

import numpy as np
import pytest
import torch

from g2n2_ext.data import read_molecule_table, split_graphs

Chem = pytest.importorskip("rdkit.Chem")

CLEAN = """id,smiles,logS,split
1,CCO,1.5,train
2,c1ccccc1,-0.25,train
3,CC(=O)[O-],2.0,valid
4,[Na+].[Cl-],-3.125,test
"""


@pytest.fixture
def read(tmp_path):
    def run(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_molecule_table(tmp_path / name, **options)

    return run


def test_atoms_bonds_targets_and_the_split(read):
    table = read(CLEAN)
    graphs = table.graphs
    assert graphs.sizes.tolist() == [3, 6, 4, 2] and graphs.parts.tolist() == [0, 0, 1, 2]
    assert {name: values.tolist() for name, values in graphs.targets.items()} == {"logS": [1.5, -0.25, 2, -3.125]}
    assert table.unused == ["id"] and not table.left_out and not graphs.binary
    sp2, sp3 = int(Chem.HybridizationType.SP2), int(Chem.HybridizationType.SP3)
    ethanol_oxygen, benzene_carbon, acetate_oxygen = graphs.node_labels[[2, 3, 12]].tolist()
    assert ethanol_oxygen == [8, 0, 1, sp3, 1, 0, 0] and benzene_carbon == [6, 0, 1, sp2, 2, 1, 1]
    assert acetate_oxygen[:3] == [8, -1, 0]
    assert graphs.edge_labels[graphs.edge_index[0] == 3].tolist() == [[int(Chem.BondType.AROMATIC), 1, 1]] * 2


def with_decimal_commas(separator):
    rows = [line.split(",") for line in CLEAN.splitlines()]
    return "\n".join(separator.join([a, b, c.replace(".", ","), d]) for a, b, c, d in rows)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (with_decimal_commas(";"), "t.csv"),
        (with_decimal_commas("\t"), "t.TSV"),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "t.csv"),
        (CLEAN.replace(",", " , "), "t.csv"),
        (CLEAN.replace("CCO", '"CCO" '), "t.csv"),
        (CLEAN.replace("smiles", "Canonical_SMILES").replace("split", "SET").replace("valid", "Val"), "t.csv"),
        (CLEAN.replace("\n", "\n\n,,,\n"), "t.csv"),
        ("Solubility of some SMILES, 2024\n\n" + CLEAN, "t.csv"),
        (CLEAN.replace("id,", ",", 1).replace("-0.25", "−2.5E-1"), "t.csv"),
        (CLEAN.replace("id,", "n,", 1), "t.csv"),
        (CLEAN + "5,CC,NA,train\n6,CC,,test\n7,C(,1.0,test\n", "t.csv"),
        (CLEAN.replace("split\n", "split\n,,mol/L,\n") + "Total,,0.125,\n", "t.csv"),
        (gzip.compress(CLEAN.encode()), "t.csv.gz"),
    ],
)
def test_other_spellings_give_the_clean_result(read, content, name):
    assert read(content, name).graphs.fingerprint() == read(CLEAN).graphs.fingerprint()


def test_rows_that_are_left_out_are_listed_by_line(read):
    table = read(CLEAN + "\n5,C(,1,test\n6,,1,test\n7,CC O,1,test\n8,CN(C)(C)(C)C,1,test\n9,CC,n/a,test\n")
    reasons = {7: "not valid SMILES", 8: "no SMILES", 9: "not valid SMILES", 11: "no label"}
    assert "valence" in table.left_out.pop(10) and table.left_out == reasons


def test_an_sdf_file_gives_its_properties(read):
    def record(smiles, value):
        return f"name{Chem.MolToMolBlock(Chem.AddHs(Chem.MolFromSmiles(smiles)))}>  <logS>  (1)\n{value}\n\n$$$$\n"

    table = read(record("CCO", 1.5) + "broken\n$$$$\n" + record("c1ccccc1", -2), "t.sdf")
    assert table.graphs.sizes.tolist() == [3, 6] and table.graphs.targets["logS"].tolist() == [1.5, -2]
    assert table.left_out == {record("CCO", 1.5).count("\n") + 1: "RDKit cannot read the record"}


def rows(header, *columns):
    return "\n".join([header, *(",".join(map(str, ["CC", *cells])) for cells in zip(*columns, strict=True))])


def test_the_task_is_inferred_and_can_be_overridden(read):
    flags, grades = [0, 1, "", 1, 0, 0], [0, 1, 2, 2, 1, 0]
    graphs = read(rows("smiles,a,b,fold,PubChemCID", flags, ["yes", "no"] * 3, grades, [7, 3, 9, 5, 8, 1])).graphs
    assert graphs.binary and list(graphs.targets) == ["a", "b"] and graphs.targets["a"][2].isnan()
    assert read(rows("smiles,grade", grades)).graphs.classes.tolist() == grades
    assert read(rows("smiles,grade", grades), task="regression").graphs.targets["grade"].tolist() == grades
    graphs = read(rows("smiles,name,taste", "abcdef", ["sweet", "bitter"] * 3)).graphs
    assert graphs.class_names == ("bitter", "sweet") and graphs.classes.tolist() == [1, 0] * 3
    assert list(read(CLEAN, targets=["ID"]).graphs.targets) == ["id"]


def test_a_scaffold_split_keeps_each_scaffold_whole(read):
    rings = [size for size, count in {3: 10, 4: 6, 5: 2, 6: 1, 7: 1}.items() for _ in range(count)]
    lines = [f"{'C' * tail}C1{'C' * (size - 1)}1,{tail}.5" for tail, size in enumerate(rings)]
    graphs = read("\n".join(["smiles,y", *lines]), split="scaffold").graphs
    assert [sorted({rings[k] for k in part}) for part in split_graphs(graphs, 0)] == [[3, 4], [5], [6, 7]]


def test_a_split_without_validation_rows_takes_them_from_training(read):
    graphs = read(rows("smiles,y,part", np.arange(20) / 8, ["train"] * 18 + ["test"] * 2)).graphs
    train, valid, test = split_graphs(graphs, 0)
    assert sorted([*train, *valid]) == list(range(18)) and len(valid) == 2 and test.tolist() == [18, 19]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("smiles,y\n", {}, "no rows"),
        (CLEAN.replace("smiles", "structure"), {}, "name it with --smiles"),
        (CLEAN.replace("smiles", "raw_smiles").replace("id,", "smi,", 1), {}, "choose with --smiles"),
        (CLEAN, {"targets": ["logP"]}, "no column 'logP'"),
        (CLEAN, {"targets": ["split"]}, "cannot be a target"),
        (CLEAN, {"task": "binary"}, "logS has other values"),
        (CLEAN.replace("1.5", "<1.5"), {}, "line 2: logS is '<1.5'"),
        (CLEAN.replace("1.5", '"1,500"'), {}, "line 2: logS is '1,500'.*thousands"),
        (CLEAN.replace("1.5", "1,5"), {}, "line 2 has 5 cells"),
        (CLEAN.replace("CCO", '"CCO'), {}, "line 2: a quoted cell"),
        (CLEAN.replace("-0.25", "(0.25)").replace("-3.125", "3.125-"), {}, "line 3: logS is '\\(0.25"),
        (CLEAN.replace("train", "fit"), {}, "line 2: split is 'fit'"),
        (CLEAN.replace("valid", "vaild"), {}, "line 4: split is 'vaild'"),
        (CLEAN.replace("logS", "mol_id"), {}, "no column is clearly the target"),
        (rows("smiles,a,b", [0, 1, 1], [0.5, 1, 2]), {}, "a is 0 or 1, but b is not"),
        (rows("smiles,y", [0.5, 1, 2]), {"split": "scaffold"}, "use --split random"),
        (CLEAN.encode("utf-16"), {}, "save it as UTF-8"),
        (gzip.compress(CLEAN.encode())[:-12], {"name": "t.csv.gz"}, "cannot read"),
    ],
)
def test_bad_input_is_named(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_tox21(data_folder):
    if not (path := data_folder / "molecules" / "tox21.csv").exists():
        pytest.skip("needs molecules/tox21.csv")
    table = read_molecule_table(path)
    assert len(table.graphs) == 7823 and len(table.left_out) == 8 and table.graphs.binary
    assert len(table.graphs.targets) == 12 and torch.stack(list(table.graphs.targets.values())).isnan().any()
