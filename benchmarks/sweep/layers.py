"""Layers, drop-ins and models, beside the baselines of `g2n2 bench`."""

import copy
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config
from torch import Tensor, nn

from benchmarks.sweep.cells import SHAPES, Cell, Feature
from benchmarks.sweep.tensors import CPU, Inputs, module_form, suits
from g2n2_ext.bench import Case
from g2n2_ext.bench.layers import LayerProblem
from g2n2_ext.bench.plain import DYNAMIC, PLAIN, PlainLayer
from g2n2_ext.bench.workloads import Workload
from g2n2_ext.grammar import GrammarLayer, GrammarModel
from g2n2_ext.nn import G2N2, PPGN, G2N2Layer

ON_ROWS = ("packed", "looped")
MODEL_LAYERS = 2
BELOW_2000_NODES = tuple(shape for shape in SHAPES if shape != "2000 nodes")  # the two plain layers cover that


def layer_case(model: str, dropin: bool) -> Callable[[Cell], Case]:
    def case(cell: Cell) -> Case:
        # The block takes a padded tensor, and its authors feed it graphs of one size.
        is_block = dropin and model == "ppgn"
        sizes = (round((cell.pairs / len(cell.sizes)) ** 0.5),) * len(cell.sizes) if is_block else cell.sizes
        workload = Workload(cell.feature.name, str(cell), sizes, cell.node_width, cell.pair_width, model, dropin=dropin)
        known = (*DYNAMIC, *ON_ROWS, "dense") if model in ("g2n2", "ppgn") else PLAIN[model]
        names = ["dense"] if is_block else [name for name in known if suits(name, cell)]
        whole = LayerProblem(workload, CPU, cell.precision, cell.training).case(names)
        return dataclasses.replace(whole, contenders=[c for c in whole.contenders if not (dropin and c.name == "ours")])

    return case


def plain_forms(given: Inputs, model: nn.Module, call: Callable[..., Any]) -> dict[str, Any]:
    """The model with a baseline in place of each layer. It keeps our input handling and pooling."""

    def on_layers(name: str) -> nn.Module:
        plain = copy.deepcopy(model)
        plain.layers = nn.ModuleList(PlainLayer(layer, name, given.index) for layer in plain.layers)
        return plain

    names = ON_ROWS + (DYNAMIC if isinstance(model, G2N2) else ())
    return {name: module_form(lambda name=name: on_layers(name), call) for name in names}


def model_case(kind: type, level: str | None = "graph") -> Callable[[Cell], Case]:
    """From a plain PyG batch. With no `level`, each cell draws one of the other three."""

    def case(cell: Cell) -> Case:
        given, chosen = Inputs(cell), level or ("node", "edge", "pair")[cell.seed % 3]
        edges, batch = given.edge_index(), given.layout.batch
        shape = given.D, given.C if kind is PPGN else given.D, MODEL_LAYERS, 2
        model = (G2N2 if kind is GrammarModel else kind)(*shape, level=chosen, reduce="mean", pair_channels=given.C)
        tested = model
        if kind is GrammarModel:
            tested = GrammarModel("g2n2", *shape, level=chosen, reduce="mean", pair_channels=given.C)
            tested.layers = nn.ModuleList(map(GrammarLayer.from_g2n2, model.layers))
            tested.readout, tested.head = model.readout, model.head

        def call(model: nn.Module, x: Tensor) -> Tensor:
            return model(x, edges, None, batch)

        forms = {"ours": module_form(lambda: copy.deepcopy(tested), call)} | plain_forms(given, model, call)
        whole = given.case([given.nodes()], forms, non_smooth=kind is PPGN)
        return _in_any_order(whole) if kind is GrammarModel else whole

    return case


def grammar_layer_case(cell: Cell) -> Case:
    given = Inputs(cell)
    layer, layout = G2N2Layer(given.D, given.D, given.C, given.C), given.layout

    def translated(module: nn.Module, x: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        values = module({"Vc": x, "M": pairs}, layout)
        return values["Vc"], values["M"]

    def plain(name: str) -> Any:
        return module_form(
            lambda: PlainLayer(copy.deepcopy(layer), name, given.index), lambda m, *state: m(*state, layout)
        )

    forms = {"ours": module_form(lambda: GrammarLayer.from_g2n2(layer), translated)}
    return _in_any_order(given.case([given.nodes(), given.pairs()], forms | {n: plain(n) for n in ON_ROWS + DYNAMIC}))


def _in_any_order(case: Case) -> Case:
    """A translated layer lists its weights in an order of its own, so each gradient is checked against the nearest."""

    def arrange(found: list[Tensor]) -> list[Tensor]:
        return [
            min(
                (t for t in found if t.shape == exact.shape),
                key=lambda t: float(torch.dist(t.detach().double(), exact)),
            )
            for exact in case.yardstick.expected
        ]

    return dataclasses.replace(case, contenders=[dataclasses.replace(c, answer=arrange) for c in case.contenders])


FEATURES = [
    Feature("G2N2Layer", "layer", layer_case("g2n2", dropin=False)),
    Feature("PPGNLayer", "layer", layer_case("ppgn", dropin=False)),
    Feature("GrammarLayer", "layer", grammar_layer_case, BELOW_2000_NODES),
    Feature("dropin.G2N2Layer", "layer", layer_case("g2n2", dropin=True), BELOW_2000_NODES),
    Feature("dropin.RegularBlock", "layer", layer_case("ppgn", dropin=True), BELOW_2000_NODES),
    Feature("G2N2", "layer", model_case(G2N2), BELOW_2000_NODES),
    Feature("G2N2, other levels", "layer", model_case(G2N2, level=None), SHAPES[:3], variants=()),
    Feature("PPGN", "layer", model_case(PPGN), BELOW_2000_NODES),
    Feature("GrammarModel", "layer", model_case(GrammarModel), SHAPES[:3], variants=()),
]


def compile_peers() -> None:
    """Compile the dynamic peers on a usual batch, because the first shapes decide how their loops are threaded."""
    torch.fx.experimental._config.use_duck_shape = False  # or widths that happen to be equal would compile again
    torch._dynamo.config.force_parameter_static_shapes = False
    torch._dynamo.config.recompile_limit = 64
    logging.getLogger("torch._inductor.codecache").setLevel(logging.ERROR)  # it warns of entries that it cannot load
    for training in (True, False):
        problem = LayerProblem(Workload("", "", (17, 21) * 16, 24, 20), CPU, "float32", training)
        problem.contenders(DYNAMIC[:1])[-1].prepare()()
