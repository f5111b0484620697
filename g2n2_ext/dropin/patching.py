"""Swapping the published layers of a built model for the drop-ins."""

import copy
import sys
import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from g2n2_ext.dropin.known import KNOWN_LAYERS, KnownLayer
from g2n2_ext.precision import without_autocast
from g2n2_ext.torch_internals import plain_parameters

# Of the largest output. It allows for TF32 in the published layer, and a changed formula differs by far more.
TRIAL_TOLERANCE = 0.02


def patch(model: nn.Module, *, verbose: bool = True) -> dict[str, str]:
    """Swap every published layer in `model` for its drop-in, in place. Returns each one's name and its new class's.

    The drop-ins hold the very same parameters, so optimisers and checkpoints go on working. Many forks change a
    layer's formula and keep its names, so each candidate must first agree with its drop-in on a small trial. One that
    does not is left, with a warning. If nothing can be swapped, this raises a `ValueError`.

    Args:
        verbose: whether to say on standard error what was swapped.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    swaps: dict[nn.Module, nn.Module] = {}
    left = []
    for name, module in model.named_modules():
        if not (candidates := _candidates(module)):
            continue
        if module is model:
            raise ValueError("patch swaps the layers inside a model, but this is a layer: wrap it in nn.Sequential")
        try:
            swaps[module] = _drop_in(module, candidates)
        except ValueError as reason:
            left.append(f"{name} looks like {candidates[0].title}, but {reason}")
    if not swaps:
        known = ", ".join(dict.fromkeys(layer.title for layer in KNOWN_LAYERS))
        causes = "; ".join(left) or f"it knows {known}, and leaves layers that are already g2n2_ext's"
        raise ValueError(f"patch found no layer to swap in {type(model).__name__}: {causes}")
    if left:
        warnings.warn(f"patch left {len(left)} layer(s) as they were: {'; '.join(left)}", stacklevel=2)

    swapped = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):  # a shared layer has several names
        if module in swaps:
            model.set_submodule(name, swaps[module])
            swapped[name] = type(swaps[module]).__name__
    if verbose:
        counts = ", ".join(f"{count} {kind}" for kind, count in Counter(swapped.values()).items())
        print(f"g2n2_ext swapped {counts}: {', '.join(swapped)}", file=sys.stderr)
    return swapped


def _candidates(module: nn.Module) -> list[KnownLayer]:
    if any(kind.__module__.startswith("g2n2_ext.") for kind in type(module).__mro__):
        return []
    names = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    return [
        layer
        for layer in KNOWN_LAYERS
        if names.issuperset(layer.marks) and all(hasattr(module, name) for name in layer.attributes)
    ]


def _drop_in(module: nn.Module, candidates: list[KnownLayer]) -> nn.Module:
    """The first of the candidates that computes what `module` does, with its state. A `ValueError` says why none is."""
    if not all(plain_parameters([part], [type(part)]) for part in module.modules()):
        raise ValueError("it has hooks, which would be lost: patch first, and hook afterwards")
    device = next(module.parameters()).device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), without_autocast(device):
        for layer in candidates:
            try:
                drop_in = layer.build(module)
                _take_state(drop_in, module)
                agrees = _agree(module, drop_in, layer.example(drop_in), device)
            except Exception as error:  # a fork's code, or its shapes, can fail in any way
                raise ValueError(f"it has other parameters or arguments ({' '.join(str(error).split())})") from error
            if agrees:
                return drop_in
    raise ValueError("it computes something else")


def _take_state(drop_in: nn.Module, module: nn.Module) -> None:
    if differing := module.state_dict().keys() ^ drop_in.state_dict().keys():
        raise ValueError(", ".join(sorted(differing)))
    for name, parameter in module.named_parameters(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        setattr(drop_in.get_submodule(path), attribute, parameter)
    for name, part in module.named_modules():
        if isinstance(part, nn.LayerNorm):  # a trial is too coarse to show another eps
            norm: Any = drop_in.get_submodule(name)
            norm.eps = part.eps
    for name, value in vars(module).items():  # the model around it may read such attributes as its widths
        if not name.startswith("_") and not hasattr(drop_in, name):
            setattr(drop_in, name, value)
    drop_in.train(module.training)


@torch.no_grad()
def _agree(module: nn.Module, drop_in: nn.Module, example: tuple[Any, ...], device: torch.device) -> bool:
    """On copies with random weights, because published initialisations put zeros where they would hide a difference."""
    theirs, ours = copy.deepcopy((module, drop_in))  # the copies share their parameters, as the originals do
    for parameter in theirs.parameters():
        draw = torch.randn(parameter.shape, device=device)
        parameter.data = draw * parameter[0].numel() ** -0.5
    # Dropout would make the two differ. Where the drop-in has none, that is a real difference.
    training = not getattr(drop_in, "dropout", 0)
    arguments = [value.to(device) if isinstance(value, Tensor) else value for value in example]
    with torch.compiler.set_stance("force_eager"):  # a published `forward` may be decorated with `torch.compile`
        expected, found = (_tensors(layer.train(training)(*copy.deepcopy(arguments))) for layer in (theirs, ours))
    return [tensor.shape for tensor in expected] == [tensor.shape for tensor in found] and all(
        (mine - right).abs().max() <= TRIAL_TOLERANCE * right.abs().max()
        for mine, right in zip(found, expected, strict=True)
    )


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)
