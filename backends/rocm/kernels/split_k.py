"""Up to 128 tokens, with split-K where N is small. csrc_hip/kernels/split_k.hip says how it works."""

import functools
import math
from typing import NamedTuple

from gemmcore import Dim, Launch, Problem, Target
from gemmcore.backends.rocm.kernels import common, costs, rows, splits
from gemmcore.backends.rocm.kernels.common import TILE
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.jit import I32, POINTER, Functions

WAVES = 8
SPLIT_MULTIPLE = 512  # words of K: a cache line for each wave
TOKEN_TILES, ROW_TILES = (1, 2, 4, 8), (1, 2, 4)
MAX_TILES = 16  # of accumulators, in a wave's registers

# What a tile of activations costs to read, in tiles of weights: it comes from L2.
ACTIVATION_COST = 0.3
EFFICIENCY = 0.7  # of the memory's bandwidth


class Config(NamedTuple):
    format: str
    token_tiles: int
    row_tiles: int
    is_split: bool
    """Set by the arguments, so it costs no compilation; but both ways are checked."""
    functions: Functions

    def program(self) -> Program:
        own = {"partials": POINTER, "split_length": I32}
        config = {"kTokenTiles": self.token_tiles, "kRowTiles": self.row_tiles}
        return rows.program("split_k", WAVES, own, self.format, self.functions, **config)


def split_length(problem: Problem, target: Target) -> int:
    """For as many splits as there are CUs to spare. So the partial sums are at most 8 KB for each CU."""
    count = max(1, target.multiprocessors // math.ceil(problem.n / TILE))
    return math.ceil(rows.words(problem) / count / SPLIT_MULTIPLE) * SPLIT_MULTIPLE


def choose_config(problem: Problem, target: Target) -> Config:
    token_tiles = next(tiles for tiles in TOKEN_TILES if problem.m <= tiles * TILE)

    def busiest_cu(row_tiles: int) -> float:
        workgroups = math.ceil(problem.n / (row_tiles * TILE * target.multiprocessors))
        return workgroups * (row_tiles + ACTIVATION_COST * token_tiles)

    return Config(
        format=problem.b.format,
        token_tiles=token_tiles,
        row_tiles=min((tiles for tiles in ROW_TILES if tiles * token_tiles <= MAX_TILES), key=busiest_cu),
        is_split=split_length(problem, target) < rows.words(problem),
        functions=Functions.of(problem),
    )


def build(problem: Problem, target: Target) -> Launch:
    config, length = choose_config(problem, target), split_length(problem, target)
    program, count = config.program(), math.ceil(rows.words(problem) / length)
    start = launcher(program, target, [math.ceil(problem.n / (config.row_tiles * TILE)), count])
    pack = rows.packer(program, problem, target, split_length=length)
    return splits.summed(start, pack, count, problem, target)


estimate = functools.partial(costs.roofline_us, efficiency=EFFICIENCY)

KERNEL = common.kernel(
    "rocm.split_k",
    "Up to 128 tokens on matrix instructions; for a small N, CUs split K and their sums are added in order.",
    priority=50,
    config=choose_config,
    build=build,
    estimate=estimate,
    m=Dim(max=TOKEN_TILES[-1] * TILE),
)
