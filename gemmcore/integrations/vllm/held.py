"""A layer's weights, at addresses that outlive a reload: captured graphs have them."""

from collections.abc import Mapping
from typing import Any

import torch

from gemmcore._base.devices import synchronize
from gemmcore._base.errors import SpecError
from gemmcore._spec.prepared import unwrap
from gemmcore._weights.prepare import Prepared, prepare
from gemmcore.formats import Quantized

PREFIX = "gemmcore_"

Value = Prepared | torch.Tensor


class Held:
    """Prepared weights and their small tensors, by name. The layer has the same memory as parameters."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._parameters: dict[str, torch.nn.Parameter] = {}

    def put(self, layer: torch.nn.Module, name: str, values: Mapping[str, Value | None]) -> None:
        """The first values are kept, and later ones are copied into them."""
        given = {key: value for key, value in values.items() if value is not None}
        tensors = _tensors(given)
        if not self.values:
            self.values = given
            self._parameters = {key: torch.nn.Parameter(each, False) for key, each in tensors.items()}
        elif (new := _kinds(given)) != (old := _kinds(self.values)):
            raise SpecError(
                f"{name} was loaded as {old} and is now {new}; captured graphs could not follow, so restart"
            )
        else:
            with torch.no_grad():
                for key, tensor in tensors.items():
                    self._parameters[key].copy_(tensor)
            synchronize(tensor.device)  # kernels may read a prepared weight ahead of its stream
        self.show(layer)

    def show(self, layer: torch.nn.Module) -> None:
        """A layerwise reload takes the parameters off the layer, and expects them back."""
        for key, parameter in self._parameters.items():
            layer.register_parameter(key, parameter)


def _tensors(values: Mapping[str, Value]) -> dict[str, torch.Tensor]:
    found = {}
    for key, value in values.items():
        matrix = unwrap(value)
        for index, tensor in enumerate(matrix.tensors if isinstance(matrix, Quantized) else [matrix]):
            found[f"{PREFIX}{key}_{index}"] = tensor
    return found


def _kinds(values: Mapping[str, Value]) -> str:
    def kind(matrix: Any) -> str:
        return (
            f"{matrix._kind.strip() if isinstance(matrix, Quantized) else matrix.dtype} {list(matrix.shape)}"
        )

    return ", ".join(f"{key} {kind(unwrap(value))}" for key, value in values.items())


class InPlace:
    """One of vLLM's own dense parameters, which it reloads in place."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._prepared = prepare(parameter)

    def of(self, parameter: torch.Tensor) -> Value:
        """The prepared weight; unless the model has replaced the parameter, or it could not be shared."""
        return self._prepared if parameter is self._prepared._matrix else parameter
