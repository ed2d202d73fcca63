"""Compiles and checks a model's kernels before it serves."""

import contextlib
from collections.abc import Iterator

import torch

from gemmcore._base.errors import SpecError
from gemmcore._dispatch import warm_up as ahead_of_calls
from gemmcore._spec.spec import GemmSpec
from gemmcore.nn import _offload
from gemmcore.nn._layer import Layer


def warm_up(model: torch.nn.Module, max_tokens: int = 8192) -> None:
    """Compile and check all that the model's layers need for any M up to `max_tokens`, on all cores.

    M is the batch size times the sequence length. Call it once the model is on its devices and has its type,
    and under autocast if it will run so. A progress bar shows if there is a terminal.
    """
    if not isinstance(model, torch.nn.Module):
        raise SpecError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    if not (layers := [each for each in model.modules() if isinstance(each, Layer)]):
        raise SpecError("the model has none of gemmcore's layers; convert it first")
    with torch.no_grad():
        ahead_of_calls.warm_up((spec for layer in layers for spec in _templates(layer)), max_tokens)


def _templates(layer: Layer) -> Iterator[GemmSpec]:
    with contextlib.ExitStack() as stack:
        if _offload.hook_of(layer):
            from accelerate.utils import align_module_device

            stack.enter_context(align_module_device(layer))
        kind = getattr(layer, layer._weight_names[0]).device.type
        casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        yield from layer._templates(torch.get_autocast_dtype(kind) if casts else None)
