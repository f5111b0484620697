"""Every private part of torch that the package uses. If a release drops one, a slower way takes its place."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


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


_IDLE_KEY_SETS = _idle_key_sets()
_included_keys = _find("_C._dispatch_tls_local_include_set", lambda: None)
_is_profiling = _find("autograd._profiler_enabled", lambda: False)
_has_func_transform = _find("_C._are_functorch_transforms_active", lambda: True)


def is_dispatcher_idle() -> bool:
    """Whether no mode, tracer, transform or profiler is watching the ops of this thread."""
    return not _is_profiling() and _included_keys() in _IDLE_KEY_SETS


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD may be active. Only plain PyTorch can serve those."""
    return _has_func_transform() or getattr(forward_ad, "_current_level", 0) >= 0


def bare_apply(function: type[torch.autograd.Function]) -> Callable:
    """`function.apply` without its Python wrapper, which only adds support for `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


# Whether a tensor may stand for zeros that it has no memory for.
may_be_lazy_zero: Callable[[Tensor], bool] = _find("Tensor._is_zerotensor", lambda tensor: True)
# Raises unless a boolean tensor is true, without waiting for the device or breaking a compiled graph.
assert_async: Callable[[Tensor, str], None] = _find("_assert_async", _assert_now)
# A decorator like `torch.compiler.disable`, which would import the compiler at once.
never_compiled: Callable[[Callable], Callable] = _find("_disable_dynamo", torch.compiler.disable)
# The handle of the current stream on the GPU of this index. The public way costs microseconds.
current_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
CPU_HAS_BFLOAT16_PRODUCTS: bool = _find("cpu._is_avx512_bf16_supported", lambda: False)()
