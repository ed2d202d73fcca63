"""A weight in a packing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from gemmcore._base.errors import SpecError
from gemmcore.formats._format import Part
from gemmcore.formats._packing import Packing, packing_named
from gemmcore.formats._pieces import PIECE_VALUES
from gemmcore.formats._plain import PLAIN
from gemmcore.formats._quantized import Matrix, Quantized, assembled

KIND_PREFIX = "repacked-v2"


class Repacked(Quantized):
    """A weight as a kernel that asked for a packing is handed it.

    The tensors that the packing rearranges are [..., groups of rows, elements]. It may stand for a bare
    tensor too, and then its `scale` is empty.
    """

    __slots__ = ("_k", "_rows", "_text", "layout")

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        layout: str,
        format: str,
        scaling: str | None,
        rows: range,
        k: int,
    ) -> None:
        self._data, self._scale, self._others = tensors[0], tensors[1], tuple(tensors[2:])
        self._format, self._scaling, self._rows, self._k = format, scaling, rows, k
        self.layout = layout
        """The packing's name."""
        # As text, which torch.compile keeps constant: it would make symbols of numbers.
        self._text = f"{KIND_PREFIX} {layout} {format} {scaling or ''} {len(rows)} {k}"

    @classmethod
    def of(cls, matrix: Matrix, layout: str) -> Repacked:
        """A copy of a matrix in the plain layout, in the packing of that name."""
        if len(matrix.shape) < 3 or matrix.shape.numel() <= PIECE_VALUES:
            return cls._packed(matrix, layout)
        # Expert by expert, as a packing's temporaries may be many times the size of what it packs.
        first = cls._packed(matrix[0], layout)
        whole = [
            each.new_empty((matrix.shape[0], *each.shape)) if each.dim() else each for each in first.tensors
        ]
        for index in range(matrix.shape[0]):
            member = cls._packed(matrix[index], layout) if index else first
            for into, tensor in zip(whole, member.tensors, strict=True):
                if into.dim():
                    into[index] = tensor
        return first._rebuilt(*whole)

    @classmethod
    def _packed(cls, matrix: Matrix, layout: str) -> Repacked:
        if isinstance(matrix, Quantized):
            name, scaling, tensors = matrix.format, matrix.scaling, {"data": matrix.data} | matrix.parts
        else:
            name, scaling, tensors = PLAIN[matrix.dtype], None, {"data": matrix}
        packing, (*batch, n, k) = packing_named(layout, name, scaling), matrix.shape
        parts = packing.tensors(scaling)

        def padded(part: Part) -> torch.Tensor:
            tensor, (rows, columns) = tensors[part.name], packing.padded_shape(part, n, k)
            padding = 0, columns - tensor.shape[-1], 0, rows - tensor.shape[-2]
            # By way of a vector, as a single column counts as contiguous with any stride, which views refuse.
            stacked = F.pad(tensor, padding).flatten(0, -2)
            return stacked.contiguous().view(-1).view(stacked.shape)

        given = {each: padded(parts[each]) for each in packing.groups_of(scaling)}
        for each, packed in zip(given, packing.pack(*given.values()), strict=True):
            groups = -(-n // packing.groups[each][0])
            if packed.dim() != 2 or len(packed) != math.prod(batch) * groups:
                raise SpecError(
                    f"the packing {layout} returned {list(packed.shape)} for {each}; "
                    f"it must be [{math.prod(batch) * groups}, elements], a row for each group"
                )
            tensors[each] = packed.unflatten(0, (*batch, groups))
        tensors |= {each: tensors[each].reshape(()) for each, part in parts.items() if part.is_scalar}
        tensors.setdefault("scale", tensors["data"].new_empty((*tensors["data"].shape[:-1], 0)))
        return cls(list(tensors.values()), layout, name, scaling, range(n), k)

    @property
    def _kind(self) -> str:
        return self._text

    @property
    def shape(self) -> torch.Size:
        """The shape of the real matrix."""
        return torch.Size((*self._data.shape[:-2], len(self._rows), self._k))

    def __getitem__(self, index: Any) -> Repacked:
        """Members of the batch, and rows by a slice, which copies nothing until it is unpacked."""
        index, dims = index if isinstance(index, tuple) else (index,), self._data.dim() - 2
        members, rows = index[:dims], self._rows[index[dims]] if len(index) > dims else self._rows
        tensors = [each[members] if each.dim() == dims + 2 else each for each in self.tensors]
        return Repacked(tensors, self.layout, self._format, self._scaling, rows, self._k)

    def _rebuilt(self, *tensors: torch.Tensor) -> Repacked:
        return Repacked(tensors, self.layout, self._format, self._scaling, self._rows, self._k)

    def _plain(self) -> Any:
        packing, rows = packing_named(self.layout, self._format, self._scaling), self._rows
        parts = packing.tensors(self._scaling)
        heights = [height for height, _ in packing.groups.values()] + [
            each.rows or 1 for each in parts.values()
        ]
        first = rows.start - rows.start % math.lcm(*heights)
        data, *others = self._unpacked(packing, parts, range(first, rows.stop))
        matrix = assembled(data, others[0], self._format, self._scaling, *others[1:]) if others else data
        if rows == range(first, rows.stop):
            return matrix
        return matrix[(*[slice(None)] * (data.dim() - 2), slice(rows.start - first, None, rows.step))]

    def _unpacked(self, packing: Packing, parts: dict[str, Part], rows: range) -> list[torch.Tensor]:
        """The plain tensors of some rows, which start at the edge of every group."""
        batch, tensors = self._data.shape[:-2], dict(zip(parts, self.tensors, strict=False))
        for name, part in parts.items():
            if height := packing.groups.get(name, (part.rows,))[0]:
                tensors[name] = tensors[name][..., rows.start // height : -(-rows.stop // height), :]
        packed = {name: tensors[name].flatten(0, -2) for name in packing.groups_of(self._scaling)}
        for name, each in zip(packed, packing.unpack(*packed.values()), strict=True):
            height, width = parts[name].shape((len(rows), self._k))
            tensors[name] = each.unflatten(0, (*batch, -1))[..., :height, :width]
        return list(tensors.values())

    def __reduce__(self) -> tuple[object, ...]:
        return Repacked.of, (self._plain(), self.layout)
