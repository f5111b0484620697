import gc
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from g2n2_ext import PairLayout, nn, use_backend
from g2n2_ext.bench.measure import relative_error
from g2n2_ext.dropin import G2N2Layer, RegularBlock

CONFIG = SimpleNamespace(architecture=SimpleNamespace(depth_of_mlp=2))
BUILDERS = {
    "g2n2_layer_a": lambda: G2N2Layer(6, 10, 11, 7, "cpu"),
    "g2n2_layer_b": lambda: G2N2Layer(nedgeinput=8, nedgeoutput=4, nnodeinput=3, nnodeoutput=5, device="cpu"),
    "ppgn_block": lambda: RegularBlock(CONFIG, 5, 12),
}


def load(name, device="cpu", dtype=torch.float64):
    with np.load(Path(__file__).parents[1] / "cases" / f"{name}.npz") as file:
        case = {key: torch.from_numpy(file[key]).to(device) for key in file}
    module = BUILDERS[name]().to(device, dtype)
    module.load_state_dict({key[6:]: value for key, value in case.items() if key.startswith("param/")}, strict=True)
    for key in case:
        if key.startswith(("in/", "grad/out/")):
            case[key] = case[key].to(dtype).requires_grad_(key.startswith("in/"))
    return module, case


def call(module, case):
    if "in/dense" in case:
        return {"dense": module(case["in/dense"])}
    names = ("in/x", "edge_index", "node_index", "in/pairs", "batch_node", "batch_edge", "sizes")
    return dict(zip(("x", "pairs"), module(*(case[name] for name in names)), strict=True))


def published_error(name, device, dtype, wrap=lambda module: module):
    module, case = load(name, device, dtype)
    outputs = call(wrap(module), case)
    torch.autograd.backward(list(outputs.values()), [case[f"grad/out/{key}"] for key in outputs])
    found = {f"out/{key}": value.detach() for key, value in outputs.items()}
    found |= {f"grad/in/{key}": case[f"in/{key}"].grad for key in outputs}
    found |= {f"grad/param/{key}": value.grad for key, value in module.named_parameters()}
    keys = [key for key in case if key.startswith(("out/", "grad/in/", "grad/param/"))]
    return relative_error([found[key] for key in keys], [case[key] for key in keys])


@pytest.mark.parametrize("name", BUILDERS)
def test_outputs_and_gradients_are_the_published_ones(name, device):
    assert published_error(name, device, torch.float64) < 1e-9
    with use_backend("reference"):
        plain = published_error(name, device, torch.float32)
    assert published_error(name, device, torch.float32) <= 4 * plain


@pytest.mark.parametrize(("name", "fullgraph"), [("g2n2_layer_b", False), ("ppgn_block", True)])
def test_compiled_gives_the_same(name, fullgraph):
    def wrap(module):
        return torch.compile(module, backend="aot_eager", fullgraph=fullgraph)

    assert published_error(name, "cpu", torch.float32, wrap) == published_error(name, "cpu", torch.float32)


@pytest.mark.parametrize("name", BUILDERS)
def test_from_published_builds_the_drop_in(name):
    module, case = load(name)
    torch.testing.assert_close(call(type(module).from_published(module.state_dict()), case), call(module, case))


def indices(sizes):
    layout = PairLayout.from_sizes(sizes)
    ends = layout.pair_nodes()
    return layout, torch.cat([layout.ptr[layout.batch[ends[:1]]], ends])


def test_layers_share_one_layout_while_edge_index_lives(monkeypatch):
    module, case = load("g2n2_layer_a")
    built, build = [], PairLayout.from_sizes
    monkeypatch.setattr(PairLayout, "from_sizes", lambda *args: built.append(build(*args)) or built[-1])
    call(module, case)
    call(BUILDERS["g2n2_layer_a"]().double(), case)
    assert len(built) == 1
    layout = weakref.ref(built.pop())
    del case
    gc.collect()
    assert layout() is None


def test_buffers_refilled_behind_torchs_back_give_the_new_batch():
    layer, x, pairs, sizes = G2N2Layer(4, 4, 4, 4), torch.randn(5, 4), torch.randn(13, 4), torch.tensor([2, 3])
    edge_index = indices([2, 3])[1]
    layer(x, edge_index, None, pairs, None, None, sizes)
    layout, refill = indices([3, 2])
    edge_index.numpy()[:], sizes.numpy()[:] = refill.numpy(), [3, 2]
    expected = nn.G2N2Layer.forward(layer, x, pairs, layout)
    torch.testing.assert_close(layer(x, edge_index, None, pairs, None, None, sizes), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("edge_index", lambda index: index[[0, 2, 1]], "row-major"),
        ("edge_index", lambda index: index[:, 1:], "every pair"),
        ("edge_index", lambda index: index[1:], r"\[3, pairs\]"),
        ("sizes", lambda sizes: sizes.flip(0), "num_node"),
        ("in/pairs", lambda pairs: pairs[1:], "C must have"),
    ],
)
def test_arguments_that_disagree_are_refused(key, change, cause):
    module, case = load("g2n2_layer_a")
    with pytest.raises(ValueError, match=cause):
        call(module, case | {key: change(case[key])})


@settings(deadline=None, max_examples=25, derandomize=True)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=4))
def test_sizes_make_each_graph_come_out_as_if_alone(sizes):
    block, _ = load("ppgn_block")  # its biases are not zero
    dense = torch.full((len(sizes), 5, 6, 6), torch.nan, dtype=torch.float64)
    expected = torch.zeros(len(sizes), 12, 6, 6, dtype=torch.float64)
    for graph, n in enumerate(sizes):
        dense[graph, :, :n, :n].normal_()
        expected[graph, :, :n, :n] = block(dense[graph, None, :, :n, :n])[0]
    torch.testing.assert_close(block(dense, sizes=sizes), expected)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_the_result_keeps_the_inputs_memory_format(memory_format):
    block, case = load("ppgn_block")
    out = block(case["in/dense"].contiguous(memory_format=memory_format))
    assert out.is_contiguous(memory_format=memory_format)
    torch.testing.assert_close(out, case["out/dense"])


@pytest.mark.parametrize(
    ("shape", "sizes", "cause"),
    [
        ((2, 5, 3, 4), None, "inputs must"),
        ((2, 4, 3, 3), None, "inputs must"),
        ((1, 5, 20_000, 20_000), None, "limit"),
        ((2, 5, 3, 3), [3], "sizes must"),
        ((2, 5, 3, 3), [3, 4], "sizes must"),
    ],
)
def test_a_block_refuses_what_does_not_fit(shape, sizes, cause):
    with pytest.raises(ValueError, match=cause):
        RegularBlock(CONFIG, 5, 12)(torch.zeros(1).expand(shape), sizes)


@pytest.mark.parametrize("name", ["g2n2_layer_b", "ppgn_block"])
def test_a_call_inside_a_transform_leaves_nothing_stale(name):
    module, case = load(name)
    key = "in/dense" if name == "ppgn_block" else "in/pairs"

    def total(features):
        return sum(out.sum() for out in call(module, case | {key: features}).values())

    inside = torch.func.grad(total)(case[key])
    torch.testing.assert_close(torch.autograd.grad(total(case[key]), case[key])[0], inside)
