"""Whether a layer's submodules are still the plain ones whose weights a fused op may read directly."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.modules import module as every


def are_plain(modules: Iterable[nn.Module], kinds: Iterable[type]) -> bool:
    """False once a module was replaced, parametrized, patched or hooked. Then the layer must call it."""
    if every._global_forward_hooks or every._global_forward_pre_hooks:
        return False
    if every._global_backward_hooks or every._global_backward_pre_hooks:
        return False
    for module, kind in zip(modules, kinds, strict=False):
        if type(module) is not kind or "forward" in module.__dict__:
            return False
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return False
    return True


def parameter(module: nn.Module, name: str) -> Any:
    """`getattr`, without its slow way to a parameter."""
    own = module._parameters
    return own[name] if name in own else getattr(module, name)


def check_widths(**widths: int) -> None:
    for name, width in widths.items():
        if not isinstance(width, int) or width < 1:
            raise ValueError(f"{name} must be a positive integer, not {width!r}")
