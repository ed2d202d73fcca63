"""Weights with a scale for each group along K, such as MXFP4, at any M.

csrc_hip/kernels/group_scaled_split.hip and group_scaled_tiled.hip say how the two kernels work.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Quantized, Target
from gemmcore.backends.rocm import formats
from gemmcore.backends.rocm.formats import FORMATS, SIXTEEN_BIT
from gemmcore.backends.rocm.kernels import common, costs, rows, splits
from gemmcore.backends.rocm.kernels.common import TILE, WAVE_SIZE
from gemmcore.backends.rocm.kernels.epilogue import Epilogue, result_struct
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.formats import named
from gemmcore.jit import I32, I64, POINTER, U32, Functions, Struct
from gemmcore.plugin import by_members

BLOCK = 32  # values of k that a lane takes at a time
TURN = 256  # and that a wave of the split kernel does
MIN_WAVES, MAX_WAVES = 2, 8
TILED_TOKENS, TILED_ROWS, TILED_WAVES = 64, 128, 4
BAND = 8  # tiles along M that take the same weights one after another
MAX_N, MAX_K = 2**26, 2**28  # for 32-bit counts of threads, and of a shuffled row's words
MAX_SPLIT_TOKENS = 2**19  # the grid's z counts their tiles

# What a tile of activations costs, in tiles of weights: it comes from L2, but is four times the size.
ACTIVATION_COST = 1
EFFICIENCY = 0.7  # of the memory's bandwidth
TILED_PASS_COST = 2  # a pass over the weights with the large tile's 64 tokens, in passes with 16

OPERAND = Struct(codes=rows.ROWS, scales=POINTER, scale_row_stride=I64, scale_group_stride=I64, shuffled=I32)


class Operands(NamedTuple):
    """What both kernels' configs start with."""

    a: str
    b: str
    quantizes: bool
    shuffled: bool
    """Set by the arguments, so it costs no compilation; but both ways are checked."""
    functions: Functions

    @classmethod
    def of(cls, problem: Problem) -> "Operands":
        quantizes, shuffled = bool(problem.quantize_a), problem.b.layout == "shuffled"
        return cls(problem.a.format, problem.b.format, quantizes, shuffled, Functions.of(problem))

    def program(self, entry: str, waves: int, own: dict[str, Any], **config: int) -> Program:
        first = Struct(result=result_struct(self.functions), a=OPERAND, b=OPERAND, k=I32, rounding=U32)
        return common.program(
            entry,
            waves * WAVE_SIZE,
            Struct(first, **own),
            self.functions,
            Activations=FORMATS[self.a],
            Weights=FORMATS[self.b],
            kQuantizes=self.quantizes,
            kScaled=True,
            **config,
        )


class SplitConfig(NamedTuple):
    operands: Operands
    row_tiles: int
    waves: int
    is_split: bool
    """These two are set by the arguments, so they cost no compilation; but each is checked apart."""

    def program(self) -> Program:
        own = {"partials": POINTER, "split_length": I32, "waves": I32, "batch_invariant": I32}
        return self.operands.program("group_scaled_split", self.waves, own, kRowTiles=self.row_tiles)


class TiledConfig(NamedTuple):
    operands: Operands
    waves_down: int
    """How many of the waves split the tile along M."""

    def program(self) -> Program:
        tile = {"kTokens": TILED_TOKENS, "kRows": TILED_ROWS, "kBand": BAND}
        waves = {"kWaves": TILED_WAVES, "kWavesDown": self.waves_down}
        return self.operands.program("group_scaled_tiled", TILED_WAVES, {}, **tile, **waves)


def split_length(problem: Problem, target: Target) -> int:
    """For as many splits as there are CUs to spare. So the partial sums are at most 1 KB for each CU."""
    tiles = math.ceil(problem.n / TILE) * math.ceil(splits.model(problem).m / TILE)
    count = max(1, target.multiprocessors // tiles)
    return math.ceil(problem.k / count / (MAX_WAVES * TURN)) * MAX_WAVES * TURN


def split_config(problem: Problem, target: Target) -> SplitConfig:
    def busiest_cu(row_tiles: int) -> float:
        workgroups = math.ceil(problem.n / (row_tiles * TILE)) * math.ceil(problem.m / TILE)
        return math.ceil(workgroups / target.multiprocessors) * (row_tiles + ACTIVATION_COST)

    return SplitConfig(
        operands=Operands.of(problem),
        # Each width costs a compilation, so only the usual activations have a choice.
        row_tiles=min((1, 2, 4), key=busiest_cu) if FORMATS[problem.a.format].decoded else 2,
        waves=MIN_WAVES if problem.k <= MIN_WAVES * TURN else MAX_WAVES,
        is_split=split_length(problem, target) < problem.k,
    )


def tiled_config(problem: Problem, target: Target) -> TiledConfig:
    """The waves split the tile along whichever operand needs converting, or along both."""
    if FORMATS[problem.formats[0]].decoded:
        waves_down = 1
    else:
        only_a = problem.quantize_a and formats.uses_scaled_mfma(problem, target)
        waves_down = TILED_WAVES if only_a else TILED_WAVES // 2
    return TiledConfig(Operands.of(problem), waves_down)


def _large_tiles(problem: Problem) -> int:
    return math.ceil(problem.m / TILED_TOKENS) * math.ceil(problem.n / TILED_ROWS)


def _operand_packer(shuffled: bool) -> Callable[[Any], bytes]:
    pack = OPERAND.packer(shuffled=shuffled)

    def pack_operand(operand: Any) -> bytes:
        scale = operand.scale if isinstance(operand, Quantized) else None
        address, (row, group) = (0, (0, 0)) if scale is None else (scale.data_ptr(), scale.stride())
        return pack(codes=rows.rows(operand), scales=address, scale_row_stride=row, scale_group_stride=group)

    return pack_operand


def _packer(program: Program, problem: Problem, target: Target, **constants: int) -> Callable[..., bytes]:
    rounding = FORMATS[problem.b.format].roundings.get(problem.rounding, 0)
    pack = common.packer(program, k=problem.k, rounding=rounding, **constants)
    result = Epilogue(problem).packer(formats.gain(problem, target))
    a, b = _operand_packer(False), _operand_packer(problem.b.layout == "shuffled")

    def pack_arguments(spec: GemmSpec, out: torch.Tensor, **own: int) -> bytes:
        return pack(result=result(spec, out), a=a(spec.a), b=b(spec.b), **own)

    return pack_arguments


def build_split(problem: Problem, target: Target) -> Launch:
    config, length = split_config(problem, target), split_length(problem, target)
    program, count = config.program(), math.ceil(problem.k / length)
    grid = math.ceil(problem.n / (config.row_tiles * TILE)), count, math.ceil(problem.m / TILE)
    own = {"split_length": length, "waves": config.waves, "batch_invariant": problem.batch_invariant}
    pack = _packer(program, problem, target, **own)
    return splits.summed(launcher(program, target, grid), pack, count, problem, target)


def build_tiled(problem: Problem, target: Target) -> Launch:
    program = tiled_config(problem, target).program()
    start, pack = launcher(program, target, [_large_tiles(problem)]), _packer(program, problem, target)
    return lambda spec, out: start(pack(spec, out), spec, out)


def estimate_split(problem: Problem, target: Target) -> float:
    """It decodes the weights again for each 16 tokens, and split-K keeps the chip full."""
    passes = math.ceil(problem.m / TILE)
    return costs.roofline_us(problem, target, efficiency=EFFICIENCY, weight_passes=passes)


def estimate_tiled(problem: Problem, target: Target) -> float:
    """It makes fewer passes over the weights, but CUs without a tile stay idle."""
    busy = min(1, max(1, _large_tiles(problem)) / target.multiprocessors)
    passes = TILED_PASS_COST * math.ceil(problem.m / TILED_TOKENS) / busy
    return costs.roofline_us(problem, target, efficiency=EFFICIENCY, weight_passes=passes)


def kernels(format: str) -> tuple[Kernel, Kernel]:
    """`rocm.<format>` and `rocm.<format>_tiled`, for a format with a group-scaled policy."""
    clauses: dict[str, Any] = {
        "formats": tuple(
            (a, format, result) for a in ("bf16", "fp16", format) for result in ("bf16", "fp16", "fp32")
        ),
        "n": Dim(max=MAX_N),
        "k": Dim(max=MAX_K, multiple_of=math.lcm(BLOCK, named(format).k_multiple)),
        "b": Access(layouts=("packed", "row", "shuffled")),
        "fp16_sums": False,
        "quantizes": SIXTEEN_BIT,
    }
    split = common.kernel(
        f"rocm.{format}",
        f"{format.upper()} weights in small tiles, whose waves split K; for a small N, CUs split it too.",
        priority=50,
        config=split_config,
        build=functools.partial(by_members, build_split, 0),
        estimate=estimate_split,
        m=Dim(max=MAX_SPLIT_TOKENS),
        batch_dims=None,
        batch_invariant=True,
        **clauses,
    )
    tiled = common.kernel(
        f"rocm.{format}_tiled",
        f"{format.upper()} weights in tiles of 64 × 128, through two buffers in LDS, for many tokens.",
        priority=40,
        config=tiled_config,
        build=build_tiled,
        estimate=estimate_tiled,
        m=Dim(max=common.MAX_SIZE),
        **clauses,
    )
    return split, tiled


MXFP4 = kernels("mxfp4")
