"""A quantised weight in a state dict: its codes under its own key, and each part under `<key>_<part>`."""

import math
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore.formats._format import Part
from gemmcore.formats._quantized import Quantized, assembled
from gemmcore.formats._registry import named
from gemmcore.nn import _sharded
from gemmcore.nn._cuts import describe
from gemmcore.nn._options import Options, matrix_of
from gemmcore.nn._watched import unwatched
from gemmcore.nn._weight import QuantizedWeight

_SCALE_ALIAS = "scale_inv"
"""DeepSeek's name for a scale, which multiplies all the same."""
_ZERO_POINT = "zero_point"
"""Some producers store zeros under this name for a symmetric weight."""


def entries(key: str, weight: Any) -> dict[str, torch.Tensor]:
    """The plain tensors of a quantised weight, which may be a DTensor."""
    own: Any = _sharded.local(weight)
    keys = key, *(f"{key}_{name}" for name in own.matrix.parts)
    return dict(zip(keys, _sharded.saved(own.matrix, own._plain_tensors(), weight), strict=True))


def taken(state_dict: dict[str, Any], key: str, weight: Any, transposed: bool) -> torch.Tensor:
    """What to copy into a layer's weight. The parts that go into it leave the state dict."""
    own, data = matrix_of(weight), state_dict[key]
    names = [*(own.parts if own else ["scale"]), _SCALE_ALIAS, _ZERO_POINT]
    parts = {name: _plain(state_dict.pop(f"{key}_{name}")) for name in names if f"{key}_{name}" in state_dict}
    if _SCALE_ALIAS in parts and "scale" not in parts:
        parts["scale"] = parts.pop(_SCALE_ALIAS)
    if _ZERO_POINT in parts and not parts[_ZERO_POINT].float().any():
        del parts[_ZERO_POINT]
    if "scale" in parts:
        if own is None:
            raise SpecError("it is quantised, but the layer is not; convert the model to that format first")
        return _sharded.placed_like(QuantizedWeight(_like(own, _plain(data), parts), weight.dtype), weight)
    if parts or data.itemsize == 1 or (own and not data.is_floating_point()):
        raise SpecError(f"it is {data.dtype}, and has no {key.rpartition('.')[2]}_scale beside it")
    if matrix_of(data):
        return data  # type: ignore[no-any-return]
    if own is None:
        return data.mT if transposed and data.dim() > 1 else data  # type: ignore[no-any-return]
    return Options(own.format, own.scaling).quantized(data, transposed)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return unwatched(_sharded.local(tensor))


def _like(own: Quantized, data: torch.Tensor, parts: dict[str, torch.Tensor]) -> Quantized:
    wanted = named(own.format).parts(own.scaling)
    parts["scale"] = _widened(parts["scale"], wanted[0])
    matrix = Quantized(data, format=own.format, **parts)
    shapes, tensors = [part.shape(own.shape) for part in wanted], matrix.tensors[1:]
    fits = matrix.shape == own.shape and len(tensors) == len(wanted)
    if not (fits and all(map(_fits, tensors, wanted, shapes))):
        raise SpecError(f"it is {describe(matrix)}, but the layer's is {describe(own)}")
    first, *others = map(torch.reshape, tensors, shapes)
    return assembled(matrix.data, first, own.format, own.scaling, *others)  # a shard's shapes may fit two


def _fits(tensor: torch.Tensor, part: Part, shape: tuple[int, ...]) -> bool:
    return tensor.dtype == part.dtype and (tensor.shape == shape or tensor.numel() == math.prod(shape) == 1)


def _widened(scale: torch.Tensor, part: Part) -> torch.Tensor:
    """fp32 holds every value of a narrower float, E8M0 included."""
    is_narrower = part.dtype == torch.float32 and scale.is_floating_point() and scale.itemsize < 4
    return scale.float() if is_narrower else scale
