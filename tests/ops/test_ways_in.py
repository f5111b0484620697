"""Every way to a kernel checks the same: eager calls, which skip the dispatcher, registered ops, and backward."""

import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from g2n2_ext import PairLayout, pair_linear, pair_matmul, use_backend
from g2n2_ext.backends import instruction_set
from tests.ops.cases import each_op
from tests.ops.recording import record_every_op
from tests.subjects import LAYERS, build, draw, loss, run, step
from tests.targets import Target

LAYOUT = PairLayout.from_sizes([2, 3])
both_ways = pytest.mark.parametrize("way", [nullcontext, torch.autograd.profiler.profile], ids=["direct", "dispatcher"])


def test_lazily_negated_and_lazily_zero_tensors_keep_their_values():
    a, b = torch.randn(2, 13, 4)
    assert torch.equal(pair_matmul(torch._neg_view(a), b, LAYOUT), pair_matmul(-a, b, LAYOUT))
    assert not pair_matmul(torch._efficientzerotensor(13, 4), b, LAYOUT).any()


@both_ways
def test_a_refill_before_the_backward_pass_is_refused(way):
    layout = PairLayout.with_capacity(graphs=2, nodes=5, pairs=13, max_size=3).refill_([2, 3])
    a = torch.randn(13, 4, requires_grad=True)
    with way():
        out = pair_matmul(a, a, layout)
    layout.refill_([3, 2])
    with pytest.raises(RuntimeError, match="refilled between"):
        out.sum().backward()


@each_op
def test_batched_upstream_gradients(case):
    inputs = [tensor.requires_grad_() for tensor in case.inputs(Target("any"), LAYOUT)]
    out = case.op(LAYOUT, *inputs)
    seeds, gradients = torch.randn(3, *out.shape), partial(torch.autograd.grad, out, inputs, retain_graph=True)
    looped = [torch.stack(each) for each in zip(*map(gradients, seeds), strict=True)]
    torch.testing.assert_close(gradients(seeds, is_grads_batched=True), looped, rtol=0, atol=0)
    torch.testing.assert_close(torch.func.vmap(gradients)(seeds), looped, rtol=1e-4, atol=1e-4)


def test_a_profile_names_the_op():
    with torch.autograd.profiler.profile() as profile:
        pair_matmul(torch.ones(13, 1), torch.ones(13, 1), LAYOUT)
    assert "g2n2_ext::pair_matmul" in {event.name for event in profile.function_events}


FREE_ROWS = {  # arguments that may have any number of rows
    ("g2n2_ext::gelu", "features"),
    ("g2n2_ext::pair_update", "output"),
    ("g2n2_ext::node_update", "output"),
    ("g2n2_ext::g2n2_layer", "node_output"),
}


def test_registered_ops_refuse_every_tensor_of_a_wrong_size_or_dtype():
    changes = (lambda t: t[:-1], lambda t: t[..., :0], lambda t: t[None], lambda t: t.to(torch.int8))
    for op, arguments in record_every_op(torch.device("cpu")).items():
        for argument, (place, value) in zip(op._schema.arguments, enumerate(arguments), strict=True):
            for change in changes if isinstance(value, torch.Tensor) else ():
                if change is changes[0] and (op.name(), argument.name) in FREE_ROWS:
                    continue
                if change is changes[1] and argument.name == "saved":  # an empty one is computed again
                    continue
                with pytest.raises((ValueError, TypeError)):
                    op(*arguments[:place], change(value.detach()), *arguments[place + 1 :])


@pytest.mark.parametrize("field", ["ptr", "pair_ptr", "diagonal"])
def test_registered_ops_refuse_offsets_past_the_rows(field):
    for op, arguments in record_every_op(torch.device("cpu")).items():
        names = [argument.name for argument in op._schema.arguments]
        with pytest.raises(ValueError, match="layout"):
            op(*[value + 100_000 if name == field else value for name, value in zip(names, arguments, strict=True)])


def test_registered_ops_refuse_a_back_end_that_cannot_serve_them():
    a, matmul = torch.ones(13, 1), torch.ops.g2n2_ext.pair_matmul
    with pytest.raises(ValueError, match="^backend must be one of"):
        matmul("fast", *LAYOUT.fields(), a, a, False, False)
    with pytest.raises(TypeError, match="no kernels for torch.float16"):
        matmul(instruction_set(), *LAYOUT.fields(), a.half(), a.half(), False, False)
    with pytest.raises(ValueError, match="only for a CPU"):
        torch.ops.g2n2_ext.pair_transpose("reference", *LAYOUT.fields(), a)


def add_in_place(layout, field):
    getattr(layout, field).add_(100_000)


def replace(layout, field):
    setattr(layout, field, getattr(layout, field) + 100_000)


@pytest.mark.parametrize("backend", ["reference", instruction_set()])
@pytest.mark.parametrize("spoil", [add_in_place, replace])
@pytest.mark.parametrize("field", ["ptr", "pair_ptr", "batch", "diagonal", "source"])
def test_a_changed_layout_is_refused_in_either_pass(field, spoil, backend):
    layout, a = PairLayout.from_sizes([2, 3]), torch.ones(13, 1, requires_grad=True)
    with use_backend(backend):
        out = pair_matmul(a, a, layout)
        spoil(layout, field)
        with pytest.raises(ValueError, match="^the layout's tensors were changed"):
            pair_matmul(a, a, layout)
        if spoil is add_in_place or backend != "reference":  # else the backward pass holds the old, sound tensors
            with pytest.raises(ValueError, match="^the layout's tensors were changed"):
                out.sum().backward()


def test_a_changed_layout_refuses_to_index():
    layout = PairLayout.from_sizes([2, 3])
    dense = layout.to_dense(torch.ones(13, 1))
    add_in_place(layout, "diagonal")
    for call in (layout.pair_nodes, partial(layout.to_dense, torch.ones(13, 1)), partial(layout.from_dense, dense)):
        with pytest.raises(ValueError, match="^the layout's tensors were changed"):
            call()


def test_a_layout_changed_behind_torchs_back_is_refused_on_a_cpu():
    layout = PairLayout.from_sizes([2, 3])
    layout.pair_ptr.numpy()[1:] += 100_000
    with pytest.raises(ValueError, match="^the layout's offsets"):
        pair_matmul(torch.ones(13, 1), torch.ones(13, 1), layout)


def test_a_layout_that_was_changed_and_changed_back_still_serves():
    layout, a = PairLayout.from_sizes([2, 3]), torch.randn(13, 2)
    layout.ptr.add_(1).sub_(1)
    assert torch.equal(pair_matmul(a, a, layout), pair_matmul(a, a, LAYOUT))


@pytest.mark.parametrize("kind", LAYERS)
@both_ways
@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: setattr(tensor, "data", torch.empty(0)),
        lambda tensor: setattr(tensor, "data", tensor.data[:-1]),
        lambda tensor: setattr(tensor, "data", tensor.data.half()),
        lambda tensor: tensor.untyped_storage().resize_(0),
    ],
    ids=["emptied", "shortened", "cast", "freed"],
)
def test_a_tensor_that_changes_before_the_backward_pass_is_refused(kind, way, change):
    for place in range(len([*draw(kind, "cpu").features, *build(kind, "cpu").parameters()])):
        module, batch = build(kind, "cpu"), draw(kind, "cpu")
        name, tensor = [*enumerate(batch.features), *module.named_parameters()][place]
        total = loss(run(module, batch))
        change(tensor)
        with way(), pytest.raises((ValueError, TypeError)):
            total.backward()
            pytest.fail(f"{name} was not noticed")


def test_a_known_kind_of_call_hides_no_other():
    """The first call is remembered, and each later one differs from it in one way."""
    pairs, weight, bias = torch.randn(13, 4), torch.randn(4, 4), torch.randn(4)
    expected = pair_linear(pairs, LAYOUT, weight, bias)
    assert torch.equal(pair_linear(pairs, LAYOUT, weight.T.contiguous().T, bias), expected)
    assert torch.equal(pair_linear(pairs.T.contiguous().T, LAYOUT, weight, bias), expected)
    assert torch.equal(pair_linear(pairs, LAYOUT, torch._neg_view(-weight), bias), expected)
    assert pair_linear(pairs, LAYOUT, weight, bias.clone().requires_grad_()).requires_grad
    for arguments in ((pairs[1:], weight, bias), (pairs, weight[1:], bias), (pairs, weight, bias.to("meta"))):
        with pytest.raises(ValueError):
            pair_linear(arguments[0], LAYOUT, *arguments[1:])
    with pytest.raises(TypeError):
        pair_linear(pairs, LAYOUT, weight.double(), bias)


def test_a_strided_row_says_nothing_of_longer_features():
    wide, weight, bias = torch.randn(13, 14), torch.randn(3, 7), torch.randn(3)
    pair_linear(wide[:1, :7], PairLayout.from_sizes([1]), weight, bias)
    torch.testing.assert_close(pair_linear(wide[:, :7], LAYOUT, weight, bias), wide[:, :7] @ weight.T + bias)


def test_a_large_result_is_an_ordinary_tensor():
    layout = PairLayout.from_sizes([400])
    out = pair_matmul(torch.ones(400**2, 1), torch.ones(400**2, 1), layout)
    assert (out.resize_(2 * 400**2, 1)[: 400**2] == 400).all()


WITHOUT_PRIVATE_CALLS = """
import importlib.util, sys, torch

# torch needs these names itself, so they are missing only while the package looks them up.
hidden = [(eval(path.rpartition(".")[0]), path.rpartition(".")[2]) for path in sys.argv[1:]]
kept = [getattr(owner, name) for owner, name in hidden]
for owner, name in hidden:
    delattr(owner, name)
spec = importlib.util.spec_from_file_location("g2n2_ext.torch_internals", "g2n2_ext/torch_internals.py")
spec.loader.exec_module(sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
for (owner, name), value in zip(hidden, kept):
    setattr(owner, name, value)

from tests.subjects import build, draw, step
torch.manual_seed(0)
module, batch = build("G2N2", "cpu").double(), draw("G2N2", "cpu").to(torch.float64)
print(sum(float(tensor.square().sum()) for tensor in step(module, batch)))
"""


@pytest.mark.parametrize(
    "missing",
    [
        "torch._C._dynamo.guards.TensorGuards torch._assert_async torch.cpu._is_avx512_bf16_supported",
        "torch._C._dispatch_tls_local_include_set torch._C._functorch.is_functorch_wrapped_tensor",
        "torch._C._are_functorch_transforms_active torch.nn.modules.module._global_backward_pre_hooks",
    ],
)
def test_a_missing_private_call_changes_no_result(missing, pytestconfig):
    module, batch = build("G2N2", "cpu").double(), draw("G2N2", "cpu").to(torch.float64)
    command = [sys.executable, "-c", WITHOUT_PRIVATE_CALLS, *missing.split()]
    found = float(subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True))
    assert found == pytest.approx(sum(float(tensor.square().sum()) for tensor in step(module, batch)), rel=1e-9)
