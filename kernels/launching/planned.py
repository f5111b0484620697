"""A function of the back end, which builds a plan for each new kind of call and reuses it for every batch."""

import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from g2n2_ext.backends import forced_backend, reference
from g2n2_ext.kernels.launching import building, trial
from g2n2_ext.kernels.launching.building import Built, Unusable
from g2n2_ext.kernels.launching.cards import card_of
from g2n2_ext.kernels.launching.tiles import SizeClass
from g2n2_ext.torch_internals import current_stream

MOST_PAIRS = 2**31 - 2**24  # a loop over tiles counts rows in 32 bits, up to one stride past the last

EVERY: list["Planned"] = []
before_building: Callable[["Planned", dict[str, Any], SizeClass], None] | None = None  # where `g2n2 tune` steps in
_lock = threading.RLock()  # backward passes come from autograd's threads
_matmul_settings = torch.backends.cuda.matmul


class Planned:
    """Called like the `contract.Kernels` function that has the name of `describe`.

    Args:
        describe: takes a `Plan` and that function's arguments but the layout, with a symbol for each tensor. It adds
            the launches and returns the results' symbols.
        units: for each argument that is not a weight, what its rows are. See `building.rows_of`.
        forward: the forward pass, if this is a backward pass that reads its results.
        takes: the names of those results, in order.
        saved_size: for a forward pass with a saved tensor, the function that gives its length.
    """

    def __init__(
        self,
        describe: Callable,
        units: dict[str, str],
        forward: "Planned | None",
        takes: Sequence[str],
        saved_size: Callable | None,
    ) -> None:
        self.describe, self.units, self.forward, self.takes = describe, units, forward, takes
        self.name, self.saved_size = describe.__name__, saved_size
        self.reference = getattr(reference, self.name)
        self.parameters = list(inspect.signature(self.reference).parameters)
        self.plans: dict[tuple, Built] = {}
        self.distrusted: set[tuple] = forward.distrusted if forward else set()
        self._layout_at = self.parameters.index("layout")
        self._features_at = [place for place, name in enumerate(self.parameters) if name in units]
        self._others_at = [place for place, name in enumerate(self.parameters) if name not in (*units, "layout")]
        EVERY.append(self)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if named:
            arguments = *arguments, *[named[name] for name in self.parameters[len(arguments) :]]
        layout = arguments[self._layout_at]
        num_nodes, num_pairs = layout.num_nodes, layout.num_pairs
        if not 0 < num_pairs <= MOST_PAIRS:
            return self._fall_back(arguments)
        key, tensors = self.signature(arguments, SizeClass.of(num_nodes, num_pairs))
        built = self.plans.get(key) or self._admit(key, arguments)
        if built is None:
            return self._fall_back(arguments)
        index = tensors[0].get_device()
        return built.run(current_stream(index) if index >= 0 else 0, layout, num_nodes, num_pairs, *tensors)

    def signature(self, arguments: Sequence[Any], size_class: SizeClass) -> tuple[tuple, list[Tensor]]:
        """All that a plan depends on, starting with the size class, and the call's tensors: features, then weights."""
        key: list[Any] = [size_class, _matmul_settings.fp32_precision]
        tensors: list[Tensor] = []
        for place in self._features_at:
            if (feature := arguments[place]) is None:
                key.append(None)
            else:
                tensors.append(feature)
                key.append((feature.dtype, tuple(feature.shape)[1:]))
        for place in self._others_at:
            value = arguments[place]
            if isinstance(value, tuple):
                key += [None if weight is None else (weight.shape, weight.dtype) for weight in value]
                tensors += [weight for weight in value if weight is not None]
            elif isinstance(value, Tensor):
                key += value.shape, value.dtype
                tensors.append(value)
            else:
                key.append(value)
        key.append(tensors[0].device)
        return tuple(key), tensors

    def _admit(self, key: tuple, arguments: Sequence[Any]) -> Built | None:
        """Builds a plan and tries it out. None means that the reference must serve this op at these widths."""
        named = dict(zip(self.parameters, arguments, strict=True))
        device, size_class = named["layout"].device, key[0]
        # A backward kernel cannot follow the reference's forward pass, so both passes share this verdict.
        inputs = [name for name in self.parameters if not self.forward or name in self.forward.parameters]
        subject = device, *trial.shapes({name: named[name] for name in inputs}, self.units)
        with _lock:
            if subject in self.distrusted:
                return None
            try:
                if before_building:
                    before_building(self, named, size_class)
                built = building.build(self.describe, named, self.units, size_class)
                if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                    return built  # a trial waits for the GPU, so it is left to the first call outside a capture
                if card_of(device).is_tried_out:
                    self.try_out(built, named, size_class)
            except Unusable as reason:
                if forced_backend() == "triton":
                    raise RuntimeError(f"the triton back end cannot run {self.name}, because {reason}") from reason
                self._distrust(subject, str(reason))
                return None
            self.plans[key] = built
            return built

    def try_out(self, built: Built, named: dict[str, Any], size_class: SizeClass) -> None:
        """Raises `Unusable` if the plan is wrong on a small batch."""
        small = trial.small_call(named, self.units)
        if self.forward is not None:
            arguments = [small.get(name, True) for name in self.forward.parameters]  # the one missing is `keep`
            key, tensors = self.forward.signature(arguments, size_class)
            forward = self.forward.plans.get(key) or self.forward._admit(key, arguments)
            if forward is None:
                raise Unusable("its forward pass failed")
            results = trial.run(forward, small["layout"], tensors)
            given = zip(self.takes, results if isinstance(results, tuple) else [results], strict=True)
            small |= {name: result for name, result in given if name in small}
        found = trial.run(built, small["layout"], self.signature(list(small.values()), size_class)[1])
        trial.compare(found[:-1] if self.saved_size else found, self.reference, small, built.plan.precision)

    def _distrust(self, subject: tuple, reason: str) -> None:
        if subject not in self.distrusted:
            card = card_of(subject[0])
            warnings.warn(
                f"g2n2_ext runs {self.name} on plain PyTorch at these widths, because {reason}. Results stay right, "
                f"but come more slowly. Please report this message: {card.name}, sm_{card.capability}, "
                f"torch {torch.__version__}, Triton {triton.__version__}, shapes {subject[1:]}.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.distrusted.add(subject)
        for relative in EVERY:
            if relative.distrusted is self.distrusted:
                relative.plans.clear()

    def _fall_back(self, arguments: Sequence[Any]) -> Any:
        results, named = self.reference(*arguments), dict(zip(self.parameters, arguments, strict=True))
        if self.saved_size is None or not named["keep"]:
            return results
        size = self.saved_size(*[named[name] for name in inspect.signature(self.saved_size).parameters])
        return *results[:-1], results[0].new_zeros(size)


def planned(
    units: dict[str, str], forward: Planned | None = None, takes: Sequence[str] = (), saved_size: Callable | None = None
) -> Callable[[Callable], Planned]:
    return lambda describe: Planned(describe, units, forward, takes, saved_size)


def forget_plans() -> None:
    for function in EVERY:
        function.plans.clear()
        function.distrusted.clear()
