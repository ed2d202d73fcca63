"""The arguments of the tile schedulers of csrc_cuda/schedule/, which the Hopper and tiled kernels share."""

import math
from collections.abc import Callable
from typing import NamedTuple

from gemmcore import Ready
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

    @property
    def grid(self) -> Extent:
        """The tiles of one member."""
        return Extent(*(math.ceil(whole / part) for whole, part in zip(self.result, self.tile, strict=True)))

    @property
    def tiles(self) -> int:
        return self.members * math.prod(self.grid)

    def dense(self) -> dict[str, int]:
        """The arguments of `DENSE`."""
        grid = self.grid
        band = min(grid.rows, max(1, self.band_rows // self.tile.rows))
        return {**self.result._asdict(), "tile_rows": grid.rows, "tile_columns": grid.columns, "band": band}

    def batched(self) -> dict[str, object]:
        """The arguments of `BATCHED`."""
        return {"member": self.dense(), "tiles": self.tiles}

    def streamed(self) -> Callable[[Ready], bytes]:
        """A function that packs the arguments of `STREAMED`, for each call."""
        pack, tile_rows = STREAMED.arguments.packer(gemm=self.dense()), self.tile.rows
        return lambda ready: pack(
            flags=ready.flags.data_ptr(),
            timeout_ns=int(ready.timeout_s * 1e9),
            chunk_rows=ready.rows,
            first_tile_row=first_tile_row(ready, tile_rows),
        )
