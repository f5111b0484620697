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
from g2n2_ext.torch_internals import current_stream, likeness_test

MOST_PAIRS = 2**31 - 2**24  # a loop over tiles counts rows in 32 bits, up to one stride past the last
MOST_RECENT = 16  # kinds of call in one size class, as from the layers of a few models

EVERY: list["Planned"] = []
before_building: Callable[["Planned", dict[str, Any], SizeClass], None] | None = None  # where `g2n2 tune` steps in
_OPTION_TYPES = bool, str, int, float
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
        self._recent: dict[tuple, list[tuple[Callable[..., bool], Built]]] = {}
        kinds = {name: parameter.annotation for name, parameter in inspect.signature(describe).parameters.items()}
        self._options_at = [place for place, name in enumerate(self.parameters) if kinds.get(name) in _OPTION_TYPES]
        self._weights_at = self.parameters.index("weights") if "weights" in self.parameters else None
        others = self._layout_at, self._weights_at, *self._options_at
        tensors_at = [place for place in range(len(self.parameters)) if place not in others]
        self._tensors_at = sorted(tensors_at, key=lambda place: self.parameters[place] not in units)
        EVERY.append(self)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if named:
            arguments = *arguments, *[named[name] for name in self.parameters[len(arguments) :]]
        layout = arguments[self._layout_at]
        num_nodes, num_pairs = layout.num_nodes, layout.num_pairs
        if not 0 < num_pairs <= MOST_PAIRS:
            return self._fall_back(arguments)
        tensors, options = self._sort(arguments)
        call = SizeClass.of(num_nodes, num_pairs), _matmul_settings.fp32_precision, *options
        for is_like, built in self._recent.get(call, ()):  # noqa: B007
            if is_like(*tensors):
                break
        else:
            if (found := self._find(call, arguments)) is None:
                return self._fall_back(arguments)
            built = found
        index = tensors[0].get_device()
        return built.run(current_stream(index) if index >= 0 else 0, layout, num_nodes, num_pairs, *tensors)

    def _sort(self, arguments: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
        """A call's tensors, features first, and all else that tells it from another: options, and what is None."""
        given = [arguments[place] for place in self._tensors_at]
        if self._weights_at is not None:
            given += arguments[self._weights_at]
        tensors, options = [each for each in given if each is not None], [arguments[at] for at in self._options_at]
        if len(tensors) < len(given):
            options += [each is None for each in given]
        return tensors, options

    def signature(self, arguments: Sequence[Any], size_class: SizeClass) -> tuple[tuple, list[Tensor]]:
        """All that a plan depends on, starting with the size class, and the call's tensors."""
        (tensors, options), count = self._sort(arguments), self._feature_count(arguments)
        kinds = [(tensor.dtype, tensor.shape[place < count :]) for place, tensor in enumerate(tensors)]
        return (size_class, _matmul_settings.fp32_precision, *options, *kinds, tensors[0].device), tensors

    def _feature_count(self, arguments: Sequence[Any]) -> int:
        return sum(
            value is not None for name, value in zip(self.parameters, arguments, strict=True) if name in self.units
        )

    def _find(self, call: tuple, arguments: Sequence[Any]) -> Built | None:
        """The slow way to a plan. Later calls like this one are then recognised in C++."""
        key, tensors = self.signature(arguments, call[0])
        built, count = self.plans.get(key) or self._admit(key, arguments), self._feature_count(arguments)
        if key in self.plans and (is_like := likeness_test(tensors[:count], tensors[count:])):
            self._recent[call] = [(is_like, self.plans[key]), *self._recent.get(call, ())][:MOST_RECENT]
        return built

    def forget(self) -> None:
        self.plans.clear()
        self._recent.clear()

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
                relative.forget()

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
        function.forget()
        function.distrusted.clear()
