"""A quantised matrix: its stored values and their scales."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_choice, check_memory
from gemmcore.formats._names import (
    DTYPES,
    MX_BLOCK,
    QUANTIZED,
    SCALE_BLOCK,
    SCALE_EXTENTS,
    SCALINGS,
    QuantizedFormat,
    Scaling,
    values_per_element,
)

Shape = tuple[int, ...]


class Quantized:
    """Real value = stored value × scale. It shares the memory of both tensors, which may have any strides.

    format        data                       scale
    mxfp4         uint8 [..., N, K / 2]      uint8 [..., N, K / 32]; or torch's FP4 and E8M0 types
    fp8_*, int8   that type, [..., N, K]     fp32, with a shape that says what shares one; see `scaling`
    """

    __slots__ = ("_data", "_format", "_scale", "_scaling")

    def __init__(self, data: torch.Tensor, scale: torch.Tensor, format: QuantizedFormat) -> None:
        check_choice("format", format, QUANTIZED)
        check_memory("data", data)
        check_memory("scale", scale)
        if data.device != scale.device:
            raise SpecError(f"scale is on {scale.device} but data is on {data.device}")
        if data.requires_grad or scale.requires_grad:
            raise SpecError("data or scale requires grad, and quantised matrices get none; detach it")
        if not data.dim():
            raise SpecError("data has shape []; it must be [..., N, K]")
        is_mx = format == "mxfp4"
        data = _typed("data", data, format, DTYPES[format], torch.float4_e2m1fn_x2 if is_mx else None)
        scale_types = (torch.uint8, torch.float8_e8m0fnu) if is_mx else (torch.float32, None)
        self._data, self._format = data, format
        self._scale, self._scaling = _fitted(_typed("scale", scale, format, *scale_types), self.shape, format)

    @property
    def data(self) -> torch.Tensor:
        return self._data

    @property
    def scale(self) -> torch.Tensor:
        return self._scale

    @property
    def format(self) -> QuantizedFormat:
        return self._format

    @property
    def scaling(self) -> Scaling | None:
        """By the scale's shape. None for MXFP4.

        "tensor"  one value
        "row"     [..., N, 1]
        "block"   [..., ⌈N / 128⌉, ⌈K / 128⌉]
        "group"   [..., N, ⌈K / 128⌉]
        """
        return self._scaling

    @property
    def shape(self) -> torch.Size:
        """Of the real matrix."""
        *rows, columns = self._data.shape
        return torch.Size((*rows, columns * values_per_element(self._format)))

    @property
    def device(self) -> torch.device:
        return self._data.device

    def to(self, device: torch.device | str | int) -> Quantized:
        if isinstance(device, torch.dtype):
            raise SpecError(f"to takes a device, not {device}; for another type use gemmcore.dequantize")
        return self._rebuilt(self._data.to(device=device), self._scale.to(device=device))

    def __getitem__(self, index: Any) -> Quantized:
        """Some experts or rows, by integers and slices. K cannot be cut."""
        index = index if isinstance(index, tuple) else (index,)
        if len(index) >= self._data.dim() or not all(isinstance(each, int | slice) for each in index):
            raise SpecError(
                f"index is {index!r}; give integers or slices, for dimensions of {list(self.shape)} before K"
            )
        data = self._data[index]
        if self._scaling == "tensor":
            return self._rebuilt(data, self._scale.reshape(()))
        if self._scaling != "block" or len(index) < self._data.dim() - 1:
            return self._rebuilt(data, self._scale[index])
        scale, rows = self._scale[index[:-1]], range(self.shape[-2])[index[-1]]
        if isinstance(rows, range) and rows.step == 1 and rows.start % SCALE_BLOCK == 0:
            blocks = scale.narrow(-2, rows.start // SCALE_BLOCK, math.ceil(len(rows) / SCALE_BLOCK))
            return Quantized(data, blocks, self._format)
        homes = torch.arange(self.shape[-2], device=self.device)[index[-1]] // SCALE_BLOCK
        return Quantized(data, scale[..., homes, :], self._format)

    @property
    def _kind(self) -> str:
        """All but the tensors, as text."""
        return f"{self._format} {self._scaling or ''}"

    def _rebuilt(self, data: torch.Tensor, scale: torch.Tensor) -> Quantized:
        return assembled(data, scale, self._format, self._scaling)

    def _plain(self) -> Quantized:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        # A shape may fit two scalings, which differ once the matrix is a shard of a larger one.
        return Quantized, (self._data, self._scale, self._format), (None, {"_scaling": self._scaling})

    def __repr__(self) -> str:
        scaling = f", scaling={self._scaling!r}" if self._scaling else ""
        return f"Quantized(shape={list(self.shape)}, format={self._format!r}{scaling}, device={self.device})"


Matrix = torch.Tensor | Quantized


def assembled(
    data: torch.Tensor, scale: torch.Tensor, format: QuantizedFormat, scaling: Scaling | None
) -> Quantized:
    """With no checks, for the hot path."""
    matrix = object.__new__(Quantized)
    matrix._data, matrix._scale, matrix._format, matrix._scaling = data, scale, format, scaling
    return matrix


def plain(matrix: Matrix) -> Matrix:
    """In the layout that users know."""
    return matrix._plain() if isinstance(matrix, Quantized) else matrix


def each_tensor(change: Callable[[torch.Tensor], torch.Tensor], matrix: Matrix) -> Matrix:
    if isinstance(matrix, Quantized):
        return matrix._rebuilt(change(matrix.data), change(matrix.scale))
    return change(matrix)


def stored(matrix: Matrix) -> torch.Tensor:
    return matrix._data if isinstance(matrix, Quantized) else matrix


def scale_shape(shape: Sequence[int], scaling: Scaling | None) -> Shape:
    if scaling == "tensor":
        return ()
    extents = (*[1] * len(shape), *SCALE_EXTENTS[scaling])[-len(shape) :]
    return tuple([-(-size // each) if each else 1 for size, each in zip(shape, extents, strict=True)])


def _typed(
    name: str, tensor: torch.Tensor, format: str, dtype: torch.dtype, alias: torch.dtype | None
) -> torch.Tensor:
    if tensor.dtype not in (dtype, alias):
        raise SpecError(f"{name} is {tensor.dtype}; {format} needs {dtype}{f' or {alias}' if alias else ''}")
    return tensor.view(dtype) if tensor.dtype == alias else tensor


def _fitted(
    scale: torch.Tensor, shape: Shape, format: QuantizedFormat
) -> tuple[torch.Tensor, Scaling | None]:
    """Where a shape fits two scalings, they mean the same."""
    if format == "mxfp4" and shape[-1] % MX_BLOCK:
        raise SpecError(
            f"data has {shape[-1] // 2} bytes to a row, so K = {shape[-1]}; "
            f"mxfp4 needs a multiple of {MX_BLOCK}"
        )
    taken: Sequence[Scaling | None] = SCALINGS.get(format, [None])
    expected = {each: scale_shape(shape, each) for each in sorted(taken, key=lambda each: each == "block")}
    for scaling, wanted in expected.items():
        if scale.shape == wanted:
            return scale, scaling
    if "row" in expected:
        if scale.numel() == 1 and scale.dim() <= len(shape):
            return scale, "tensor"
        if len(shape) == 2 and scale.shape == shape[:1]:
            return scale.unsqueeze(-1), "row"
        if scale.shape == (*shape[:-2], 1, 1):  # one for each member of a batch
            return scale.expand(expected["row"]), "row"
    choices = (f"{list(wanted)}{f' (per {each})' if each else ''}" for each, wanted in expected.items())
    raise SpecError(
        f"scale has shape {list(scale.shape)}; {format} of shape {list(shape)} needs {' or '.join(choices)}"
    )
