"""When plans are built, what they allocate, and what happens when their kernels cannot be trusted."""

import json
import random
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from g2n2_ext import PairLayout, pair_attention, pair_matmul, use_backend
from g2n2_ext.bench.layers import LayerProblem
from g2n2_ext.bench.measure import peak_memory
from g2n2_ext.bench.workloads import select_workloads
from g2n2_ext.nn import G2N2Layer, PPGNLayer
from tests.ops import cases
from tests.targets import Target, outputs_and_gradients

triton = pytest.importorskip("triton")
from g2n2_ext.cli.tune import tune  # noqa: E402
from g2n2_ext.files import claim_output  # noqa: E402
from g2n2_ext.kernels.launching import building, cards, compiling, planned, tiles, trial, tuning, winners  # noqa: E402
from g2n2_ext.kernels.launching.machine_code import Findings  # noqa: E402

PACKED_BYTES = 1909 * 2**20  # `g2n2 bench stack-512 --baselines packed`
pytestmark = pytest.mark.usefixtures("interpreted_gpu")


def step_of(layer, sizes):
    layout = PairLayout.from_sizes(sizes)
    features = [torch.randn(layout.num_pairs, layer.pair_in)]
    if isinstance(layer, G2N2Layer):
        features.insert(0, torch.randn(layout.num_nodes, layer.node_in))
    return partial(outputs_and_gradients, partial(layer, layout=layout), features)


@pytest.fixture
def idle_kernels(monkeypatch):
    """Plans run as on an H100, and their launches do nothing."""
    monkeypatch.setattr(cards, "stand_in", cards.stand_in._replace(is_tried_out=False))
    monkeypatch.setattr(compiling, "bind_interpreted", lambda launch: compiling.Bound(lambda *_: None, (), 2 * 132))


def skip_launches(monkeypatch, is_broken):
    bind = compiling.bind_interpreted

    def broken(launch):
        return bind(launch)._replace(launcher=lambda *_: None) if is_broken(launch) else bind(launch)

    monkeypatch.setattr(compiling, "bind_interpreted", broken)
    allocate = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: allocate(*args, **kwargs).fill_(7))


def test_fifty_new_batches_build_one_plan_for_each_pass_and_size_class(idle_kernels):
    layer, draw, classes, built = G2N2Layer(8, 8, 8, 8), random.Random(0), set(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planned, "before_building", lambda function, named, size_class: built.append(size_class))
        for _ in range(50):
            sizes = [draw.randint(5, 29) for _ in range(draw.randint(20, 80))]
            classes.add(tiles.SizeClass.of(sum(sizes), sum(size * size for size in sizes)))
            step_of(layer, sizes)()
    assert len(classes) == 2
    assert sorted(built) == sorted(2 * list(classes))


@pytest.mark.parametrize("capability", [86, 90])
def test_three_layers_need_a_third_of_the_packed_baselines_memory(capability, idle_kernels, monkeypatch):
    monkeypatch.setattr(cards, "stand_in", cards.stand_in._replace(capability=capability))
    (workload,) = [workload for workload in select_workloads(["memory"]) if workload.name == "stack-512"]
    (ours,) = LayerProblem(workload, torch.device("cpu"), "float32").contenders([])
    assert 0.2 < peak_memory(ours.prepare(), torch.device("cpu")) / PACKED_BYTES <= 1 / 3


def test_a_trial_passes_right_kernels_and_leaves_the_generator_alone():
    step = step_of(G2N2Layer(3, 4, 2, 5), [3, 2])
    state = torch.get_rng_state()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        step()
    assert sum(len(function.plans) for function in planned.EVERY) == 2
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", cases.EACH_OP)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_every_op_passes_its_trial(name, dtype, monkeypatch):
    monkeypatch.setattr(trial, "SIZES", (3, 0, 1, 2))
    case, target = cases.EACH_OP[name], Target("triton", dtype=dtype)
    layout = target.layout([2])
    with use_backend("triton"):  # which raises if a trial fails
        found = outputs_and_gradients(partial(case.op, layout), case.inputs(target, layout))
    assert all(tensor.isfinite().all() for tensor in found)


def test_attention_with_dropout_passes_its_trial(monkeypatch):
    monkeypatch.setattr(trial, "SIZES", (3, 0, 1, 2))
    attend = partial(pair_attention, layout=PairLayout.from_sizes([2]), heads=2, dropout=0.5)
    with use_backend("triton"):
        assert all(found.isfinite().all() for found in outputs_and_gradients(attend, torch.randn(4, 4, 6)))


@pytest.mark.parametrize("launch_name", ["product", "grad_hidden"], ids=["forward", "backward"])
def test_a_wrong_kernel_gives_one_warning_and_right_results(launch_name, monkeypatch):
    skip_launches(monkeypatch, lambda launch: launch.name == launch_name)
    layer = PPGNLayer(3, 4)
    steps = [step_of(layer, sizes) for sizes in ([3, 2], [4, 4, 1])]
    with pytest.warns(RuntimeWarning, match="plain PyTorch.*in a trial in float32.*Please report.*sm_90") as caught:
        found = [step() for step in steps]
    assert len(caught) == 1
    with use_backend("reference"):
        torch.testing.assert_close(found, [step() for step in steps])


def test_a_forced_back_end_raises_where_it_would_fall_back(monkeypatch):
    skip_launches(monkeypatch, lambda launch: True)
    with use_backend("triton"), pytest.raises(RuntimeError, match="cannot run matmul, because in a trial"):
        pair_matmul(torch.ones(4, 1), torch.ones(4, 1), PairLayout.from_sizes([2]))


def fake_compiler(monkeypatch, findings_of):
    """Returns the tiles of each launch that gets bound."""
    bound = []

    def compile_launches(launches):
        found = [(launch, *findings_of(launch)) for launch in launches]
        return [
            compiling.Compiled(launch, SimpleNamespace(metadata=SimpleNamespace(shared=shared)), findings)
            for launch, findings, shared in found
        ]

    def bind(compiled):
        bound.append(compiled.launch.tiles)
        return compiling.bind_interpreted(compiled.launch)

    monkeypatch.setattr(building, "INTERPRETED", False)
    monkeypatch.setattr(compiling, "compile_launches", compile_launches)
    monkeypatch.setattr(compiling, "bind", bind)
    return bound


def square_of_ones():
    return pair_matmul(torch.ones(4, 1), torch.ones(4, 1), PairLayout.from_sizes([2]))


@pytest.mark.parametrize(
    "fault", [(Findings(99, 0, True), 0), (Findings(99, 0, False), 2**20), (Findings(255, 8, False), 0)]
)
def test_tiles_that_are_miscompiled_too_large_or_spill_are_never_bound(fault, monkeypatch):
    first = tiles.Tiles(4, 8, 2)
    bound = fake_compiler(monkeypatch, lambda launch: fault if launch.tiles == first else (Findings(99, 0, False), 0))
    assert square_of_ones().tolist() == [[2]] * 4
    assert bound == [tiles.Tiles(4, 4, 4)]


def test_a_launch_whose_tiles_are_all_miscompiled_runs_on_the_reference(monkeypatch):
    bound = fake_compiler(monkeypatch, lambda launch: (Findings(99, 0, True), 0))
    with pytest.warns(RuntimeWarning, match="known fault of ptxas"):
        assert square_of_ones().tolist() == [[2]] * 4
    assert not bound


def test_a_compiler_that_fails_gives_a_warning_and_right_results(monkeypatch):
    def fail(launch):
        raise RuntimeError("PassManager::run failed")

    fake_compiler(monkeypatch, fail)
    with pytest.warns(RuntimeWarning, match="could not compile or load it: PassManager"):
        assert square_of_ones().tolist() == [[2]] * 4


def test_tuning_keeps_the_fastest_tiles_that_are_right(monkeypatch):
    fastest, wrong = tiles.Tiles(4, 4, 4), tiles.Tiles(4, 2, 4)
    skip_launches(monkeypatch, lambda launch: launch.tiles == wrong)
    times = iter([10, 5, 4.9])  # the wrong tiles come third, and must not be timed; the last gain too little
    monkeypatch.setattr(tuning, "microseconds", lambda launch, device: next(times))
    with tuning.tuning(deadline=float("inf")) as outcomes:
        square_of_ones()
    ((name, before, after, (reason,), is_complete),) = outcomes
    assert (name, before, after, is_complete) == ("matmul", 10, 5, True)
    assert reason.startswith("choice 3: in a trial")

    planned.forget_plans()
    winners.of.cache_clear()
    assert square_of_ones().tolist() == [[2]] * 4
    (built,) = [built for function in planned.EVERY for built in function.plans.values()]
    assert [launch.tiles for launch in built.plan.launches] == [fastest]


def test_the_command_saves_what_it_has_timed_and_names_the_rest(capsys):
    tune(widths="2,3", sizes="3,2", model="ppgn", seconds=0)
    printed, path = capsys.readouterr().out, winners.path_of(cards.stand_in)
    assert "3,2 at width 2, ppgn_layer_backward:" in printed and "Out of time before 3,2 at width 3" in printed
    assert triton.__version__ in path.name and str(path) in printed
    assert "ppgn_layer: product at width 2, float32, small graphs, few pairs" in json.loads(path.read_text())
    with claim_output(path, overwrite=True), pytest.raises(ValueError, match="another command"):
        tune(widths="2", sizes="3")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"widths": "16,x"}, "--widths"), ({"widths": "0"}, "--widths"), ({"precision": "float64"}, "--precision")],
)
def test_the_command_names_a_bad_option(options, message):
    with pytest.raises(ValueError, match=message):
        tune(**options)


def test_the_command_needs_a_gpu(monkeypatch):
    monkeypatch.setattr("g2n2_ext.backends.triton_on_cpu", False)
    with pytest.raises(ValueError, match="without a GPU"):
        tune()


@pytest.mark.parametrize("content", ["{", "[]", '{"a": {"warps": 4, "colour": 1}}', '{"a": {"warps": "four"}}'])
def test_a_damaged_file_of_winners_gives_a_warning_and_the_default_tiles(content):
    path = winners.path_of(cards.stand_in)
    path.parent.mkdir(parents=True)
    path.write_text(content)
    with pytest.warns(UserWarning, match="cannot read"):
        assert square_of_ones().tolist() == [[2]] * 4
