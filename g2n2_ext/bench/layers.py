"""A workload's contenders: our layers and the baselines, forward and backward, on the same weights and inputs."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from g2n2_ext import dropin
from g2n2_ext.backends import backend_name
from g2n2_ext.bench.baselines import Index, Weights, heads_for
from g2n2_ext.bench.harness import Case, Contender, skip_reason
from g2n2_ext.bench.machine import PRECISIONS, autocast, computed_in, peak_flops
from g2n2_ext.bench.measure import Step
from g2n2_ext.bench.plain import BASELINES, DYNAMIC, PLAIN, Layer, State, plain_layer
from g2n2_ext.bench.tolerance import NUDGE, backward_gain, serial_sum_tolerance, yardstick
from g2n2_ext.bench.workloads import PPGN_DEPTH, Workload
from g2n2_ext.layout import PairLayout
from g2n2_ext.nn import EdgeAttention, G2N2Layer, PPGNLayer, TriangleMultiplication

MAX_UNROLLED_GRAPHS = 64  # torch.compile unrolls the loop over graphs


class LayerProblem:
    """Seeded weights, inputs and upstream gradients of a workload, and every way to run them."""

    def __init__(self, workload: Workload, device: torch.device, precision: str, training: bool = True) -> None:
        self.training = training
        self.workload, self.device, self.precision, self.dtype = workload, device, precision, PRECISIONS[precision]
        self.ragged = workload.pairs != workload.padded_pairs
        packs = "packed" in PLAIN[workload.model] and workload.padded_pairs < 3 * workload.pairs
        self.leanest = "packed" if packs else "looped"
        if reason := skip_reason(self._baseline(self.leanest, torch.float64), device):
            raise ValueError(f"{workload.name}: checking the answer in float64 {reason}")
        self.layout, self.index = PairLayout.from_sizes(workload.sizes, device), Index(workload.sizes, device)
        generator = torch.Generator(device).manual_seed(0)

        def normal(shape: tuple[int, ...], scale: float = 1.0) -> Tensor:
            return (torch.randn(shape, generator=generator, device=device) * scale).to(self.dtype)

        shapes = [(self.layout.num_nodes, workload.node_width)] if workload.model == "g2n2" else []
        shapes.append((self.layout.num_pairs, workload.pair_width))
        self.inputs, self.upstream = ([normal(shape) for shape in shapes] for _ in range(2))
        self.weights = [
            {name: normal(shape, shape[1] ** -0.5 if shape[1:] else 1.0) for name, shape in _shapes(workload).items()}
            for _ in range(workload.layers)
        ]
        if workload.model == "ppgn":
            self._keep_relus_off_zero()

    def contenders(self, names: Sequence[str] = BASELINES) -> list[Contender]:
        """Ours, and those of the baselines `names` that this model has."""
        is_block = self.workload.model != "g2n2" and self.workload.dropin
        ours = [self._contender("ours", self._our_layer, padded=False)]
        if self.workload.dropin:
            adapter = self._contender("ours, drop-in", self._dropin_layer, padded=is_block)
            adapter = dataclasses.replace(adapter, capturable=is_block and not self.ragged)  # else it reads sizes
            # The block takes the baselines' own input, so it comes first and the speed-ups are its own.
            ours.insert(0 if is_block else 1, adapter)
        known = [name for name in names if name in BASELINES + DYNAMIC * (self.workload.model == "g2n2")]
        known = [name for name in known if name.partition("-")[0] in PLAIN[self.workload.model]]
        return ours + [self._baseline(name, self.dtype) for name in known]

    def case(self, names: Sequence[str] = BASELINES) -> Case:
        def run_plain(inputs: State, dtype: torch.dtype, gain: float) -> Sequence[Tensor]:
            moved = copy.copy(self)
            moved.inputs, moved.upstream = list(inputs), [gain * tensor for tensor in self.upstream]
            plain = moved._baseline(self.leanest, dtype)
            results = plain.answer(plain.prepare()())
            return [*results[: len(inputs)], *(gradient / gain for gradient in results[len(inputs) :])]

        plain = functools.partial(run_plain, dtype=self.dtype, gain=backward_gain(self.dtype))
        exact = functools.partial(run_plain, dtype=torch.float64, gain=1)
        dtype = computed_in(self.precision)
        # A PPGN's inputs move so little that its ReLUs stay off zero.
        nudge = min(NUDGE, 16 * torch.finfo(dtype).eps) if self.workload.model == "ppgn" else NUDGE
        right = yardstick(plain, exact, self.inputs, dtype, nudge)
        name = self.workload.name if self.precision == "float32" else f"{self.workload.name} {self.precision}"
        description = f"{self.workload}, {self.precision}, {backend_name(self.device, dtype)} back end"
        best = self.workload.flops / (1 if self.training else 3) / peak_flops(self.device, self.precision)
        return Case(name, description, self.device, self.contenders(names), right, best, self.workload.pairs)

    def _keep_relus_off_zero(self) -> None:
        """Shift each bias of a PPGN a little, so that zero lies in the widest gap between its channel's values.

        Otherwise rounding flips a few of the millions of ReLUs, and the check must allow the gradients 0.1% or more.
        """
        pairs = self.inputs[0].double()
        for weights in self.weights:
            for route in ("mlp1", "mlp2"):
                rows = pairs
                for depth in range(PPGN_DEPTH):
                    weight, bias = (weights[f"{route}.convs.{depth}.{part}"] for part in ("weight", "bias"))
                    mapped = rows @ weight.flatten(1).double().T
                    bias -= _middle_of_a_gap_near_zero(mapped + bias)
                    rows = mapped.add_(bias).relu_()
            if weights is not self.weights[-1]:
                exact = {name: weight.double() for name, weight in weights.items()}
                (pairs,) = plain_layer("ppgn", self.leanest)(exact, self.index, pairs)

    def _our_layer(self, weights: Weights) -> tuple[Layer, Weights]:
        model, width = self.workload.model, self.workload.pair_width
        if model == "attention":
            layer = self._loaded(EdgeAttention(width, heads_for(width)), weights)
        elif model == "triangle":
            layer = self._loaded(TriangleMultiplication(width), weights)
        else:
            layer = (G2N2Layer if model == "g2n2" else PPGNLayer).from_published(weights)
        return self._module(layer, lambda *state: layer(*state, self.layout))

    def _loaded(self, module: nn.Module, weights: Weights) -> nn.Module:
        module.to(self.device, self.dtype).load_state_dict(weights)
        return module

    def _dropin_layer(self, weights: Weights) -> tuple[Layer, Weights]:
        width, real = self.workload.pair_width, self.index.pair_mask
        if self.workload.model == "attention":
            attention = self._loaded(dropin.EdgeAttention(width, heads_for(width), 0.0), weights)
            triples = ~(real[:, :, :, None] & real[:, None]) if self.ragged else None
            return self._module(attention, lambda dense: attention(dense, dense, dense, triples))
        if self.workload.model == "triangle":
            triangle = self._loaded(dropin.TriangleMultiplicationOutgoing(width), weights)
            return self._module(triangle, functools.partial(triangle, mask=real if self.ragged else None))
        if self.workload.model == "ppgn":
            block = dropin.RegularBlock.from_published(weights)
            return self._module(block, functools.partial(block, sizes=self.workload.sizes if self.ragged else None))
        layer, layout = dropin.G2N2Layer.from_published(weights), self.layout
        ends, first = layout.pair_nodes(), layout.ptr[layout.batch]
        edge_index = torch.cat([first[ends[:1]], ends])
        node_index = torch.stack([first, torch.arange(layout.num_nodes, device=self.device)])
        batches = layout.batch, layout.batch[ends[0]], layout.sizes
        return self._module(layer, lambda x, pairs: layer(x, edge_index, node_index, pairs, *batches))

    def _module(self, module: torch.nn.Module, call: Callable[..., Any]) -> tuple[Layer, Weights]:
        parameters: Weights = dict(module.to(self.device, self.dtype).named_parameters())
        return (call if self.workload.model == "g2n2" else lambda pairs: (call(pairs),)), parameters

    def _baseline(self, name: str, dtype: torch.dtype) -> Contender:
        kind, compiled, workload = name.partition("-")[0], name.endswith("-compiled"), self.workload

        def build(weights: Weights) -> tuple[Layer, Weights]:
            if compiled:
                torch.compiler.reset()  # or the ninth workload would pass the limit on recompiling one function
            leaves: Weights = {key: nn.Parameter(weight.to(dtype, copy=True)) for key, weight in weights.items()}
            return functools.partial(plain_layer(workload.model, name), leaves, self.index), leaves

        unrolls = compiled and kind == "looped" and len(workload.sizes) > MAX_UNROLLED_GRAPHS
        skip = f"would unroll a loop over more than {MAX_UNROLLED_GRAPHS} graphs" if unrolls else None
        memory = _elements(workload, kind) * dtype.itemsize
        return self._contender(name, build, kind == "dense", dtype, memory, skip)

    def _contender(
        self,
        name: str,
        build: Callable[[Weights], tuple[Layer, Weights]],
        padded: bool,
        dtype: torch.dtype | None = None,
        memory: int = 0,
        skip: str | None = None,
    ) -> Contender:
        """A step returns the outputs, the inputs' gradients and the weights' gradients. Padding is not timed."""

        def arrange(state: State) -> list[Tensor]:
            return [tensor.to(dtype or self.dtype).detach() for tensor in (self._pad(state) if padded else state)]

        def prepare() -> Step:
            layers, named = zip(*map(build, self.weights), strict=True)
            parameters = [leaves[key] for leaves in named for key in self.weights[0]]
            inputs, upstream = [tensor.requires_grad_() for tensor in arrange(self.inputs)], arrange(self.upstream)

            def step() -> tuple[State, State, State]:
                state: State = inputs
                with torch.set_grad_enabled(self.training), autocast(self.device, self.precision):
                    for layer in layers:
                        state = layer(*state)
                grads = torch.autograd.grad(state, inputs + parameters, upstream) if self.training else ()
                return [tensor.detach() for tensor in state], grads[: len(inputs)], grads[len(inputs) :]

            return step

        def answer(result: tuple[State, State, State]) -> list[Tensor]:
            outputs, grads = (self._unpad(state) if padded and state else state for state in result[:2])
            return [*outputs, *grads, *result[2]]

        sums_serially = self.workload.model == "ppgn" and (name.startswith("dense") or self.dtype == torch.float64)
        least_tolerance = serial_sum_tolerance(self.dtype, self.workload.pairs) if sums_serially else 0.0
        return Contender(name, prepare, answer, name.startswith("ours"), True, memory, skip, least_tolerance)

    def _pad(self, state: State) -> State:
        pairs = self.index.pad_pairs(state[-1])
        if state[1:]:
            return [self.index.pad_nodes(state[0]), pairs]
        return [pairs.permute(0, 3, 1, 2).contiguous() if self.workload.model == "ppgn" else pairs]

    def _unpad(self, state: State) -> State:
        if state[1:]:
            return [self.index.unpad_nodes(state[0]), self.index.unpad_pairs(state[1])]
        return [self.index.unpad_pairs(state[0].permute(0, 2, 3, 1) if self.workload.model == "ppgn" else state[0])]


def _middle_of_a_gap_near_zero(values: Tensor) -> Tensor:
    """`[C]` from `[P, C]`: the middle of the widest gap that a channel's values leave within 0.1 RMS of zero."""
    reach = 0.1 * values.square().mean(0, keepdim=True).sqrt()
    ordered = torch.cat([-reach, values.clamp(-reach, reach), reach]).T.contiguous().sort().values
    widest = ordered.diff().argmax(1, keepdim=True)
    return ((ordered.gather(1, widest) + ordered.gather(1, widest + 1)) / 2).squeeze(1)


def _shapes(workload: Workload) -> dict[str, tuple[int, ...]]:
    """One layer's parameters, by their published names."""
    c, d = workload.pair_width, workload.node_width
    shapes: dict[str, tuple[int, ...]] = {}
    if workload.model == "attention":
        return {f"linears.{k}.weight": (c, c) for k in range(5)}
    if workload.model == "triangle":
        for side, rows in ("in", 2 * c), ("out", c):
            shapes |= {f"norm_{side}.{part}": (c,) for part in ("weight", "bias")}
            shapes |= {f"{part}_{side}.weight": (rows, c) for part in "pg"}
        return shapes
    if workload.model == "ppgn":
        fan_in = {f"mlp{route}.convs.{depth}": c for route in (1, 2) for depth in range(PPGN_DEPTH)}
        for name, width in (fan_in | {"skip.conv": 2 * c}).items():
            shapes |= {f"{name}.weight": (c, width, 1, 1), f"{name}.bias": (c,)}
        return shapes
    shapes |= {f"L{k}.weight": (c, c) for k in (1, 2, 3, 4)}
    for name, joined, width in (("mlp_edge", 3 * c + max(c, d), c), ("mlp_node", d, d)):
        shapes |= {f"{name}.0.weight": (4 * width, joined), f"{name}.3.weight": (width, 4 * width)}
        shapes |= {f"{name}.1.weight": (4 * width,), f"{name}.1.bias": (4 * width,)}
    return shapes | {"L5.weight": (max(c, d), d), "agg.weight": (c, d, d)}


def _elements(workload: Workload, kind: str) -> int:
    """A little more than the numbers that a baseline holds at its peak, inputs included."""
    c, d, layers = workload.pair_width, workload.node_width, workload.layers
    rows = workload.padded_pairs if kind == "dense" else workload.pairs
    if workload.model == "attention":
        largest = max(workload.sizes) ** 3
        triples = len(workload.sizes) * largest if kind == "dense" else sum(n**3 for n in workload.sizes)
        at_once = triples if kind == "dense" else largest
        return (triples * (c + 2 * heads_for(c)) + rows * 8 * c) * layers + at_once * 3 * c + rows * 6 * c
    nodes = len(workload.sizes) * max(workload.sizes) if kind != "looped" else sum(workload.sizes)
    saved = rows * (24 * c + max(c, d)) + nodes * (2 * c + 16) * d + 4 * (c * d * d + 24 * c * c)
    products = workload.padded_pairs * c * (3 * layers + 4) if kind == "packed" else 0
    if workload.model == "triangle":
        return products + rows * c * (14 * layers + 10)
    return products + (rows * c * (8 * layers + 10) if workload.model == "ppgn" else saved * layers + rows * 12 * c)
