"""Registration with `torch.library`. Every pair op takes a back end's name, a layout's fields, then its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from g2n2_ext import backends
from g2n2_ext.layout import PairLayout
from g2n2_ext.native import are_ordinary
from g2n2_ext.torch_internals import bare_apply

_LIBRARY = torch.library.Library("g2n2_ext", "FRAGMENT")
_SHARED = (
    "str backend, Tensor ptr, Tensor pair_ptr, Tensor batch, Tensor diagonal, Tensor source, SymInt max_size, "
    "bool padded"
)
_OWN = _SHARED.count(",") + 1  # where an op's own arguments start


class PairOp:
    """A registered op, called as `op(backend, layout, *arguments)`.

    `run(kernels, layout, *arguments)` computes it from contiguous tensors, and `fake(layout, *arguments)` gives
    empty results of the right shapes. The dispatcher costs more than a small kernel, so ordinary eager calls go
    straight to `run` and the gradient formula. Of several results they may return only the differentiable ones.
    """

    def __init__(
        self, name: str, arguments: str, results: str, run: Callable, fake: Callable, sized: bool = False
    ) -> None:
        self._name, self._kernel = name, run
        self._with_graph: Callable | None = None
        _LIBRARY.define(f"{name}({_SHARED}, {arguments}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, lambda *every: self._run(*_unpack(every)), "CompositeExplicitAutograd")
        self.overload = getattr(torch.ops.g2n2_ext, name).default
        torch.library.register_fake(
            self.overload,
            lambda *every: fake(*(_unpack(every)[0:2] if sized else _unpack(every)[1:2]), *every[_OWN:]),
            lib=_LIBRARY,
        )

    def __call__(self, backend: str, layout: PairLayout, *arguments: Any) -> Any:
        if backend == "reference" or not are_ordinary(arguments):
            return self.overload(backend, *layout.fields(), *arguments)
        if self._with_graph and needs_backward(arguments):
            return self._with_graph(backend, layout, *arguments)
        return self._run(backend, layout, arguments)

    def _run(self, backend: str, layout: PairLayout, arguments: Sequence[Any]) -> Any:
        own = [value.contiguous() if isinstance(value, Tensor) else value for value in arguments]
        if not layout.ptr.is_cuda:
            return self._kernel(backends.load(backend), layout, *own)
        with torch.cuda.device(layout.device):
            return self._kernel(backends.load(backend), layout, *own)

    def register_backward(
        self,
        backward: Callable,
        composed: Callable | None = None,
        keep: Callable[[Any], Sequence[Tensor]] = lambda results: (),
        differentiable: int = 1,
    ) -> None:
        """Set the gradient formula, `backward(backend, layout, grads, arguments, kept, needed)`.

        It returns gradients for the leading arguments. `kept` is `keep(results)`, and `grads` belong to the first
        `differentiable` results, with None for an unused one. If `backward` cannot itself be differentiated, give
        `composed(layout, *arguments)`, the same function from other ops, to serve second derivatives.
        """

        def save(ctx: Any, inputs: Sequence[Any], results: Any, *guarded: Tensor) -> None:
            ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
            tensors = [value if isinstance(value, Tensor) else None for value in inputs]
            ctx.first_kept = len(inputs) + len(guarded)
            ctx.save_for_backward(*tensors, *guarded, *keep(results))
            ctx.set_materialize_grads(False)

        def gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            saved, count, grads = ctx.saved_tensors, len(ctx.constants), grads[:differentiable]
            if all([grad is None for grad in grads]):
                return (None,) * count
            inputs = [c if tensor is None else tensor for c, tensor in zip(ctx.constants, saved, strict=False)]
            backend, layout, arguments = _unpack(inputs)
            needed = ctx.needs_input_grad[count - len(arguments) :]
            if composed is not None and torch.is_grad_enabled():
                found = _differentiate(composed, layout, grads, arguments, needed)
            else:
                found = backward(backend, layout, grads, arguments, saved[ctx.first_kept :], needed)
            found = [grad if need else None for grad, need in zip(found, needed, strict=False)]
            return (None,) * (count - len(arguments)) + (*found,) + (None,) * (len(arguments) - len(found))

        def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
            save(ctx, inputs, output)
            if not isinstance(output, Tensor):
                ctx.mark_non_differentiable(*output[differentiable:])

        def forward(ctx: Any, *inputs: Any) -> Any:
            backend, layout, arguments = _unpack(inputs)
            results = self._run(backend, layout, arguments)
            # Saving `ptr` makes autograd notice a refill of the layout before the backward pass.
            save(ctx, inputs, results, *[layout.ptr] * layout.padded)
            return results if isinstance(results, Tensor) else results[:differentiable]

        torch.library.register_autograd(self.overload, gradients, setup_context=setup_context, lib=_LIBRARY)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
        function: Any = type(f"g2n2_ext_{self._name}", (torch.autograd.Function,), methods)
        self._with_graph = bare_apply(function)


def tensor_schema(*names: str) -> str:
    return ", ".join(f"Tensor {name}" for name in names)


def gradient_op(name: str, given: str, inputs: str, run: Callable) -> PairOp:
    """A fused op's backward pass. It takes `given`, then the op's `inputs`, and returns a gradient for each tensor."""
    count = inputs.count(",") + 1

    def fake(layout: PairLayout, *arguments: Any) -> list[Tensor]:
        return [value.new_empty(value.shape) for value in arguments[-count:] if isinstance(value, Tensor)]

    return PairOp(name, f"{given}, {inputs}", "Tensor[]", run, fake)


def needs_backward(arguments: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for value in arguments:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def _unpack(inputs: Sequence[Any]) -> tuple[str, PairLayout, Sequence[Any]]:
    """The back end, the layout, which may come as its fields, and the op's own arguments."""
    if isinstance(inputs[1], PairLayout):
        return inputs[0], inputs[1], inputs[2:]
    return inputs[0], PairLayout(*inputs[1:_OWN]), inputs[_OWN:]


def _differentiate(
    composed: Callable, layout: PairLayout, grads: Sequence[Tensor | None], arguments: Sequence, needed: Sequence[bool]
) -> list[Tensor | None]:
    # Aliases make these partial derivatives, even if one argument was computed from another.
    aliases = [value.view_as(value) if need else value for value, need in zip(arguments, needed, strict=True)]
    dtype = arguments[0].dtype  # under autocast the weights are wider than the features
    results = composed(layout, *[value.to(dtype) if isinstance(value, Tensor) else value for value in aliases])
    used = [
        (result, grad)
        for result, grad in zip([results] if isinstance(results, Tensor) else results, grads, strict=True)
        if grad is not None and result.requires_grad
    ]
    if not used:
        return []
    outputs, seeds = zip(*used, strict=True)
    wanted = [alias for alias, need in zip(aliases, needed, strict=True) if need]
    found = iter(torch.autograd.grad(outputs, wanted, seeds, create_graph=True, allow_unused=True))
    return [next(found) if need else None for need in needed]
