"""Every job compiles for each supported GPU, and fits it. No GPU is needed."""

import json
import re
from pathlib import Path

import pytest

from tests.interpreter import run_compiled

pytest.importorskip("triton")
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


def compiled_for(capability, *steps):
    launches = list(map(json.loads, run_compiled("-m", "tests.kernels.compile_for", capability, *steps).splitlines()))
    assert not [found for found in launches if found["shared"] > SHARED_BYTES[capability]]
    assert not [found for found in launches if found["spill_bytes"] or found["is_miscompiled"]]
    return launches


def test_every_job_compiles_for_hopper_and_a_narrow_layer_has_eleven_launches():
    launches = compiled_for(90)
    source = "".join(path.read_text() for path in Path(__file__).parents[2].glob("kernels/jobs/*.py"))
    assert {job for found in launches for job in found["jobs"]} == set(
        re.findall(r"def (\w+)\(program, programs", source)
    )
    assert sum(found["step"] == "narrow" for found in launches) == 11


@pytest.mark.parametrize(("capability", "steps"), [(86, ("narrow", "wide", "matmul")), (80, ("ppgn",))])
def test_layers_compile_for_ampere(capability, steps):
    assert {found["step"] for found in compiled_for(capability, *steps)} == set(steps)


def test_a_plan_hands_the_driver_what_triton_would():
    handed = json.loads(run_compiled("-m", "tests.kernels.watch_launcher"))
    assert len(handed["ours"]) == 3
    assert handed["ours"] == handed["triton"]


def test_a_descriptor_from_an_unset_register_is_noticed():
    from g2n2_ext.kernels.launching.machine_code import reads_unset_register

    code = ["UMOV UR6, 0x0", "UMOV UR7, 0x40", "UIADD3 UR10, UP0, UR6, 0x40, URZ", "UMOV UR11, UR7"]
    code.append("HGMMA.64x32x16.F32.BF16 R24, R4, gdesc[UR8].tnspB, R24")
    listings = ["".join(f"/*0000*/ {line} ;\n" for line in code if line != dropped) for dropped in (None, *code[:4])]
    assert list(map(reads_unset_register, listings)) == [False, True, True, True, True]
