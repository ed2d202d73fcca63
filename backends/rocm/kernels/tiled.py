"""Any sizes and layouts. csrc_hip/kernels/tiled.hip says how it works."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gemmcore import Access, Bound, Dim, GemmSpec, Kernel, Launch, Problem, Ready, Target
from gemmcore.backends.rocm import formats
from gemmcore.backends.rocm.archs import architecture, archs_where
from gemmcore.backends.rocm.kernels import common, costs, fp8, splits
from gemmcore.backends.rocm.kernels.epilogue import MATRIX, Epilogue, matrix, result_struct
from gemmcore.backends.rocm.kernels.quantizer import quantizing
from gemmcore.backends.rocm.runtime import compiler
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.formats import FLOATS, named, stored
from gemmcore.jit import I32, POINTER, U32, U64, Array, Functions, Struct
from gemmcore.plugin import LAYOUTS, by_members, consumers, first_tile_row, own_or_fp32


class Tile(NamedTuple):
    tokens: int
    rows: int


LARGE, SMALL = Tile(128, 128), Tile(32, 64)
THREADS = 256
STAGE_BYTES = 128  # of each row
BAND = 8  # tiles along M that take the same weights one after another
MIN_SPLIT_STAGES = 8  # fewer save less than the second launch costs
MAX_LARGE_OPERAND_TENSORS = 3  # of fused operands, whose loads in flight need the large tile's registers
SIMDS, MAX_WAVES_PER_SIMD = 4, 8  # of a CU
TICKS_PER_S = 10**8  # of the steady counter
EFFICIENCY = 0.6  # of the memory's bandwidth

READY = Struct(flags=POINTER, timeout=U64, chunk_rows=I32)
BATCHED_ORDER = Struct(each=Struct(m=I32, n=I32, band=U32, rotation=U32), members=U32)
_NOT_STREAMED, _pack_ready = bytes(READY.size), READY.packer()


class Config(NamedTuple):
    format: str
    scaled: bool
    tile: Tile
    shuffled: bool
    functions: Functions
    transposed: tuple[bool, bool]
    is_split: bool
    """These two are set by the arguments, so they cost no compilation; but each way is checked apart."""

    def program(self) -> Program:
        _, a, b = (Array(MATRIX, max(1, count)) for count in self.functions.counts())
        operands = Struct(result=result_struct(self.functions), a=a, b=b, ready=READY, partials=POINTER)
        return common.program(
            "tiled",
            THREADS,
            Struct(operands, order=BATCHED_ORDER, pieces=U32, splits=U32, workgroups=U32, k=I32),
            self.functions,
            Format=formats.FORMATS[self.format],
            kScaled=self.scaled,
            kThreads=THREADS,
            kTokens=self.tile.tokens,
            kRows=self.tile.rows,
            kShuffled=self.shuffled,
        )


def _tiles(problem: Problem, tile: Tile) -> int:
    members = max((1, *problem.batch[-1:]))
    return members * math.ceil(problem.m / tile.tokens) * math.ceil(problem.n / tile.rows)


def _tile(problem: Problem, target: Target) -> Tile:
    """The large one where it is more than half full and fills half the chip, if registers allow."""
    half_full = 2 * problem.m > LARGE.tokens and 2 * problem.n > LARGE.rows
    fills = 2 * _tiles(problem, LARGE) >= target.multiprocessors
    fits = sum(Functions.of(problem).counts()[1:]) <= MAX_LARGE_OPERAND_TENSORS
    return LARGE if half_full and fills and fits else SMALL


def split_count(problem: Problem, target: Target) -> int:
    """Unless forced, as many as there are CUs to spare. So the partial sums are at most 8 KB for each CU."""
    stages = problem.k * named(problem.b.format).bits // (8 * STAGE_BYTES)
    spare = 1 if problem.ready_rows else target.multiprocessors // _tiles(splits.model(problem), SMALL)
    return problem.split_k or max(1, min(spare, stages // MIN_SPLIT_STAGES))


def choose_config(problem: Problem, target: Target) -> Config:
    return Config(
        format=problem.b.format,
        scaled=problem.b.format not in FLOATS and problem.out.format in FLOATS,
        tile=_tile(problem, target),
        shuffled=problem.b.layout == "shuffled",
        functions=Functions.of(problem),
        transposed=(problem.a.layout == "column", problem.b.layout == "column"),
        is_split=split_count(problem, target) > 1,
    )


def _occupancy(program: Program, target: Target) -> int:
    """The workgroups that fit one CU, by the registers and the LDS that the compiler has used."""
    facts, row = (
        compiler.metadata(compiler.assembly(program, target.arch), program.entry),
        architecture(target),
    )
    granules = math.ceil(compiler.number(facts, "vgpr_count") / row.registers.granule)
    waves = SIMDS * min(MAX_WAVES_PER_SIMD, row.registers.total // row.registers.granule // granules)
    by_lds = target.shared_memory // compiler.number(facts, "group_segment_fixed_size")
    return max(1, min(waves * row.wave_size // THREADS, by_lds))


def workgroups(problem: Problem, target: Target) -> int:
    config, cus = choose_config(problem, target), target.multiprocessors
    # For streamed input one to a CU, or the dispatcher might not leave whole CUs free for the producer.
    room = consumers(cus) if problem.ready_rows else cus * _occupancy(config.program(), target)
    return min(split_count(problem, target) * _tiles(problem, config.tile), room)


def build(problem: Problem, target: Target) -> Launch:
    config, grid = choose_config(problem, target), workgroups(problem, target)
    start, pack = launcher(config.program(), target, [grid]), _packer(config, grid, problem, target)
    return quantizing(
        splits.summed(start, pack, split_count(problem, target), problem, target), problem, target
    )


def _packer(config: Config, grid: int, problem: Problem, target: Target) -> Callable[..., bytes]:
    tokens, count = config.tile.tokens, split_count(problem, target)
    band = max(1, min(BAND, problem.ready_rows // tokens)) if problem.ready_rows else BAND  # within a chunk
    pack = common.packer(
        config.program(),
        order={"each": {"m": problem.m, "n": problem.n, "band": band}, "members": math.prod(problem.batch)},
        pieces=count * _tiles(problem, config.tile),
        splits=count,
        workgroups=grid,
        k=problem.k,
    )
    result = Epilogue(problem).packer(formats.gain(problem, target))

    def pack_arguments(spec: GemmSpec, out: torch.Tensor, partials: int) -> bytes:
        ready = spec.ready
        return pack(
            result=result(spec, out),
            a=_operand(spec.a),
            b=_operand(spec.b),
            ready=_ready(ready) if ready else _NOT_STREAMED,
            partials=partials,
            order__each__rotation=first_tile_row(ready, tokens) if ready else 0,
        )

    return pack_arguments


def _operand(operand: Any) -> list[bytes]:
    return list(map(matrix, operand.tensors)) if isinstance(operand, Bound) else [matrix(stored(operand))]


def _ready(ready: Ready) -> bytes:
    timeout = int(ready.timeout_s * TICKS_PER_S)
    return _pack_ready(flags=ready.flags.data_ptr(), timeout=timeout, chunk_rows=ready.rows)


def _kernel(name: str, summary: str, **clauses: Any) -> Kernel:
    usual: dict[str, Any] = {
        **dict.fromkeys("mnk", Dim(max=common.MAX_SIZE)),
        **dict.fromkeys("ab", Access.any()),
        **dict.fromkeys(("a_scales", "b_scales"), ("tensor", "row")),
        "batch_dims": None,
        "split_k": Dim(),
        "batch_invariant": True,
    }
    return common.kernel(
        name,
        summary,
        priority=30,
        config=choose_config,
        build=functools.partial(by_members, build, 1),
        estimate=functools.partial(costs.roofline_us, efficiency=EFFICIENCY),
        **usual | clauses,
    )


_DENSE = {
    "formats": (*own_or_fp32(*formats.SIXTEEN_BIT), *(("int8", "int8", each) for each in ("int32", *FLOATS))),
    "fused_operands": True,
    "ready": True,
}
MFMA = _kernel(
    "rocm.tiled",
    "Any sizes and layouts: persistent workgroups, stages in swizzled LDS, and MFMA.",
    b=Access(layouts=(*LAYOUTS, "shuffled"), alignment=1),
    **_DENSE,
)
WMMA = _kernel(
    "rocm.tiled_wmma",
    "rocm.tiled on RDNA3, with WMMA in waves of 32.",
    archs=archs_where(lambda row: not row.mfma),
    **_DENSE,
)
E4M3 = _kernel("rocm.tiled_fp8", "rocm.tiled for FP8.", **fp8.clauses("fp8_e4m3"))
FNUZ = _kernel("rocm.tiled_fnuz", "rocm.tiled for gfx942's own FP8 (fnuz).", **fp8.clauses("fp8_e4m3fnuz"))
