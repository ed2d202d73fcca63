"""MXFP4 as `prepare` repacks it for one family of kernels. docs/formats.md has the layouts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gemmcore._codec import NAN_SCALE
from gemmcore._formats import MX_BLOCK
from gemmcore._quantized import Quantized, assembled

Pair = tuple[torch.Tensor, torch.Tensor]
"""Data and scales."""

# A repacked weight may grow by this factor, or up to this size.
MAX_GROWTH, SMALL_BYTES = 1.05, 2**18


class Packing(NamedTuple):
    """Both functions take whole groups of rows, with K padded."""

    rows: int
    k: int
    """What N and K are padded to."""
    pack: Callable[[torch.Tensor, torch.Tensor], Pair]
    """To [groups, bytes] each."""
    unpack: Callable[[torch.Tensor, torch.Tensor], Pair]

    def padded(self, n: int, k: int) -> tuple[int, int]:
        return n + -n % self.rows, k + -k % self.k

    def suits(self, n: int, k: int) -> bool:
        rows, columns = self.padded(n, k)
        return 0 < rows * columns <= max(MAX_GROWTH * n * k, 2 * SMALL_BYTES)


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


PACKINGS: dict[str, Packing] = {"fragments": Packing(16, 128, _to_fragments, _from_fragments)}


class Repacked(Quantized):
    """Its tensors are [..., groups of rows, bytes]. Only `_plain` and the kernels understand them."""

    __slots__ = ("_k", "_rows", "largest_scale", "layout")

    def __init__(
        self,
        data: torch.Tensor,
        scale: torch.Tensor,
        layout: str,
        rows: range,
        k: int,
        largest_scale: int = NAN_SCALE,
    ) -> None:
        """No scale byte is above `largest_scale`."""
        self._data, self._scale, self._format, self._scaling = data, scale, "mxfp4", None
        self.layout, self._rows, self._k, self.largest_scale = layout, rows, k, largest_scale

    @classmethod
    def of(cls, matrix: Quantized, layout: str) -> Repacked:
        packing, (*batch, n, k) = PACKINGS[layout], matrix.shape
        rows, columns = packing.padded(n, k)
        padded = (
            F.pad(tensor, (0, (columns - k) // values, 0, rows - n)).flatten(0, -2).contiguous()
            for tensor, values in ((matrix.data, 2), (matrix.scale, MX_BLOCK))
        )
        data, scale = (each.unflatten(0, (*batch, -1)) for each in packing.pack(*padded))
        return cls(data, scale, layout, range(n), k, int(matrix.scale.max()))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._data.shape[:-2], len(self._rows), self._k))

    def __getitem__(self, index: Any) -> Repacked:
        """Rows only by slices, which copy nothing until `_plain`."""
        index, dims = index if isinstance(index, tuple) else (index,), self._data.dim() - 2
        members, rows = index[:dims], self._rows[index[dims]] if len(index) > dims else self._rows
        return Repacked(
            self._data[members], self._scale[members], self.layout, rows, self._k, self.largest_scale
        )

    def _rebuilt(self, data: torch.Tensor, scale: torch.Tensor) -> Repacked:
        return Repacked(data, scale, self.layout, self._rows, self._k, self.largest_scale)

    def _plain(self) -> Quantized:
        packing, rows, batch = PACKINGS[self.layout], self._rows, self._data.shape[:-2]
        groups = slice(rows.start // packing.rows, -(-rows.stop // packing.rows))
        tensors = packing.unpack(*(each[..., groups, :].flatten(0, -2) for each in (self._data, self._scale)))
        data, scale = (
            each.unflatten(0, (*batch, -1)).narrow(-2, rows.start % packing.rows, len(rows))
            for each in tensors
        )
        return assembled(data[..., : self._k // 2], scale[..., : self._k // MX_BLOCK], "mxfp4", None)
