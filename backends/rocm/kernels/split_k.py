"""Up to 128 rows of `a`, with K split across CUs where N is small. csrc_hip/split_k.hip says how it works."""

import math
from typing import NamedTuple

from gemmcore import Launch, Problem, Target
from gemmcore.backends.rocm.kernels import gemm, shards
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.jit.functions import Functions

WAVES = 8
TILE = 16
SHARD_MULTIPLE = 512  # one step for each wave
MAX_TILES = 16  # of sums, in a wave's registers

# What a tile of activations costs to read, in tiles of weights: it comes from L2.
ACTIVATION_COST = 0.3


class Config(NamedTuple):
    format: str
    token_tiles: int
    row_tiles: int
    sharded: bool
    """Set by the arguments, so it costs no compilation; but both ways are checked."""
    functions: Functions

    def program(self) -> Program:
        constants = {"kTokenTiles": self.token_tiles, "kRowTiles": self.row_tiles}
        return gemm.program("split_k", WAVES, f"{gemm.ROWS} Pi", self.format, self.functions, **constants)


def shard_length(problem: Problem, target: Target) -> int:
    """As many shards as there are CUs to spare. So the partial sums are at most 8 KB for each CU."""
    count = max(1, target.multiprocessors // math.ceil(problem.n / TILE))
    return math.ceil(gemm.length(problem) / count / SHARD_MULTIPLE) * SHARD_MULTIPLE


def choose_config(problem: Problem, target: Target) -> Config:
    token_tiles = next(tiles for tiles in (1, 2, 4, 8) if problem.m <= tiles * TILE)

    def busiest_cu(row_tiles: int) -> float:
        workgroups = math.ceil(problem.n / (row_tiles * TILE * target.multiprocessors))
        return workgroups * (row_tiles + ACTIVATION_COST * token_tiles)

    row_tiles = min((tiles for tiles in (1, 2, 4) if tiles * token_tiles <= MAX_TILES), key=busiest_cu)
    return Config(
        problem.b.format,
        token_tiles,
        row_tiles,
        shard_length(problem, target) < gemm.length(problem),
        Functions.of(problem),
    )


def build(problem: Problem, target: Target) -> Launch:
    config, shard = choose_config(problem, target), shard_length(problem, target)
    grid = math.ceil(problem.n / (config.row_tiles * TILE)), math.ceil(gemm.length(problem) / shard)
    multiply, common = launcher(config.program(), target, grid), gemm.arguments(problem, target)
    return shards.summed(
        lambda spec, out, partials: multiply(*common(spec, out), partials, shard), grid[1], problem, target
    )


KERNEL = gemm.kernel(
    "rocm.split_k",
    128,
    50,
    "Up to 128 tokens on matrix instructions; for a small N, CUs split K and their sums are added in order.",
    choose_config,
    build,
)
