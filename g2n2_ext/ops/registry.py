"""Registration with `torch.library`. Every pair op takes a back end's name, a layout's fields, then its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from g2n2_ext import backends
from g2n2_ext.layout import PairLayout

_LIBRARY = torch.library.Library("g2n2_ext", "FRAGMENT")
_SHARED = (
    "str backend, Tensor ptr, Tensor pair_ptr, Tensor batch, Tensor diagonal, Tensor source, SymInt max_size, "
    "bool padded"
)
_OWN = _SHARED.count(",") + 1  # where an op's own arguments start


class PairOp:
    """A registered op, called as `op(backend, layout, *arguments)`.

    `run(kernels, layout, *arguments)` computes it from contiguous tensors, and `fake(layout, *arguments)` gives
    empty results of the right shapes.
    """

    def __init__(self, name: str, arguments: str, results: str, run: Callable, fake: Callable) -> None:
        def implementation(backend: str, *rest: Any) -> Any:
            own = [value.contiguous() if isinstance(value, Tensor) else value for value in rest[_OWN - 1 :]]
            layout = PairLayout(*rest[: _OWN - 1])
            if not layout.ptr.is_cuda:
                return run(backends.load(backend), layout, *own)
            with torch.cuda.device(layout.device):
                return run(backends.load(backend), layout, *own)

        _LIBRARY.define(f"{name}({_SHARED}, {arguments}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
        self.overload = getattr(torch.ops.g2n2_ext, name).default
        self._direct = self.overload
        torch.library.register_fake(
            self.overload, lambda *every: fake(PairLayout(*every[1:_OWN]), *every[_OWN:]), lib=_LIBRARY
        )

    def __call__(self, backend: str, layout: PairLayout, *arguments: Any) -> Any:
        direct = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        return (self._direct if direct else self.overload)(backend, *layout.fields(), *arguments)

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

        def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
            ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
            ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in inputs], *keep(output))
            ctx.set_materialize_grads(False)
            if not isinstance(output, Tensor):
                ctx.mark_non_differentiable(*output[differentiable:])

        def gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            saved, count, grads = ctx.saved_tensors, len(ctx.constants), grads[:differentiable]
            if all(grad is None for grad in grads):
                return (None,) * count
            inputs = [c if tensor is None else tensor for c, tensor in zip(ctx.constants, saved, strict=False)]
            layout, arguments, needed = PairLayout(*inputs[1:_OWN]), inputs[_OWN:], ctx.needs_input_grad[_OWN:]
            if composed is not None and torch.is_grad_enabled():
                found = _differentiate(composed, layout, grads, arguments, needed)
            else:
                found = backward(inputs[0], layout, grads, arguments, saved[count:], needed)
            found = [grad if need else None for grad, need in zip(found, needed, strict=False)]
            return (None,) * _OWN + (*found,) + (None,) * (len(arguments) - len(found))

        torch.library.register_autograd(self.overload, gradients, setup_context=setup_context, lib=_LIBRARY)

        # That registration's glue is quadratic in the number of arguments, and took 130 µs for a layer. So eager calls
        # reach the same op and formulas through a Function of their own.
        def forward(ctx: Any, *inputs: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                output = self.overload(*inputs)
            setup_context(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
        function: Any = type(self.overload.name().replace("::", "_"), (torch.autograd.Function,), methods)
        self._direct = function.apply


def _differentiate(
    composed: Callable, layout: PairLayout, grads: Sequence[Tensor | None], arguments: list, needed: Sequence[bool]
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
