"""The cost model, on kernels whose cost can be worked out by hand. They compile in a process of their own."""

import json

import pytest

from tests.interpreter import run_compiled

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def rows():
    return json.loads(run_compiled("-m", "tests.benchmarks.modelled_kernels"))


def test_a_large_copy_takes_the_time_of_its_bytes(rows):
    assert rows["copy"]["limiter"] in ("dram", "l2") and not rows["copy"]["doubts"]
    assert 1 <= rows["copy"]["us"] / (2 + 2 * 4 * 2**25 / 2.7e6) < 1.25


def test_loops_run_as_often_as_an_integer_tensor_says_and_one_long_block_is_found(rows):
    assert rows["one long loop"]["limiter"] == "tail"
    assert rows["one long loop"]["us"] > 20 * rows["short loops"]["us"]


def test_a_loop_that_floats_control_is_marked_unreliable(rows):
    assert any("could not follow the branch" in doubt for doubt in rows["loop on floats"]["doubts"])


def test_the_launches_of_a_plan_are_followed():
    printed = run_compiled("-m", "benchmarks.gpu_model.layer", "mutag", "--ppgn", "--pair-width", 4, "--table")
    assert "g2n2_product_backward" in printed and "UNRELIABLE" not in printed
