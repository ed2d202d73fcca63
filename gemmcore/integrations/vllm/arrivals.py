"""Receives a checkpoint's tensors from vLLM's loaders.

A model hands each tensor to the `weight_loader` of the parameter that has its name. The shards of a fused
layer may differ in format, so no one parameter could hold them. A layer has a `Receiver` of one element for
each name instead, which passes the tensor on to the layer's method.
"""

import logging
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import MethodType
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._weights.checkpoints.layout import FLOAT_TYPES, Loaded
from gemmcore.integrations.vllm.sources import Source

UNKNOWN_COUNT = sys.maxsize
"""vLLM's layerwise reload then waits for the end of the update before it hands the tensors over."""


class Receiver(torch.nn.Parameter):
    """Stands for the checkpoint's tensors of one name."""

    known_as: str
    weight_loader: Callable[..., Any]
    weight_loader_numel: int
    """How many tensors will arrive. A layerwise reload counts the elements that a loader copies."""
    output_dim: int | None = None
    """The tensors' dimension that runs along N. Falcon reorders its heads only in those that have one."""

    def copy_(self, other: torch.Tensor, non_blocking: bool = False) -> "Receiver":
        """gpt-oss writes to its parameters, where other models call their loaders."""
        self.weight_loader(self, other)
        return self


_RECEIVED: set[str] = set()
"""The names of all the receivers."""


def _is_no_false_alarm(record: logging.LogRecord) -> bool:
    """vLLM warns of each tensor whose type is not its parameter's, but a receiver casts nothing."""
    match record.args:
        case (str(key), torch.dtype() as stored, torch.dtype()) if "into parameter with" in str(record.msg):
            name = key.rpartition(".")[2]
            return name not in _RECEIVED or (name == "weight" and stored in FLOAT_TYPES)
    return True


logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_no_false_alarm)


def add_receivers(
    layer: torch.nn.Module, counts: Mapping[str, int], dtype: torch.dtype, loader: Callable[..., Any]
) -> None:
    """`loader` takes the layer first. The type is the model's, which some models ask a `weight` for."""
    _RECEIVED.update(counts)
    for name, count in counts.items():
        receiver = Receiver(torch.zeros(1, dtype=dtype), requires_grad=False)
        receiver.known_as, receiver.weight_loader_numel = name, count
        receiver.weight_loader = MethodType(loader, layer)  # vLLM keeps such a method without its layer
        layer.register_parameter(name, receiver)


def counted(receiver: Receiver) -> bool:
    """Counts an arrival. False if that is all: a layerwise reload first tries each on the meta device."""
    receiver.data.copy_(receiver.data)
    return not receiver.is_meta


class Arrivals:
    """The tensors of modules that are not yet whole, by a key of the method's choice."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._waiting: dict[Hashable, tuple[Source, dict[str, torch.Tensor]]] = {}

    def add(self, key: Hashable, source: Source, name: str, tensor: torch.Tensor) -> Loaded | None:
        """The module, once it is known to be whole. The tensor is copied, as loaders reuse their buffers."""
        if key not in self._waiting:
            self._waiting[key] = source, {}
        own, tensors = self._waiting[key]
        tensors[name] = tensor.detach().to("cpu" if own.expected is None else self._device, copy=True)
        return self._read(key) if own.expected is not None and tensors.keys() >= own.expected else None

    def rest(self) -> Iterator[tuple[Any, Loaded]]:
        """All the others, now that no more will arrive."""
        try:
            for key in list(self._waiting):
                yield key, self._read(key)
        finally:
            self._waiting.clear()

    def _read(self, key: Hashable) -> Loaded:
        source, tensors = self._waiting.pop(key)
        if missing := (source.expected or frozenset()) - tensors.keys():
            raise SpecError(f"{source.name}: the tensor {min(missing)} did not arrive")
        return source.read({name: each.to(self._device) for name, each in tensors.items()}, self._dtype)
