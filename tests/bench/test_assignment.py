import dataclasses

import pytest

from g2n2_ext.bench import compare
from g2n2_ext.bench.assignment import COSTS, MatchingWorkload, SolverWorkload

SMALL = [
    *(SolverWorkload(costs, 3, 9, 6) for costs in COSTS),
    SolverWorkload("uniform", 2, 4, 4, dropin=True),
    MatchingWorkload("pairs", 3, False),
    MatchingWorkload("cdist", 2, True),
]


@pytest.mark.parametrize("workload", SMALL, ids=lambda workload: workload.name)
def test_every_contender_is_right(workload, device):
    comparison = compare(workload.case(device), seconds=0)
    assert [entry.name for entry in comparison.measurements] == workload.contenders(device.type)
    assert not comparison.faults and comparison.ours.timings


def test_a_cheap_answer_that_is_no_assignment_is_wrong(device):
    case = SolverWorkload("products", 1, 2, 2).case(device)
    ours = case.contenders[0]
    cheat = dataclasses.replace(ours, prepare=lambda: lambda: ours.prepare()() * 0)
    assert compare(dataclasses.replace(case, contenders=[cheat]), seconds=0).ours.status == "wrong"
