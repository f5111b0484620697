"""Every Triton kernel compiles for each supported GPU, and fits it. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("capability", [80, 86, 90])
def test_every_kernel_compiles_and_fits(capability):
    from tests.kernels.compile_for import SHARED_MEMORY

    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_for", str(capability)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    source = "".join(path.read_text() for path in ROOT.glob("kernels/*.py"))
    assert {found["kernel"] for found in compiled} == set(re.findall(r"def (\w+_kernel)\(", source))
    assert not [found for found in compiled if found["shared"] > SHARED_MEMORY[capability]]
    if capability == 90:
        assert not [found for found in compiled if found["spill"] > 256 or found["miscompiled"]]


def test_a_descriptor_from_an_unset_register_is_noticed():
    from tests.kernels.machine_code import reads_unset_register

    code = ["UMOV UR6, 0x0", "UMOV UR7, 0x40", "UIADD3 UR10, UP0, UR6, 0x40, URZ", "UMOV UR11, UR7"]
    code.append("HGMMA.64x32x16.F32.BF16 R24, R4, gdesc[UR8].tnspB, R24")
    listings = ["".join(f"/*0000*/ {line} ;\n" for line in code if line != dropped) for dropped in (None, *code[:4])]
    assert list(map(reads_unset_register, listings)) == [False, True, True, True, True]
