"""The arguments of the tile schedulers of csrc_cuda/schedule/, which the Hopper and tiled kernels share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gemmcore import GemmSpec, MoeSpec, Problem
from gemmcore.jit import I32, POINTER, U32, U64, Struct
from gemmcore.plugin import first_tile_row

MAX_SIZE = 2**29
"""Of M, N and K. Indices within a dimension are 32-bit; offsets are 64-bit."""
BAND_ROWS = 2048
"""Of a band of tiles: about the side of the square that the GPU works on at one time, and L2 holds."""


class Scheduler(NamedTuple):
    """A policy of csrc_cuda/schedule/scheduler.cuh."""

    type: str
    arguments: Struct


DENSE = Scheduler("DenseScheduler", Struct(rows=I32, columns=I32, tile_rows=U32, tile_columns=U32, band=U32))
BATCHED = Scheduler("BatchedScheduler", Struct(member=DENSE.arguments, tiles=U32))
STREAMED = Scheduler(
    "StreamedScheduler",
    Struct(gemm=DENSE.arguments, flags=POINTER, timeout_ns=U64, chunk_rows=U32, first_tile_row=U32),
)

MAX_GROUPS = 1024
GROUP_TABLE_BYTES = 2 * 4 * (MAX_GROUPS + 1)
GROUPS = Struct(ends=POINTER, count=I32, tokens=I32)
_GROUPED = Struct(groups=GROUPS, n=I32, tile_tokens=U32, n_tiles=U32, band=U32, zeroed_columns=I32)


def grouped(swapped: bool) -> Scheduler:
    """With `swapped`, the tokens are the kernel's columns."""
    return Scheduler(f"GroupedScheduler<{swapped:d}>", _GROUPED)


class Extent(NamedTuple):
    """The size of a result, or of a tile."""

    rows: int
    columns: int


class Tiling(NamedTuple):
    """A batch of results, cut into tiles."""

    result: Extent
    tile: Extent
    members: int = 1
    band_rows: int = BAND_ROWS
    groups: int = 0
    """Into which the tokens are cut, if the device knows where those end."""
    swapped: bool = False
    """Whether the tokens are the columns."""
    outputs: int = 0
    """How far along N the tiles reach, if not over the whole result."""

    @classmethod
    def of(cls, problem: Problem, tile: Extent, sides: int, swapped: bool = False) -> "Tiling":
        """Where a tile has two sides along N, the scheduler knows only of the first."""
        m, n = problem.m, problem.n // sides
        if swapped:
            result, tile = Extent(n, m), Extent(tile.rows // sides, tile.columns)
        else:
            result, tile = Extent(m, n), Extent(tile.rows, tile.columns // sides)
        band_rows = min(
            BAND_ROWS, problem.ready_rows or BAND_ROWS
        )  # it needs no more than one streamed chunk
        return cls(result, tile, math.prod(problem.batch), band_rows, problem.groups or 0, swapped)

    @property
    def grid(self) -> Extent:
        """The tiles of one member."""
        along_n = "rows" if self.swapped else "columns"
        covered = self.result._replace(**{along_n: self.outputs}) if self.outputs else self.result
        return Extent(*(math.ceil(whole / part) for whole, part in zip(covered, self.tile, strict=True)))

    @property
    def tiles(self) -> int:
        """With groups, the most that there can be."""
        if not self.groups:
            return self.members * math.prod(self.grid)
        tokens, tile = self.result[self.swapped], self.tile[self.swapped]
        return min(tokens, (tokens + self.groups * (tile - 1)) // tile) * self.grid[not self.swapped]

    def packer(self, problem: Problem) -> Callable[[GemmSpec], bytes]:
        """A function that packs the scheduler's arguments for each call."""
        if self.groups:
            return self._grouped(problem.out_n)
        if problem.ready_rows:
            return self._streamed()
        batched = BATCHED.arguments.pack(member=self._dense(), tiles=self.tiles)
        return lambda spec: batched

    def _dense(self) -> dict[str, int]:
        grid = self.grid
        band = min(grid.rows, max(1, self.band_rows // self.tile.rows))
        return {**self.result._asdict(), "tile_rows": grid.rows, "tile_columns": grid.columns, "band": band}

    def _streamed(self) -> Callable[[Any], bytes]:
        pack, tile_rows = STREAMED.arguments.packer(gemm=self._dense()), self.tile.rows
        return lambda spec: pack(
            flags=spec.ready.flags.data_ptr(),
            timeout_ns=int(spec.ready.timeout_s * 1e9),
            chunk_rows=spec.ready.rows,
            first_tile_row=first_tile_row(spec.ready, tile_rows),
        )

    def _grouped(self, columns: int) -> Callable[[Any], bytes]:
        tokens, outputs = int(self.swapped), int(not self.swapped)
        pack = _GROUPED.packer(
            groups={"count": self.groups, "tokens": self.result[tokens]},
            n=self.result[outputs],
            tile_tokens=self.tile[tokens],
            n_tiles=self.grid[outputs],
            band=self._dense()["band"],
        )
        return lambda spec: pack(
            groups__ends=spec.offsets.data_ptr(), zeroed_columns=0 if isinstance(spec, MoeSpec) else columns
        )
