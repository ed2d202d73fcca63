"""The layouts to which `prepare` repacks weights for the CUDA kernels. docs/formats.md has their formulas."""

import torch

from gemmcore.formats import Packing

Pair = tuple[torch.Tensor, torch.Tensor]

GROUP_ROWS, LINE_K = 16, 128
LARGEST_USUAL_SCALE = 130  # kLargestUsualScale of csrc_cuda/formats/mxfp4.cuh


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
    # The flag lives on the device, as graphs and plans outlive a reload. Every group has a copy.
    return both, (scale <= LARGEST_USUAL_SCALE).all().to(torch.uint8).repeat(groups, 1)


def _from_fragments(both: torch.Tensor, _: torch.Tensor) -> Pair:
    groups = len(both)
    codes, scales = both.unflatten(1, (-1, 1088)).split(1024, 2)
    halves = _exchange_nibbles(codes.unflatten(2, (2, 8, 4, 4, 2, 2)), -2)
    data = torch.stack([half.permute(0, 3, 1, 2, 5, 6, 4) for half in halves], 1)
    scale = scales.unflatten(2, (8, 4, 2)).permute(0, 4, 2, 1, 3)
    return data.reshape(16 * groups, -1), scale.reshape(16 * groups, -1)


FRAGMENTS = Packing(
    "fragments",
    "mxfp4",
    {"data": (GROUP_ROWS, LINE_K), "scale": (GROUP_ROWS, LINE_K)},
    _to_fragments,
    _from_fragments,
    summary="Codes and scales together, in the order of wgmma's registers.",
)
PACKINGS = (FRAGMENTS,)
