"""The rows of a grouped GEMM's groups, by torch's operations on the device: nothing waits for the host."""

from typing import NamedTuple

import torch


def group_ends(offsets: torch.Tensor, m: int) -> torch.Tensor:
    """A spec's offsets as int64, made safe: they never fall, and stay within the M rows."""
    return offsets.long().clamp(0, m).cummax(0).values


class GroupTiles(NamedTuple):
    """Groups of any sizes as a batch of equal tiles, at most twice as many, whose number the host knows."""

    groups: torch.Tensor
    """The group of each tile, in rising order."""
    rows: torch.Tensor
    """[tiles, rows of a tile]: indices into the M rows, or M where a tile is padded."""


def group_tiles(offsets: torch.Tensor, m: int) -> GroupTiles:
    """Cuts each group into tiles of the average group's height."""
    count, ends = len(offsets), group_ends(offsets, m)
    height = max(1, -(-m // count))
    sizes = ends.diff(prepend=ends.new_zeros(1))
    tiles_of = (sizes + height - 1) // height
    tile_ends = tiles_of.cumsum(0)
    tiles = torch.arange(min(m, (m + count * (height - 1)) // height), device=ends.device)
    groups = torch.searchsorted(tile_ends, tiles, right=True).clamp(max=count - 1)
    first = (ends - sizes)[groups] + (tiles - (tile_ends - tiles_of)[groups]) * height
    rows = first.unsqueeze(1) + torch.arange(height, device=ends.device)
    return GroupTiles(groups, rows.masked_fill(rows >= ends[groups].unsqueeze(1), m))
