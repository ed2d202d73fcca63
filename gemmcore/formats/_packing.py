"""Weights as `prepare` repacks them for one family of kernels. docs/formats.md has the layouts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gemmcore.formats._names import FORMATS, MX_BLOCK
from gemmcore.formats._quantized import Matrix, Quantized, assembled

Pair = tuple[torch.Tensor, torch.Tensor]
"""Data and scales."""

# A repacked weight may grow by this factor, or up to this size.
MAX_GROWTH, SMALL_BYTES = 1.05, 2**18
# Kernels decode MXFP4 more quickly if no scale is larger. As in csrc_cuda/formats/decoders.cuh.
LARGEST_USUAL_SCALE = 130


class Packing(NamedTuple):
    groups: tuple[tuple[int, int], tuple[int, int]]
    """For the data and for the scales: what N and K are padded to. The first is the rows of a group."""
    pack: Callable[[torch.Tensor, torch.Tensor], Pair]
    """From whole groups to [groups, bytes] each."""
    unpack: Callable[[torch.Tensor, torch.Tensor], Pair]
    values: tuple[int, int] = (2, MX_BLOCK)
    """Of k, to an element of each."""

    def padded(self, n: int, k: int) -> list[tuple[int, int]]:
        """The shapes of the plain data and scales."""
        sizes = zip(self.groups, self.values, strict=True)
        return [(n + -n % rows, (k + -k % columns) // values) for (rows, columns), values in sizes]

    def suits(self, n: int, k: int) -> bool:
        size = sum(rows * columns for rows, columns in self.padded(n, k))
        return size <= max(MAX_GROWTH * n * sum(k // each for each in self.values), SMALL_BYTES)


def _exchange_nibbles(pairs: torch.Tensor, dim: int) -> list[torch.Tensor]:
    first, second = pairs.unbind(dim)
    return [first & 15 | second << 4, first >> 4 | second & 240]


def _to_fragments(data: torch.Tensor, scale: torch.Tensor) -> Pair:
    groups, lines = len(data) // 16, scale.shape[1] // 4
    # Rows as (half, quad), and a line's bytes as (vector, word, half of a step, place).
    halves = _exchange_nibbles(data.view(groups, 2, 8, lines, 2, 4, 2, 4), 1)
    codes = torch.stack([half.permute(0, 2, 3, 1, 6, 4, 5) for half in halves], -2)
    scales = scale.view(groups, 2, 8, lines, 4).permute(0, 3, 2, 4, 1)
    both = torch.cat([codes.flatten(2), scales.flatten(2)], 2).flatten(1)
    return both, both.new_empty(groups, 0)


def _from_fragments(both: torch.Tensor, _: torch.Tensor) -> Pair:
    groups = len(both)
    codes, scales = both.unflatten(1, (-1, 1088)).split(1024, 2)
    halves = _exchange_nibbles(codes.unflatten(2, (2, 8, 4, 4, 2, 2)), -2)
    data = torch.stack([half.permute(0, 3, 1, 2, 5, 6, 4) for half in halves], 1)
    scale = scales.unflatten(2, (8, 4, 2)).permute(0, 4, 2, 1, 3)
    return data.reshape(16 * groups, -1), scale.reshape(16 * groups, -1)


def _shuffle_data(data: torch.Tensor) -> torch.Tensor:
    return data.view(len(data) // 16, 16, -1, 16 // data.itemsize).transpose(1, 2).flatten(1)


def _unshuffle_data(data: torch.Tensor) -> torch.Tensor:
    return data.reshape(len(data), -1, 16, 16 // data.itemsize).transpose(1, 2).reshape(16 * len(data), -1)


def _shuffle(data: torch.Tensor, scale: torch.Tensor) -> Pair:
    return _shuffle_data(data), scale.view(len(scale) // 32, 2, 16, -1, 2, 4).permute(
        0, 3, 5, 2, 4, 1
    ).flatten(1)


def _unshuffle(data: torch.Tensor, scale: torch.Tensor) -> Pair:
    scales = scale.unflatten(1, (-1, 4, 16, 2, 2)).permute(0, 5, 3, 1, 4, 2)
    return _unshuffle_data(data), scales.reshape(32 * len(scale), -1)


def packing(layout: str, name: str = "mxfp4") -> Packing:
    if layout == "fragments":
        return Packing(((16, 128), (16, 128)), _to_fragments, _from_fragments)
    if name == "mxfp4":
        return Packing(((16, 32), (32, 256)), _shuffle, _unshuffle)
    return Packing(
        ((16, 16), (16, 1)),
        lambda data, none: (_shuffle_data(data), none[::16]),
        lambda data, none: (_unshuffle_data(data), none.new_empty(16 * len(data), 0)),
        (1, 2**63),  # a dense weight has no scales
    )


class Repacked(Quantized):
    """Its tensors are [..., groups of rows, bytes]. Only `_plain` and the kernels understand them.

    It may stand for a dense weight too, and then has no scales.
    """

    __slots__ = ("_k", "_rows", "_text", "layout", "usual_scales")

    def __init__(
        self,
        data: torch.Tensor,
        scale: torch.Tensor,
        layout: str,
        rows: range,
        k: int,
        usual_scales: bool = False,
    ) -> None:
        """With `usual_scales`, no scale byte is above LARGEST_USUAL_SCALE."""
        name: Any = FORMATS.get(data.dtype, "mxfp4")
        self._data, self._scale, self._format, self._scaling = data, scale, name, None
        self.layout, self._rows, self._k, self.usual_scales = layout, rows, k, usual_scales
        # As text, which torch.compile keeps constant: it would make symbols of numbers.
        self._text = f"{layout} {len(rows)} {k} {usual_scales}"

    @classmethod
    def of(cls, matrix: Matrix, layout: str) -> Repacked:
        is_dense, (*batch, n, k) = isinstance(matrix, torch.Tensor), matrix.shape
        tensors = (
            (matrix, matrix[..., :0]) if isinstance(matrix, torch.Tensor) else (matrix.data, matrix.scale)
        )
        way = packing(layout, "dense" if is_dense else "mxfp4")
        padded = (
            F.pad(tensor, (0, columns - tensor.shape[-1], 0, rows - n)).flatten(0, -2).contiguous()
            for tensor, (rows, columns) in zip(tensors, way.padded(n, k), strict=True)
        )
        data, scale = (each.unflatten(0, (*batch, -1)) for each in way.pack(*padded))
        return cls(data, scale, layout, range(n), k, is_dense or int(tensors[1].max()) <= LARGEST_USUAL_SCALE)

    @property
    def _kind(self) -> str:
        return self._text

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._data.shape[:-2], len(self._rows), self._k))

    def __getitem__(self, index: Any) -> Repacked:
        """Rows only by slices, which copy nothing until `_plain`."""
        index, dims = index if isinstance(index, tuple) else (index,), self._data.dim() - 2
        members, rows = index[:dims], self._rows[index[dims]] if len(index) > dims else self._rows
        return Repacked(
            self._data[members], self._scale[members], self.layout, rows, self._k, self.usual_scales
        )

    def _rebuilt(self, data: torch.Tensor, scale: torch.Tensor) -> Repacked:
        return Repacked(data, scale, self.layout, self._rows, self._k, self.usual_scales)

    def _plain(self) -> Any:
        way, rows, batch = packing(self.layout, self._format), self._rows, self._data.shape[:-2]
        heights = [height for height, _ in way.groups]
        covering = (
            each[..., rows.start // height : -(-rows.stop // height), :].flatten(0, -2)
            for each, height in zip((self._data, self._scale), heights, strict=True)
        )
        data, scale = (
            each.unflatten(0, (*batch, -1)).narrow(-2, rows.start % height, len(rows))
            for each, height in zip(way.unpack(*covering), heights, strict=True)
        )
        if self._format != "mxfp4":
            return data[..., : self._k]
        return assembled(data[..., : self._k // 2], scale[..., : self._k // MX_BLOCK], "mxfp4", None)
