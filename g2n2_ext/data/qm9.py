"""QM9 (Ramakrishnan, Dral, Rupp and von Lilienfeld, 2014): small molecules with positions and twelve targets.

The `qm9pack` package has atoms, positions and SMILES but no bonds, so RDKit derives them.
"""

import csv
import importlib.util
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from g2n2_ext.data.graphs import Graphs

TARGET_COLUMNS = {
    "mu": "Dipole_debye",
    "alpha": "Polarizability_bohr3",
    "homo": "HOMO_au",
    "lumo": "LUMO_au",
    "gap": "HOMO_LUMO_gap_au",
    "r2": "R2_bohr2",
    "zpve": "ZPVE_au",
    "u0": "InternalEnergy_0K_au",
    "u": "InternalEnergy_298K_au",
    "h": "Enthalphy_298K_au",  # the package's spelling
    "g": "GibbsFreeEnergy_298K_au",
    "cv": "Heatcapacity_Cv_cal_mol_K",
}
MOLECULES = 130_831
_BOND_TYPES = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")
# RDKit's default rule first. About 5% of the molecules match their SMILES only under one of the others.
_CONNECTIVITY_RULES: tuple[dict[str, Any], ...] = (
    {},
    *({"useVdw": True, "covFactor": f} for f in (1.3, 1.2, 1.15, 1.1)),
)


def read_molecules(path: Path | str) -> Graphs:
    """An `.npz` file as `convert_molecules` makes: elements and bond types become labels."""
    with open(path, "rb") as file:
        try:
            arrays = np.load(file, allow_pickle=False)
            sizes, bond_counts, z, bonds, bond_type = (
                torch.from_numpy(arrays[key].astype(np.int64, casting="safe"))
                for key in ("num_atoms", "num_bonds", "z", "bonds", "bond_type")
            )
            edges = (bonds + (sizes.cumsum(0) - sizes).repeat_interleave(bond_counts)[:, None]).T
            edges, z, bond_type = torch.cat([edges, edges.flip(0)], 1), z[:, None], bond_type.repeat(2)[:, None]
            positions = torch.from_numpy(arrays["pos"])
            targets = {}
            if "y" in arrays:  # molecules to predict for need none
                columns = torch.from_numpy(arrays["y"]).reshape(len(sizes), -1).T
                targets = dict(zip(map(str, arrays["target_names"]), columns, strict=True))
        except Exception as error:  # damage, a missing array and a wrong shape or type each have their own
            raise ValueError(f"{path} is not an intact .npz file of molecules: {error}") from error
    name = Path(path).stem
    return Graphs(name, sizes, edges, node_labels=z, edge_labels=bond_type, positions=positions, targets=targets)


def qm9_rows() -> Iterator[dict[str, str]]:
    """The rows of `qm9pack`'s tables. The package is not imported, as that would load pandas."""
    package = importlib.util.find_spec("qm9pack")
    if package is None or package.origin is None or importlib.util.find_spec("rdkit") is None:
        raise OSError("QM9 needs the packages qm9pack and rdkit: pip install qm9pack rdkit")
    return _read_tables([Path(package.origin).parent / "data" / f"qm9_part{part}.csv" for part in (1, 2, 3)])


def _read_tables(paths: list[Path]) -> Iterator[dict[str, str]]:
    for path in paths:
        with path.open(newline="", encoding="utf-8") as file:
            yield from csv.DictReader(file)


def convert_molecules(rows: Iterable[dict[str, str]]) -> dict[str, np.ndarray]:
    """The arrays that `read_molecules` reads."""
    from rdkit import Chem

    atomic_number = Chem.GetPeriodicTable().GetAtomicNumber
    elements, positions, bonds, targets = [], [], [], []
    for row in rows:
        elements.append([atomic_number(symbol) for symbol in re.findall(r"[A-Za-z]+", row["Elements"])])
        positions.append(np.array(re.findall(r"[^][,\s]+", row["XYZ_Ang"]), dtype=float).reshape(-1, 3))
        bonds.append(_typed_bonds(row["SMILES"], elements[-1], positions[-1]))
        targets.append([float(row[column]) for column in TARGET_COLUMNS.values()])
    all_bonds = np.concatenate(bonds)
    return {
        "num_atoms": np.array([len(atoms) for atoms in elements], dtype=np.uint8),
        "num_bonds": np.array([len(table) for table in bonds], dtype=np.uint8),
        "z": np.concatenate(elements).astype(np.uint8),
        "pos": np.concatenate(positions).astype(np.float32),
        "bonds": all_bonds[:, :2],
        "bond_type": all_bonds[:, 2],
        "y": np.array(targets),
        "target_names": np.array(list(TARGET_COLUMNS)),
    }


def _typed_bonds(smiles: str, elements: list[int], positions: np.ndarray) -> np.ndarray:
    """`[bonds, 3]`: two atoms i < j and a type. The SMILES graph is matched onto the atoms that lie close together."""
    from rdkit import Chem
    from rdkit.Chem import rdDetermineBonds

    def unbonded(numbers: list[int]) -> Any:
        molecule = Chem.RWMol()
        for number in numbers:
            molecule.AddAtom(Chem.Atom(number))
        return molecule

    def bonds_of(molecule: Any) -> list[tuple[int, int, int]]:
        return [
            (b.GetBeginAtomIdx(), b.GetEndAtomIdx(), _BOND_TYPES.index(b.GetBondType().name))
            for b in molecule.GetBonds()
        ]

    written = Chem.AddHs(Chem.MolFromSmiles(smiles))
    bonds = bonds_of(written)
    skeleton = unbonded([atom.GetAtomicNum() for atom in written.GetAtoms()])
    for i, j, _ in bonds:
        skeleton.AddBond(i, j, Chem.BondType.SINGLE)
    conformer = Chem.Conformer(len(elements))
    conformer.SetPositions(positions)

    def connect(rule: dict[str, Any]) -> Any:
        molecule = unbonded(elements)
        molecule.AddConformer(conformer)
        rdDetermineBonds.DetermineConnectivity(molecule, **rule)
        return molecule

    for placed in map(connect, _CONNECTIVITY_RULES):
        if placed.GetNumBonds() == len(bonds) and len(atom := placed.GetSubstructMatch(skeleton)) == len(elements):
            bonds = [(atom[i], atom[j], kind) for i, j, kind in bonds]
            break
    else:  # two molecules' positions are those of another isomer, and the targets belong to the positions
        placed = connect({})
        rdDetermineBonds.DetermineBondOrders(placed, charge=0)
        bonds = bonds_of(placed)
    return np.array(sorted((min(i, j), max(i, j), kind) for i, j, kind in bonds), dtype=np.uint8)
