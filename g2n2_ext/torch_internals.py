"""Every private part of torch that the package uses. If a release drops one, a slower way takes its place."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module


def _find(path: str, fallback: Any = None) -> Any:
    """`torch.<path>`, or `fallback` if this torch has no such name."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return fallback


def _idle_key_sets() -> tuple[Any, ...]:
    """The dispatch keys that are on when no mode, tracer or transform is: outside inference mode, and in it."""
    key_set = _find("_C.DispatchKeySet")
    select, views = _find("_C.DispatchKey.BackendSelect"), _find("_C.DispatchKey.ADInplaceOrView")
    if key_set is None or select is None or views is None:
        return ()
    return key_set(select) | key_set(views), key_set(select)


_included_keys = _find("_C._dispatch_tls_local_include_set")
_IDLE_KEY_SETS = () if _included_keys is None else _idle_key_sets()
_is_profiling = _find("autograd._profiler_enabled", lambda: False)
_has_func_transform = _find("_C._are_functorch_transforms_active", lambda: True)


def is_dispatcher_idle() -> bool:
    """Whether no mode, tracer, transform or profiler is watching the ops of this thread."""
    return bool(_IDLE_KEY_SETS) and not _is_profiling() and _included_keys() in _IDLE_KEY_SETS


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD may be active. Only plain PyTorch can serve those."""
    return _has_func_transform() or getattr(forward_ad, "_current_level", 0) >= 0


def bare_apply(function: type[torch.autograd.Function]) -> Callable:
    """`function.apply` without its Python wrapper, which only adds support for `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


_TensorGuards = _find("_C._dynamo.guards.TensorGuards")


def likeness_test(features: Sequence[Tensor], weights: Sequence[Tensor]) -> Callable[..., bool] | None:
    """A test in C++ of whether as many other tensors have these ones' Python types, dispatch keys, dtypes, devices,
    strides, `requires_grad` and shapes, but for the features' first sizes. It fails if one tensor is given twice."""
    tensors = *features, *weights
    sizes = [[None, *feature.shape[1:]] for feature in features] + [list(weight.shape) for weight in weights]
    strides = [list(tensor.stride()) for tensor in tensors]
    try:
        is_like = _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        return is_like if is_like(*tensors) else None
    except (TypeError, AttributeError):
        return None


def change_count(*tensors: Tensor) -> int:
    """A number that grows with each in-place op on these tensors. Those made in inference mode keep no count."""
    count = 0
    try:
        for tensor in tensors:
            count += tensor._version
    except (RuntimeError, AttributeError):
        pass
    return count


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, which would import the compiler at once."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def register_container(kind: type, names: Sequence[str], options: Sequence[str]) -> None:
    """Let `torch.export` take a class as an input. Its constructor takes the attributes `names`, then `options`."""
    pytree = _find("utils._pytree")
    if not hasattr(pytree, "register_pytree_node") or not hasattr(pytree, "GetAttrKey"):
        return

    def flatten(value: Any) -> tuple[list, list]:
        return [getattr(value, name) for name in names], [getattr(value, name) for name in options]

    def flatten_with_keys(value: Any) -> tuple[list, list]:
        leaves, context = flatten(value)
        return list(zip(map(pytree.GetAttrKey, names), leaves, strict=True)), context

    def unflatten(leaves: Iterable, context: list) -> Any:
        # A leaf may only stand for a tensor, as in `dynamic_shapes`, so the constructor and its checks are skipped.
        value: Any = object.__new__(kind)
        for name, part in zip((*names, *options), (*leaves, *context), strict=True):
            setattr(value, name, part)
        return value

    name = f"{kind.__module__}.{kind.__qualname__}"
    pytree.register_pytree_node(
        kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )


_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_CAN_READ_MODULES = all(hasattr(every_module, f"_global_{name}") for name in _HOOKS) and all(
    hasattr(nn.Module(), f"_{name}") for name in (*_HOOKS, "modules", "parameters", "buffers")
)


def plain_parameters(modules: Sequence[nn.Module], kinds: Sequence[type]) -> list[Any] | None:
    """Each module's parameters by name, if every one is of exactly its kind and neither patched nor hooked. Then a
    fused op may read them in place of calling the modules. There must be a kind for each module."""
    if not _CAN_READ_MODULES or every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return None
    if every_module._global_backward_hooks or every_module._global_backward_pre_hooks:
        return None
    found = []
    for place, module in enumerate(modules):
        own = module.__dict__
        if type(module) is not kinds[place] or "forward" in own or own["_forward_hooks"] or own["_forward_pre_hooks"]:
            return None
        if own["_backward_hooks"] or own["_backward_pre_hooks"]:
            return None
        parameters = own["_parameters"]
        if "weight" in own or "bias" in own or own["_buffers"]:  # as in a replica of DataParallel
            parameters = own | own["_buffers"] | parameters
        found.append(parameters)
    return found


def submodules(module: nn.Module) -> dict[str, Any]:
    """A module's children by name. Through attributes each would cost a microsecond."""
    return module._modules if _CAN_READ_MODULES else dict(module.named_children())


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _one_by_one(method: Callable) -> Callable[..., None]:
    def for_each(tensors: Sequence[Tensor], others: Sequence[Tensor], *shared: Any) -> None:
        for tensor, other in zip(tensors, others, strict=True):
            method(tensor, other, *shared)

    return for_each


# `copy_` and `lerp_` on two lists of tensors, in few launches.
copy_each_: Callable[..., None] = _find("_foreach_copy_", _one_by_one(Tensor.copy_))
lerp_each_: Callable[..., None] = _find("_foreach_lerp_", _one_by_one(Tensor.lerp_))
# Whether a tensor may stand for zeros that it has no memory for.
may_be_lazy_zero: Callable[[Tensor], bool] = _find("Tensor._is_zerotensor", lambda tensor: True)
# Whether a tensor may be the wrapper of a `torch.func` transform, which can outlive the transform.
may_be_wrapper: Callable[[Tensor], bool] = _find("_C._functorch.is_functorch_wrapped_tensor", lambda tensor: True)
# Raises unless a boolean tensor is true, without waiting for the device or breaking a compiled graph.
assert_async: Callable[[Tensor, str], None] = _find("_assert_async", _assert_now)
# A decorator like `torch.compiler.disable`, which would import the compiler at once.
never_compiled: Callable[[Callable], Callable] = _find("_disable_dynamo", torch.compiler.disable)
# The handle of the current stream on the GPU of this index. The public way costs microseconds.
current_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
CPU_HAS_BFLOAT16_PRODUCTS: bool = _find("cpu._is_avx512_bf16_supported", lambda: False)()
