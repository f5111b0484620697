"""`FusedOp`: an op whose backward pass is one call of the back end."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from g2n2_ext.backends import CPU_BACKENDS, load
from g2n2_ext.layout import PairLayout, check_layout
from g2n2_ext.native import hold_their_values
from g2n2_ext.ops.base import Forward, PairOp, contiguous, launch, register
from g2n2_ext.ops.checks import Checked
from g2n2_ext.ops.signature import parameters_of
from g2n2_ext.precision import cast, without_autocast
from g2n2_ext.torch_internals import CPU_HAS_BFLOAT16_PRODUCTS, is_transformed

WIDE_IN_BFLOAT16 = 64


def leaves_maps_to_torch(backend: str, dtype: torch.dtype, width: int) -> bool:
    """Whether linear maps of this width are faster in torch: its native bfloat16 products beat our float32 ones."""
    is_native = dtype == torch.bfloat16 and backend in CPU_BACKENDS and CPU_HAS_BFLOAT16_PRODUCTS
    return is_native and width >= WIDE_IN_BFLOAT16


class FusedOp(PairOp):
    """In place of `gradients`, a subclass defines

        backward(kernels, layout, *arguments, *grads, *kept_results)    the gradients of the features and `weights`

    which is registered as `<name>_backward`. If `forward` ends with the parameter `keep`, it returns a saved buffer
    after its results, `saved_size(kernels, layout, *arguments)` gives its length, and `backward` takes it last.

    A backward kernel cannot be differentiated, so second derivatives and transforms differentiate `formula` instead.
    """

    backward: Callable

    def __init__(self, name: str) -> None:
        super().__init__(name)
        parameters = parameters_of(self.backward)
        self._given_names = [given for given in parameters if given not in self.parameters]
        self._backward_overload = self._register_backward(parameters)

    def prefers_formula(self, backend: str, dtype: torch.dtype, arguments: Sequence[Any]) -> bool:
        return backend == "reference"  # whose backward pass would compute the formula a second time

    def unreached(self, grads: Sequence[Tensor | None]) -> Sequence[str]:
        """The names of the tensors that only unused results depend on. `backward` gives None for them."""
        return ()

    def _gradients(
        self,
        backend: str,
        layout: PairLayout,
        arguments: tuple,
        tensors: tuple,
        grads: tuple,
        kept: tuple,
        forward: Forward,
    ) -> Sequence[Tensor | None]:
        if torch.is_grad_enabled() or is_transformed():
            return self._differentiate_formula(layout, arguments, grads)
        checked, given = self._check_exact_call(backend, layout, arguments, tensors), grads + kept
        if checked.are_ordinary and hold_their_values(given):
            is_unchanged = checked is forward.checked and layout.stamp is forward.stamp
            return self._run_backward(
                backend, layout, arguments, checked, given, forward.shapes if is_unchanged else None
            )
        found = self._backward_overload(backend, *layout.fields(), *tensors, *self.signature.options(arguments), *given)
        found = [found] if isinstance(found, Tensor) else found
        return [None if t is None else grad for t, grad in zip(self._reached(tensors, given), found, strict=True)]

    def _reached(self, tensors: tuple, given: tuple) -> list[Tensor | None]:
        """The tensor arguments, with None for those that get no gradient."""
        unreached, names = self.unreached(given[: self.result_count]), self.signature.tensor_names
        return [None if name in unreached else tensor for name, tensor in zip(names, tensors, strict=True)]

    def _run_backward(
        self,
        backend: str,
        layout: PairLayout,
        arguments: tuple,
        checked: Checked,
        given: tuple,
        made: Sequence | None = None,
    ) -> Sequence[Tensor | None]:
        """Check `given`, which is what `backward` takes after the op's arguments, and call it.

        `made` are the shapes of what `forward` returns for these arguments, if the caller knows them.
        """
        if made is None:
            made = [*self.result_shapes(layout, *arguments)]
            made += [(self.saved_size(load(backend), layout, *arguments),)] if self._saves else []
        results, saved = made[: self.result_count], made[self.result_count :]
        shapes = *results, *self.kept_results(results, arguments[self.signature.first_option :]), *saved
        if saved and saved[0][0] and not given[-1].numel():  # nothing was kept, as in a model exported under no_grad
            given = *given[:-1], self._run_forward(backend, layout, arguments, checked, keep=True)[-1]
        dtype, device = arguments[0].dtype, arguments[0].device
        ready = [*(arguments if checked.are_contiguous else contiguous(arguments))]
        for place, tensor in enumerate(given):
            if tensor is None:
                ready.append(None)
            elif tensor.shape == shapes[place] and tensor.dtype == dtype and tensor.device == device:
                ready.append(tensor.contiguous())
            else:
                wanted = "None" if shapes[place] is None else f"{list(shapes[place])} of {dtype} on {device}"
                found = f"{list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
                raise ValueError(f"{self._given_names[place]} must be {wanted}, not {found}")
        return self.signature.tensors(launch(self.backward, backend, layout, ready))

    def _differentiate_formula(
        self, layout: PairLayout, arguments: tuple, grads: Sequence[Tensor | None]
    ) -> Sequence[Tensor | None]:
        check_layout(layout)
        signature, create_graph, dtype = self.signature, torch.is_grad_enabled(), arguments[0].dtype
        tensors = signature.tensors(arguments)
        needed = [tensor is not None and tensor.requires_grad for tensor in tensors]
        with torch.enable_grad(), without_autocast(layout.device):
            # Aliases make these partial derivatives, even if one argument was computed from another.
            aliases = [tensor.view_as(tensor) if need else tensor for tensor, need in zip(tensors, needed, strict=True)]
            inputs = signature.arguments([cast(alias, dtype) for alias in aliases], signature.options(arguments))
            results = self.formula(layout, *inputs)
            used = [
                (result, grad)
                for result, grad in zip([results] if self.result_count == 1 else results, grads, strict=True)
                if grad is not None and result.requires_grad
            ]
            if not used:
                return [None] * len(tensors)
            outputs, seeds = zip(*used, strict=True)
            wanted = [alias for alias, need in zip(aliases, needed, strict=True) if need]
            found = iter(torch.autograd.grad(outputs, wanted, seeds, create_graph=create_graph, allow_unused=True))
        return [next(found) if need else None for need in needed]

    def _register_backward(self, parameters: dict[str, Any]) -> Any:
        def packed(like: Tensor, gradients: Sequence[Tensor | None]) -> Any:
            """`vmap` cannot loop over an op that returns None, so a tensor of no elements stands for it."""
            results = tuple(like.new_empty(0) if gradient is None else gradient for gradient in gradients)
            return results if len(results) > 1 else results[0]

        def run(*flat: Any) -> Any:
            backend, layout, arguments, tensors, given = self._read_call(flat)
            checked = self._check_exact_call(backend, layout, arguments, tensors)
            return packed(arguments[0], self._run_backward(backend, layout, arguments, checked, given))

        def fake(*flat: Any) -> Any:
            _, _, arguments, tensors, given = self._read_call(flat)
            reached = self._reached(tensors, given)
            return packed(
                arguments[0], [None if tensor is None else tensor.new_empty(tensor.shape) for tensor in reached]
            )

        return register(f"{self.name}_backward", parameters, self.signature.tensor_count, run, fake)
