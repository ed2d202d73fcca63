"""MXFP4 weights, at any M. csrc_hip/mxfp4_split.hip and mxfp4_tiled.hip say how they work."""

import functools
import math
from typing import NamedTuple

from gemmcore import Access, Dim, Launch, Problem, Quantized, Target
from gemmcore.backends.rocm.kernels import gemm, shards
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Argument, Program
from gemmcore.formats.mxfp4 import ROUNDING_CARRY
from gemmcore.formats._names import MX_BLOCK
from gemmcore.formats._quantized import Matrix
from gemmcore.jit.functions import Functions
from gemmcore.plugin import by_members

PARAMETERS = "{Pq Pqq i} {Pq Pqq i} iI"
TILE = 16
STEP = 256  # values of k that a wave takes at a time
MAX_WAVES = 8
LARGE_TILE = (64, 128)
# What a tile of activations costs, in tiles of weights: it comes from L2, but is four times the size.
ACTIVATION_COST = 1


class SplitConfig(NamedTuple):
    format: str
    quantizes: bool
    row_tiles: int
    waves: int
    shuffled: bool
    sharded: bool
    """These three are set by the arguments, so they cost no compilation; but each is checked apart."""
    functions: Functions

    def program(self) -> Program:
        constants = {"kScaled": True, "kQuantizes": self.quantizes, "kRowTiles": self.row_tiles}
        return gemm.program(
            "mxfp4_split", self.waves, f"{PARAMETERS} iiPi", self.format, self.functions, **constants
        )


class TiledConfig(NamedTuple):
    format: str
    quantizes: bool
    waves_down: int
    shuffled: bool
    functions: Functions

    def program(self) -> Program:
        constants = {"kScaled": True, "kQuantizes": self.quantizes, "kWavesDown": self.waves_down}
        return gemm.program("mxfp4_tiled", 4, PARAMETERS, self.format, self.functions, **constants)


def shard_length(problem: Problem, target: Target) -> int:
    """As many shards as there are CUs to spare, so the partial sums are at most 1 KB for each CU."""
    tiles = math.ceil(problem.n / TILE) * math.ceil(shards.model(problem).m / TILE)
    count = max(1, target.multiprocessors // tiles)
    return math.ceil(problem.k / count / (MAX_WAVES * STEP)) * MAX_WAVES * STEP


def split_config(problem: Problem, target: Target) -> SplitConfig:
    shard = shard_length(problem, target)

    def busiest_cu(row_tiles: int) -> float:
        workgroups = math.ceil(problem.n / (row_tiles * TILE)) * math.ceil(problem.m / TILE)
        return math.ceil(workgroups / target.multiprocessors) * (row_tiles + ACTIVATION_COST)

    # Each width costs a compilation, so only the usual activations have a choice.
    row_tiles = min((1, 2, 4), key=busiest_cu) if problem.a.format == "bf16" else 2
    waves = 2 if problem.k <= 2 * STEP else MAX_WAVES
    shuffled = problem.b.layout == "shuffled"
    return SplitConfig(
        problem.a.format,
        bool(problem.quantize_a),
        row_tiles,
        waves,
        shuffled,
        shard < problem.k,
        Functions.of(problem),
    )


def tiled_config(problem: Problem, target: Target) -> TiledConfig:
    """Only bf16 activations need no converting, and weights need none where the hardware has FP4."""
    if problem.formats[0] == "bf16":
        waves_down = 1
    else:
        waves_down = 4 if problem.quantize_a and target.arch == "gfx950" else 2
    return TiledConfig(
        problem.a.format,
        bool(problem.quantize_a),
        waves_down,
        problem.b.layout == "shuffled",
        Functions.of(problem),
    )


def large_tiles(problem: Problem) -> int:
    return math.ceil(problem.m / LARGE_TILE[0]) * math.ceil(problem.n / LARGE_TILE[1])


def fills_large_tiles(problem: Problem, target: Target) -> bool:
    return problem.m > LARGE_TILE[0] // 2 and 2 * large_tiles(problem) >= target.multiprocessors


def _arguments(problem: Problem, target: Target) -> gemm.Arguments:
    result, shuffled = gemm.result(problem, target), problem.b.layout == "shuffled"
    last = problem.k, ROUNDING_CARRY[problem.rounding]

    def blocks(matrix: Matrix) -> tuple[Argument, ...]:
        scales: tuple[Argument, ...] = (
            (matrix.scale, *matrix.scale.stride()) if isinstance(matrix, Quantized) else (None, 0, 0)
        )
        return *gemm.rows(matrix), *scales

    return lambda spec, out: (*result(spec, out), *blocks(spec.a), False, *blocks(spec.b), shuffled, *last)


def build_split(problem: Problem, target: Target) -> Launch:
    config, shard, common = (
        split_config(problem, target),
        shard_length(problem, target),
        _arguments(problem, target),
    )
    grid = (
        math.ceil(problem.n / (config.row_tiles * TILE)),
        math.ceil(problem.k / shard),
        math.ceil(problem.m / TILE),
    )
    start, own = launcher(config.program(), target, grid), (config.waves, problem.batch_invariant)
    return shards.summed(
        lambda spec, out, partials: start(*common(spec, out), *own, partials, shard),
        grid[1],
        problem,
        target,
    )


def build_tiled(problem: Problem, target: Target) -> Launch:
    start = launcher(tiled_config(problem, target).program(), target, [large_tiles(problem)])
    common = _arguments(problem, target)
    return lambda spec, out: start(*common(spec, out))


_kernel = functools.partial(
    gemm.kernel,
    formats=tuple(
        (a, "mxfp4", result) for a in ("bf16", "fp16", "mxfp4") for result in ("bf16", "fp16", "fp32")
    ),
    n=Dim(max=2**26),
    k=Dim(max=2**28, multiple_of=MX_BLOCK),
    b=Access(layouts=("packed", "row", "shuffled")),
    fp16_sums=False,
    quantizes=("fp16", "bf16"),
)
SPLIT = _kernel(
    "rocm.mxfp4",
    2**19,
    50,
    "MXFP4 weights in small tiles, whose waves split K; for a small N, CUs split it too.",
    split_config,
    functools.partial(by_members, build_split, 0),
    batch_dims=None,
    batch_invariant=True,
)
TILED = _kernel(
    "rocm.mxfp4_tiled",
    2**29,
    40,
    "MXFP4 weights in tiles of 64 × 128, through two buffers in LDS. Chosen where those fill half the chip.",
    tiled_config,
    build_tiled,
)
