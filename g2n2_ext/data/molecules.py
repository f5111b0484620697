"""From SMILES to graphs of heavy atoms, with RDKit."""

import functools
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from g2n2_ext.data.graphs import Graphs

# The columns of labels. Checkpoints depend on their order and meaning.
ATOM_LABELS = ("element", "charge", "hydrogen count", "hybridisation", "degree", "aromatic flag", "ring flag")
BOND_LABELS = ("bond type", "conjugation flag", "ring flag")
SCAFFOLD_SHARES = (0.8, 0.1)  # to train and to validate on


@functools.cache
def _chem() -> Any:
    try:
        from rdkit import Chem
    except ImportError:
        raise OSError("tables of molecules need RDKit: pip install rdkit") from None
    return Chem


def _quiet() -> Any:
    """While the result lives, RDKit does not print."""
    return _chem().rdBase.BlockLogs()


def parse_smiles(smiles: str) -> Any:
    """An RDKit molecule, or a `ValueError` with the reason."""
    chem = _chem()
    if not smiles:
        raise ValueError("no SMILES")
    options = chem.SmilesParserParams()
    options.parseName = False  # or all after a space would silently be taken for a name
    if not smiles.isascii():  # RDKit would drop such characters at either end
        raise ValueError("not valid SMILES")
    with _quiet():
        if (molecule := chem.MolFromSmiles(smiles, options)) is not None:
            return molecule
        options.sanitize = options.removeHs = False
        unchecked = chem.MolFromSmiles(smiles, options)
        problems = () if unchecked is None else chem.DetectChemistryProblems(unchecked)
    raise ValueError(" ".join(problems[0].Message().split()) if problems else "not valid SMILES")


def read_sdf_record(record: str) -> tuple[str, dict[str, str]]:
    """Its SMILES, which is empty if it cannot be read, and its properties."""
    chem = _chem()
    with _quiet():
        for sanitize in (True, False):  # without the checks, `parse_smiles` can later name the problem
            supplier = chem.SDMolSupplier()
            supplier.SetData(record, sanitize=sanitize)
            if (molecule := next(supplier, None)) is not None:
                return chem.MolToSmiles(molecule), {name: molecule.GetProp(name) for name in molecule.GetPropNames()}
    return "", {}


def describe_label(unit: str, column: int, value: int) -> str:
    name = (ATOM_LABELS if unit == "node" else BOND_LABELS)[column]
    if name == "element":
        return f"element {_chem().GetPeriodicTable().GetElementSymbol(value)}"
    kinds = {"hybridisation": _chem().HybridizationType, "bond type": _chem().BondType}
    return f"{name} {kinds[name].values[value].name.lower() if name in kinds else value}"


class MoleculeCollector:
    """Gathers molecules in flat arrays, because RDKit's objects are large."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._atoms, self._bonds = array("i"), array("i")
        self._count = 0

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, molecule: Any) -> None:
        first, size = self._count, molecule.GetNumAtoms()
        for atom in map(molecule.GetAtomWithIdx, range(size)):  # RDKit's own iterators are twice as slow
            self._atoms.extend(
                (atom.GetAtomicNum(), atom.GetFormalCharge(), atom.GetTotalNumHs(), atom.GetHybridization())
            )
        for bond in map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())):
            ends = first + bond.GetBeginAtomIdx(), first + bond.GetEndAtomIdx()
            self._bonds.extend((*ends, bond.GetBondType(), bond.GetIsConjugated(), bond.IsInRing()))
        self._sizes.append(size)
        self._count += size

    def graphs(self, name: str, **answers: Any) -> Graphs:
        atoms = torch.from_numpy(np.array(self._atoms, dtype=np.int64)).view(-1, 4)
        bonds = torch.from_numpy(np.array(self._bonds, dtype=np.int64)).view(-1, 5)
        edges, labels = torch.cat([bonds[:, :2], bonds[:, :2].flip(1)]).T.contiguous(), bonds[:, 2:].repeat(2, 1)
        aromatic, in_ring = labels[:, 0] == int(_chem().BondType.AROMATIC), labels[:, 2] == 1
        degree, *counts = (
            ends.bincount(minlength=len(atoms)) for ends in (edges[0], edges[0, aromatic], edges[0, in_ring])
        )
        atoms = torch.column_stack([atoms, degree, *(count.clamp(max=1) for count in counts)])
        return Graphs(name, torch.tensor(self._sizes), edges, atoms, edge_labels=labels, origin="smiles", **answers)


def scaffold_of(molecule: Any) -> str:
    """The Bemis-Murcko scaffold, which is empty for a molecule without rings."""
    chem = _chem()
    scaffold = chem.MurckoDecompose(molecule)
    scaffold.UpdatePropertyCache(strict=False)
    return chem.MolToSmiles(scaffold, isomericSmiles=False)


def scaffold_parts(scaffolds: Sequence[str]) -> Tensor:
    """`[G]`, 0 to train, 1 to validate and 2 to test on. Each scaffold stays whole, and the commonest go first."""
    groups = defaultdict(list)
    for number, scaffold in enumerate(scaffolds):
        groups[scaffold].append(number)
    parts, room = torch.full((len(scaffolds),), 2), [share * len(scaffolds) for share in SCAFFOLD_SHARES]
    for group in sorted(groups.values(), key=len, reverse=True):
        if (part := next((part for part, left in enumerate(room) if len(group) <= left), None)) is not None:
            parts[group] = part
            room[part] -= len(group)
    if len(parts.unique()) < 3:
        raise ValueError(f"{len(groups)} scaffold(s) cannot fill three parts of 80, 10 and 10%: use --split random")
    return parts
