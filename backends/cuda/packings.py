"""The layout to which `prepare` repacks weights for the CUDA kernels. docs/formats.md has its formula."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from gemmcore.backends.cuda.kernels.scheme import DeviceFormat, device_format
from gemmcore.formats import Packing, Part, named

FRAGMENTS = "fragments"
GROUP_ROWS, LINE_K = 16, 128
PIECE_CODE_BYTES = 1024


class UsualScales(NamedTuple):
    """The scale bytes for which a decoder's shortcut is exact. With codes of zero, any lower one is too."""

    lowest: int
    highest: int


# For bf16 and for fp16, as csrc_cuda/formats/microscaled.cuh and nvfp4.cuh have them.
USUAL_SCALES = {
    "mxfp4": (UsualScales(0, 130), UsualScales(104, 128)),
    "mxfp8": (UsualScales(3, 134), UsualScales(105, 127)),
    "nvfp4": (UsualScales(0x08, 0x7E),) * 2,
}
_MAGNITUDE_BITS = {4: 0x77, 8: 0x7F}  # of a byte of codes
_E4M3_NAN = 0x7F


def piece_k(row: DeviceFormat) -> int:
    return int(PIECE_CODE_BYTES / GROUP_ROWS / row.bytes)


def piece_bytes(row: DeviceFormat) -> int:
    """With the scales and zero points. A group that is longer than a piece has a copy of them in each."""
    return PIECE_CODE_BYTES + GROUP_ROWS * max(1, piece_k(row) // row.group) * row.scale_bytes


def line_bytes(row: DeviceFormat) -> int:
    """Of one group of rows."""
    return LINE_K // piece_k(row) * piece_bytes(row)


def _exchange_nibbles(pairs: torch.Tensor, dim: int) -> list[torch.Tensor]:
    first, second = pairs.unbind(dim)
    return [first & 15 | second << 4, first >> 4 | second & 240]


def _pack_codes(data: torch.Tensor, bits: int) -> torch.Tensor:
    """Rows are (half, quad). A piece's bytes of one row are (vector, word, half of a step, place) for four
    bits, and (vector, step, half of a step, place, byte) for eight."""
    groups = len(data) // GROUP_ROWS
    if bits == 8:
        return data.view(groups, 2, 8, -1, 2, 4, 4, 2).permute(0, 3, 4, 2, 6, 5, 1, 7).flatten(2)
    halves = _exchange_nibbles(data.view(groups, 2, 8, -1, 2, 4, 2, 4), 1)
    return torch.stack([half.permute(0, 2, 3, 1, 6, 4, 5) for half in halves], -2).flatten(2)


def _unpack_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 8:
        data: torch.Tensor = codes.unflatten(2, (2, 8, 4, 4, 2, 2)).permute(0, 6, 3, 1, 2, 5, 4, 7)
    else:
        halves = _exchange_nibbles(codes.unflatten(2, (2, 8, 4, 4, 2, 2)), -2)
        data = torch.stack([half.permute(0, 3, 1, 2, 5, 6, 4) for half in halves], 1)
    return data.reshape(GROUP_ROWS * len(codes), -1)


class _Fragments(NamedTuple):
    """The packing of one format and scaling."""

    name: str
    row: DeviceFormat
    parts: tuple[Part, ...]
    """Those that go into the pieces: the scales, and any zero points."""

    @property
    def in_piece(self) -> int:
        """The values of each part that a row has in a piece."""
        return max(1, piece_k(self.row) // self.row.group)

    def pack(self, data: torch.Tensor, *parts: torch.Tensor) -> list[torch.Tensor]:
        data = data.view(torch.uint8)
        sections = [_pack_codes(data, named(self.name).bits)]
        groups, pieces = sections[0].shape[:2]
        for part in parts:
            values = part.view(torch.uint8).view(groups, 2, 8, -1, part.itemsize)
            values = values.repeat_interleave(pieces * self.in_piece // values.shape[3], 3)
            sections.append(values.unflatten(3, (pieces, -1)).permute(0, 3, 2, 4, 1, 5).flatten(2))
        # The flags live on the device, as graphs and plans outlive a reload. Every group has a copy.
        flags = self._usual_flags(data, parts[0]).repeat(groups, 1)
        return [torch.cat(sections, 2).flatten(1), flags, *[data.new_empty((groups, 0))] * (len(parts) - 1)]

    def unpack(self, packed: torch.Tensor, *_: torch.Tensor) -> list[torch.Tensor]:
        own, sizes = (
            named(self.name),
            [GROUP_ROWS * self.in_piece * each.dtype.itemsize for each in self.parts],
        )
        codes, *sections = packed.unflatten(1, (-1, piece_bytes(self.row))).split(
            [PIECE_CODE_BYTES, *sizes], 2
        )
        tensors = [_unpack_codes(codes, own.bits).view(own.dtype)]
        for part, section in zip(self.parts, sections, strict=True):
            values = section.unflatten(2, (8, self.in_piece, 2, -1)).permute(0, 4, 2, 1, 3, 5)
            copies = max(1, self.row.group // piece_k(self.row))
            tensors.append(values.reshape(len(tensors[0]), -1).contiguous().view(part.dtype)[:, ::copies])
        return tensors

    def _usual_flags(self, data: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        if self.name not in USUAL_SCALES:
            return data.new_empty(0)
        bits, scale = named(self.name).bits, scale.view(torch.uint8)
        largest = (data & _MAGNITUDE_BITS[bits]).unflatten(1, (scale.shape[1], -1)).amax(2)
        is_number = largest != _E4M3_NAN
        usual = (
            ((scale >= low) | (largest == 0)) & (scale <= high) & is_number
            for low, high in USUAL_SCALES[self.name]
        )
        return torch.stack([each.all() for each in usual]).to(torch.uint8)


def _packings(name: str) -> Iterator[Packing]:
    alike: dict[_Fragments, list[str | None]] = {}
    for scaling, parts in named(name).scalings.items():
        row, inside = (
            device_format(name, scaling),
            tuple(each for each in parts if each.name in ("scale", "zero")),
        )
        # A row's one scale is copied into every piece, which in fp32 would take too much room.
        if row and row.group and (parts[0].k or parts[0].dtype != torch.float32):
            alike.setdefault(_Fragments(name, row, inside), []).append(scaling)
    for each, scalings in alike.items():
        groups = dict.fromkeys(["data", *(part.name for part in each.parts)], (GROUP_ROWS, LINE_K))
        summary = "Codes and scales together, in the order of the tensor cores' registers."
        yield Packing(
            FRAGMENTS, name, groups, each.pack, each.unpack, scalings=tuple(scalings), summary=summary
        )


PACKINGS = tuple(each for name in ("mxfp4", "mxfp8", "nvfp4", "int4", "int8") for each in _packings(name))
