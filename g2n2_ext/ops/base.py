"""`PairOp`: the one path from a public function or `torch.ops.g2n2_ext` to a kernel, and back through autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from g2n2_ext.backends import CPU_BACKENDS, CPU_FLOATS, backend_name, check_backend, load
from g2n2_ext.layout import FIELDS_SCHEMA, PairLayout, check_layout
from g2n2_ext.native import are_ordinary, is_unwatched
from g2n2_ext.ops.checks import Checked, KnownCalls, check_feature, check_weights, mixed_dtypes, summarise
from g2n2_ext.ops.signature import Signature, parameters_of, schema_of
from g2n2_ext.precision import cast, without_autocast
from g2n2_ext.torch_internals import bare_apply, is_transformed

_LIBRARY = torch.library.Library("g2n2_ext", "FRAGMENT")
_SHARED_SCHEMA = ("str backend", *FIELDS_SCHEMA)  # the arguments that every registered pair op starts with


class Forward(NamedTuple):
    """What a backward pass knows of its forward pass, besides the tensors."""

    stamp: tuple | None  # the layout's
    checked: Checked | None  # None if the dispatcher ran it
    shapes: list[torch.Size]  # of its results, and then of its saved buffer


class PairOp:
    """An op that has kernels. A subclass defines these methods, all with the same named arguments:

        check(layout, *arguments)               raises unless the features and options fit the layout
        weight_shapes(layout, *arguments)       the shape that each weight must have, if the op has weights
        result_shapes(layout, *arguments)       the shape of each result
        formula(layout, *arguments)             the results from differentiable ops
        forward(kernels, layout, *arguments)    the results from a back end's kernels
        gradients(backend, layout, *arguments, *grads)      those of the features, from other ops' `apply`

    `Signature` gives the order of the arguments, and `forward`'s annotations give the registered op's schema. An op
    whose backward pass is a kernel of its own derives from `FusedOp`.

    The dispatcher costs more than a small kernel, so a call on ordinary tensors goes straight to `forward` or to an
    `autograd.Function`. Any other goes through the registered op. Both ways check the same and save the same.
    """

    result_count: ClassVar[int] = 1
    is_cpu_only: ClassVar[bool] = False  # whether only the CPU's back ends have its kernels

    check: Callable[..., None]
    weight_shapes: Callable[..., Sequence]
    result_shapes: Callable[..., Sequence]
    formula: Callable
    forward: Callable
    gradients: Callable[..., Sequence]
    saved_size: Callable[..., int]

    def __init__(self, name: str) -> None:
        parameters = parameters_of(self.forward)
        self._saves = parameters.pop("keep", None) is not None
        self.name, self.parameters, self.signature = name, parameters, Signature(parameters)
        self._known = KnownCalls()
        self._function = self._define_function()
        self._overload = self._register()

    def autocast_dtype(self, given: torch.dtype, lowered: torch.dtype) -> torch.dtype:
        """The dtype of the results under autocast."""
        return lowered

    def prefers_formula(self, backend: str, dtype: torch.dtype, arguments: Sequence[Any]) -> bool:
        """Whether to leave this call to `formula`, though no transform is active."""
        return False

    def kept_results(self, results: Sequence[Any], options: Sequence[Any]) -> Sequence[Any]:
        """The results that the backward pass reads. Callers may change the others in place."""
        return ()

    def __call__(self, layout: PairLayout, *arguments: Any) -> Any:
        """The results, in the features' dtype or autocast's, from the back end that suits them."""
        tensors = self.signature.tensors(arguments)
        checked = self._check_call(layout, arguments, tensors)
        device, dtype, dtypes = layout.ptr.device, arguments[0].dtype, checked.dtypes
        kind = "cuda" if layout.ptr.is_cuda else "cpu" if layout.ptr.is_cpu else device.type
        if kind != "meta" and torch.is_autocast_enabled(kind) and torch.float64 not in dtypes:
            dtype = self.autocast_dtype(dtype, torch.get_autocast_dtype(kind))
        elif len(dtypes) > 1:
            raise mixed_dtypes(self.signature.tensor_names, tensors)
        if is_transformed() or self.prefers_formula(backend := backend_name(device, dtype), dtype, arguments):
            with without_autocast(device):
                return self.formula(layout, *[cast(argument, dtype) for argument in arguments])
        if len(dtypes) == 1 and dtype in dtypes and (backend == "triton" or dtype in CPU_FLOATS):
            return self._dispatch(backend, layout, arguments, tensors, checked)

        computed_in = torch.float32 if backend in CPU_BACKENDS and dtype not in CPU_FLOATS else dtype
        keeps_weights = backend == "triton" and checked.has_float32_weights  # its kernels convert what they load
        arguments = tuple(
            [value if keeps_weights and isinstance(value, tuple) else cast(value, computed_in) for value in arguments]
        )
        results = self._dispatch(backend, layout, arguments, self.signature.tensors(arguments), checked)
        return cast(results, dtype) if self.result_count == 1 else tuple([cast(result, dtype) for result in results])

    def apply(self, backend: str, layout: PairLayout, *arguments: Any) -> Any:
        """The results from that back end, which must have kernels for the arguments as they are."""
        tensors = self.signature.tensors(arguments)
        checked = self._check_exact_call(backend, layout, arguments, tensors)
        if is_transformed():
            return self.formula(layout, *arguments)
        return self._dispatch(backend, layout, arguments, tensors, checked)

    def _check_call(self, layout: PairLayout, arguments: tuple, tensors: Sequence[Any]) -> Checked:
        """Raise unless the arguments fit the layout and each other, but for their dtypes, which may differ."""
        check_layout(layout)
        self.check(layout, *arguments)
        signature, key, given = self.signature, arguments[0].shape[1], tensors
        if signature.has_optional:
            key, given = (key, *[tensor is None for tensor in tensors]), _present(tensors)
        may_skip = is_unwatched() and layout.stamp is not None
        if may_skip and (checked := self._known.find(key, given)):
            return checked

        features, weights = arguments[: signature.feature_count], signature.weights(arguments)
        for name, feature in zip(signature.feature_names, features, strict=True):
            if feature is not None:
                check_feature(name, feature)
        if weights:
            find_shapes = functools.partial(self.weight_shapes, layout, *arguments)
            check_weights(weights, signature.optional_weights, find_shapes, layout.device)
        checked = summarise(_present(features), _present(weights), may_skip and are_ordinary(given))
        if checked.are_ordinary:
            self._known.add(key, _present(features), _present(weights), checked)
        return checked

    def _check_exact_call(self, backend: str, layout: PairLayout, arguments: tuple, tensors: Sequence[Any]) -> Checked:
        """`_check_call` for a call that casts nothing."""
        checked = self._check_call(layout, arguments, tensors)
        if len(checked.dtypes) > 1 and not checked.is_mixed_precision:
            raise mixed_dtypes(self.signature.tensor_names, tensors)
        check_backend(backend, arguments[0])
        if self.is_cpu_only and backend not in CPU_BACKENDS:
            raise ValueError(f"{self.name} has kernels only for a CPU, and none in the {backend} back end")
        return checked

    def _dispatch(self, backend: str, layout: PairLayout, arguments: tuple, tensors: tuple, checked: Checked) -> Any:
        keep = checked.requires_grad and torch.is_grad_enabled()
        if not checked.are_ordinary or backend == "reference":  # the dispatcher also serves meta tensors
            options = *self.signature.options(arguments), *([keep] if self._saves else [])
            found = self._overload(backend, *layout.fields(), *tensors, *options)
        elif keep:
            return self._function((backend, layout, arguments, checked), *tensors)
        else:
            found = self._run_forward(backend, layout, arguments, checked, keep=False)
        return self._without_saved(found)

    def _run_forward(self, backend: str, layout: PairLayout, arguments: tuple, checked: Checked, keep: bool) -> Any:
        """What `forward` returns: one result, or else the results and then the saved buffer."""
        arguments = (*arguments, keep) if self._saves else arguments
        return launch(self.forward, backend, layout, arguments if checked.are_contiguous else contiguous(arguments))

    def _without_saved(self, found: Any) -> Any:
        if not self._saves:
            return found
        return found[0] if self.result_count == 1 else tuple(found[:-1])

    def _save(
        self,
        ctx: Any,
        backend: str,
        layout: PairLayout,
        arguments: tuple,
        tensors: tuple,
        found: Any,
        checked: Checked | None = None,
    ) -> None:
        results, saved = (found[:-1], found[-1:]) if self._saves else ((found,), ())
        options = arguments[self.signature.first_option :]
        shapes = [tensor.shape for tensor in (*results, *saved)] if checked else []
        ctx.call = backend, layout, options, Forward(layout.stamp, checked, shapes)
        ctx.save_for_backward(*tensors, *self.kept_results(results, options), *saved)
        ctx.set_materialize_grads(False)

    def _backward(self, ctx: Any, grads: tuple) -> Sequence[Tensor | None]:
        """The gradient of each tensor argument."""
        saved, count = ctx.saved_tensors, self.signature.tensor_count
        if grads[0] is None and not _present(grads):
            return (None,) * count
        backend, layout, options, forward = ctx.call
        tensors, kept = saved[:count], saved[count:]
        arguments = self.signature.arguments(tensors, options)
        found = self._gradients(backend, layout, arguments, tensors, grads, kept, forward)
        if layout.stamp is not forward.stamp:  # the checks on the way have renewed it if the layout's tensors changed
            raise RuntimeError("the layout was refilled between the forward and the backward pass")
        return found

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
        return self.gradients(backend, layout, *arguments, *grads)

    def _define_function(self) -> Callable:
        def forward(ctx: Any, call: tuple, *tensors: Tensor | None) -> Any:
            backend, layout, arguments, checked = call
            found = self._run_forward(backend, layout, arguments, checked, True)
            self._save(ctx, backend, layout, arguments, tensors, found, checked)
            return self._without_saved(found)

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            return None, *self._backward(ctx, grads)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return bare_apply(type(f"g2n2_ext_{self.name}", (torch.autograd.Function,), methods))

    def _read_call(self, flat: tuple) -> tuple[str, PairLayout, tuple, tuple, tuple]:
        """A registered op's arguments as the back end, the layout, the op's own in both forms, and any that follow."""
        (backend, *fields), own = flat[: len(_SHARED_SCHEMA)], flat[len(_SHARED_SCHEMA) :]
        tensors, rest = own[: self.signature.tensor_count], own[self.signature.tensor_count :]
        options, following = rest[: self.signature.option_count], rest[self.signature.option_count :]
        return backend, PairLayout(*fields), self.signature.arguments(tensors, options), tensors, following

    def _register(self) -> Any:
        def run(*flat: Any) -> Any:
            backend, layout, arguments, tensors, keep = self._read_call(flat)
            checked = self._check_exact_call(backend, layout, arguments, tensors)
            return self._run_forward(backend, layout, arguments, checked, any(keep))

        def fake(*flat: Any) -> Any:
            backend, layout, arguments, tensors, keep = self._read_call(flat)
            self._check_exact_call(backend, layout, arguments, tensors)
            shapes = list(self.result_shapes(layout, *arguments))
            if self._saves:
                shapes.append((self.saved_size(load(backend), layout, *arguments) if any(keep) else 0,))
            found = tuple(arguments[0].new_empty(shape) for shape in shapes)
            return found if self._saves else found[0]

        def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
            backend, layout, arguments, tensors, _ = self._read_call(inputs)
            self._save(ctx, backend, layout, arguments, tensors, output)
            if self._saves:
                ctx.mark_non_differentiable(output[-1])

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            found = *[None] * len(_SHARED_SCHEMA), *self._backward(ctx, grads[: self.result_count])
            return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

        overload = register(self.name, parameters_of(self.forward), self.result_count + self._saves, run, fake)
        torch.library.register_autograd(overload, backward, setup_context=setup_context, lib=_LIBRARY)
        return overload


def register(name: str, parameters: dict[str, Any], result_count: int, run: Callable, fake: Callable) -> Any:
    """Define `torch.ops.g2n2_ext.<name>`. It holds no list of tensors, so that `vmap` can loop over it."""
    declared = ", ".join([*_SHARED_SCHEMA, *schema_of(parameters)])
    results = "Tensor" if result_count == 1 else f"({', '.join(['Tensor'] * result_count)})"
    _LIBRARY.define(f"{name}({declared}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    overload = getattr(torch.ops.g2n2_ext, name).default
    torch.library.register_fake(overload, fake, lib=_LIBRARY)
    return overload


def launch(method: Callable, backend: str, layout: PairLayout, arguments: Sequence[Any]) -> Any:
    """Call an op's method as the contract promises: on the tensors' device, and for Triton without autocast."""
    ptr, kind = layout.ptr, "cpu"
    if ptr.is_cuda:
        kind = "cuda"
        if torch.cuda.current_device() != ptr.get_device():
            with torch.cuda.device(ptr.device):
                return launch(method, backend, layout, arguments)
    if backend != "triton" or not torch.is_autocast_enabled(kind):
        return method(load(backend), layout, *arguments)
    torch.set_autocast_enabled(kind, False)  # `torch.autocast` takes microseconds
    try:
        return method(load(backend), layout, *arguments)
    finally:
        torch.set_autocast_enabled(kind, True)


def contiguous(value: Any) -> Any:
    """A tensor, or all those in a tuple of arguments or of weights, made contiguous."""
    if isinstance(value, tuple):
        parts = map(contiguous, value)
        return tuple(parts) if type(value) is tuple else type(value)(*parts)
    return value.contiguous() if isinstance(value, Tensor) else value


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def cpu_backend(tensor: Tensor) -> str | None:
    """For the ops that only a CPU has kernels for: the back end that takes this tensor as it is, if there is one."""
    if not tensor.is_cpu or tensor.dtype not in CPU_FLOATS or 0 in tensor.shape[1:]:
        return None
    backend = backend_name(tensor.device, tensor.dtype)
    return backend if backend in CPU_BACKENDS else None
