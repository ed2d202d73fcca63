"""Many tokens, in any formats, sizes and layouts. csrc_hip/kernels/tiled.hip says how it works."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gemmcore import Bound, GemmSpec, Launch, Problem, Ready, Target
from gemmcore.backends.rocm import formats
from gemmcore.backends.rocm.archs import architecture
from gemmcore.backends.rocm.kernels import common, costs, finish, operands, prologue, tokens
from gemmcore.backends.rocm.kernels.epilogue import MATRIX, Epilogue, matrix, result_struct, run_format
from gemmcore.backends.rocm.kernels.operands import STORED, Product
from gemmcore.backends.rocm.kernels.prologue import Prologue
from gemmcore.backends.rocm.runtime import compiler
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.formats import named, stored
from gemmcore.jit import I32, POINTER, U32, U64, Array, Functions, Struct
from gemmcore.plugin import consumers


class Tile(NamedTuple):
    tokens: int
    rows: int
    efficiency: costs.Efficiency


SMALL, LARGE = Tile(32, 64, costs.Efficiency(0.6, 0.15)), Tile(128, 128, costs.Efficiency(0.6, 0.3))
TALL = LARGE._replace(tokens=256)  # spreads the decoding of the weights over twice the tokens
SMALL_WAVES, WAVES_ACROSS = 4, 2
WAVE_SUMS = 64  # accumulators of a lane, in the larger tiles
STAGE_BITS = 1024  # of each row, once it is decoded
BAND = 8  # tiles along M that take the same weights one after another
MIN_SPLIT_STAGES = 8  # fewer save less than the second launch costs
MAX_LARGE_OPERAND_TENSORS = 3  # of fused operands, whose loads in flight need the large tile's registers
WAVE_ROWS = LARGE.rows // WAVES_ACROSS
SIMDS, MAX_WAVES_PER_SIMD = 4, 8  # of a CU

READY = Struct(flags=POINTER, timeout=U64, chunk_rows=I32)
_NOT_STREAMED, _pack_ready = bytes(READY.size), READY.packer()


class Config(NamedTuple):
    product: Product
    tile: Tile
    waves: int
    wave_size: int
    aligned: bool
    """Whether both operands go by buffer loads. Otherwise the kernel finds the best way for each."""
    out: str | None
    """The result's policy, if it is stored in runs."""
    whole: bool
    """Whether K is whole stages, so that no load needs a check."""
    rows_per_scale: int
    prologue: Prologue | None
    transposed: tuple[bool, bool]
    is_split: bool
    """These two are set by the arguments, so they cost no compilation; but each way is checked apart."""

    def program(self) -> Program:
        product = self.product
        _, a, b = (
            STORED if self.aligned else Array(MATRIX, max(1, each)) for each in product.functions.counts()
        )
        counts = dict.fromkeys(("members", "tiles_across", "band", "splits", "workgroups"), U32)
        arguments = Struct(
            result=result_struct(product.functions),
            a=a,
            b=STORED if product.b.shuffled else b,
            tokens=tokens.struct(product.grouped),
            ready=READY,
            partials=POINTER,
            **counts,
            k=I32,
            always_widens=I32,
        )
        return common.program(
            "tiled",
            self.waves * self.wave_size,
            arguments,
            product.functions,
            **product.config(),
            Out=self.out or "AnyResult",
            kDepth=STAGE_BITS // product.kind.bits,
            kTokens=self.tile.tokens,
            kRows=self.tile.rows,
            kWavesDown=self.waves // WAVES_ACROSS,
            kWavesAcross=WAVES_ACROSS,
            kAligned=self.aligned,
            kWhole=self.whole,
            kRowsPerScale=self.rows_per_scale,
        )


def _expected_tiles(problem: Problem, tile: Tile) -> int:
    """Those of one launch that are not empty."""
    count, m = costs.tokens_per_weight(problem)
    members = max((1, *problem.batch[-1:])) if problem.batch else count
    return members * math.ceil(m / tile.tokens) * math.ceil(problem.n / tile.rows)


def _may_be_tall(problem: Problem, target: Target) -> bool:
    """Where weights are decoded. Beside the fp32 path for tiny values, scales leave no registers over."""
    of_a, of_b = map(formats.group_scale, (problem.multiplied_a, problem.b))
    if of_b and architecture(target).mfma_flushes and (problem.groups or problem.epilogue):
        return False
    return bool(of_a or of_b) or named(problem.b.format).bits != formats.kind_of(problem, target).bits


def _tile(problem: Problem, target: Target) -> Tile:
    """The largest that is more than half full and fills half the chip, if registers allow."""

    def suits(tile: Tile) -> bool:
        half_full = 2 * costs.tokens_per_weight(problem)[1] > tile.tokens and 2 * problem.n > tile.rows
        return half_full and 2 * _expected_tiles(problem, tile) >= target.multiprocessors

    larger = (TALL, LARGE) if _may_be_tall(problem, target) else (LARGE,)
    fits = sum(Functions.of(problem).counts()[1:]) <= MAX_LARGE_OPERAND_TENSORS
    return next(filter(suits, larger), SMALL) if fits else SMALL


def _waves(problem: Problem, tile: Tile, target: Target) -> int:
    """Where scales leave LDS no room for a second workgroup, one has the two waves for each SIMD."""
    if tile == SMALL:
        return SMALL_WAVES
    has_scales = any(map(formats.group_scale, (problem.a, problem.b)))
    is_alone = has_scales and 2 * (tile.tokens + tile.rows) * STAGE_BITS // 8 >= target.shared_memory
    sums = WAVE_SUMS // 2 if tile == LARGE and _is_short_of_registers(problem, target) else WAVE_SUMS
    return max(tile.tokens * tile.rows // (sums * architecture(target).wave_size), 2 * SIMDS * is_alone)


def _is_short_of_registers(problem: Problem, target: Target) -> bool:
    """RDNA's lanes have 256. Shuffled dense weights stay in them, and int8's spans have sums of their own."""
    if any(map(formats.group_scale, (problem.a, problem.b))):
        takes_more = formats.kind_of(problem, target) == formats.I8
    else:
        takes_more = problem.b.layout == "shuffled"
    return takes_more and architecture(target).matrix != "cdna"


def split_count(problem: Problem, target: Target) -> int:
    """Unless forced, as many as there are CUs to spare. So the partial sums are at most 8 KB for each CU."""
    if problem.ready_rows or problem.groups:
        return 1
    stages = problem.k * formats.kind_of(problem, target).bits // STAGE_BITS
    model = {"m": costs.INVARIANT_TOKENS, "batch": ()} if problem.batch_invariant else {}
    spare = target.multiprocessors // _expected_tiles(problem.model_copy(update=model), SMALL)
    return problem.split_k or max(1, min(spare, stages // MIN_SPLIT_STAGES))


def _is_aligned(problem: Problem) -> bool:
    """Streamed rows cannot be copied, should they lie too far apart for buffer loads."""
    if problem.fused_a or problem.fused_b or (problem.ready_rows and problem.a.layout != "packed"):
        return False
    return all(operands.is_in_vectors(each, problem.k) for each in (problem.a, problem.b))


def _rows_per_scale(problem: Problem) -> int:
    """More than 1 for a block's scale, where that saves multiplying each row's scale by each token's."""
    of_a, of_b = map(formats.group_scale, (problem.a, problem.b))
    rows = WAVE_ROWS // 2 if problem.gated else WAVE_ROWS
    is_shared = (
        of_a and of_b and (of_b.rows or 1) > 1 and (problem.gated != "halves" or problem.out_n % rows == 0)
    )
    return rows if is_shared else 1


def choose_config(problem: Problem, target: Target) -> Config:
    rest, wave_size = prologue.after(problem, target), architecture(target).wave_size
    tile, aligned, is_split = _tile(rest, target), _is_aligned(rest), split_count(rest, target) > 1
    is_large, stage = tile != SMALL, STAGE_BITS // formats.kind_of(rest, target).bits
    return Config(
        # The span sets the order of the sum.
        product=Product.of(rest, target, stage if is_large or problem.batch_invariant else 32),
        tile=tile,
        waves=_waves(rest, tile, target),
        wave_size=wave_size,
        aligned=aligned,
        out=run_format(rest) if is_large and not is_split else None,
        whole=is_large and aligned and rest.k % stage == 0,
        rows_per_scale=_rows_per_scale(rest) if is_large else 1,
        prologue=Prologue.of(problem),
        transposed=(rest.a.layout == "column", rest.b.layout == "column"),
        is_split=is_split,
    )


def waves_per_simd(program: Program, target: Target) -> int:
    """By the registers and the LDS that the compiler has used. Whole workgroups must fit a CU."""
    facts, row = (
        compiler.metadata(compiler.assembly(program, target.arch), program.entry),
        architecture(target),
    )
    granules = math.ceil(compiler.number(facts, "vgpr_count") / row.registers.granule)
    by_registers = min(MAX_WAVES_PER_SIMD, row.registers.total // row.registers.granule // granules)
    by_lds = target.shared_memory // compiler.number(facts, "group_segment_fixed_size")
    waves = program.threads // row.wave_size
    return min(SIMDS * by_registers // waves, by_lds) * waves // SIMDS


def _across(problem: Problem, tile: Tile) -> int:
    return math.ceil(problem.n / tile.rows)


def workgroups(problem: Problem, target: Target) -> int:
    config, cus = choose_config(problem, target), target.multiprocessors
    if problem.ready_rows:  # one to a CU, or the dispatcher might not leave whole CUs free for the producer
        room = consumers(cus)
    else:
        room = cus * max(1, waves_per_simd(config.program(), target) * SIMDS // config.waves)
    tiles = tokens.slots(problem, config.tile.tokens) * _across(problem, config.tile)
    return min(split_count(problem, target) * tiles, room)


def scratch(problem: Problem, target: Target) -> int:
    splits, members = split_count(problem, target), max((1, *problem.batch[-1:]))
    return members * (prologue.scratch(problem) + (splits > 1) * 4 * splits * problem.m * problem.n)


def build(problem: Problem, target: Target) -> Launch:
    """For at most one batch dimension."""
    return prologue.built(_build_product, problem, target)


def _build_product(problem: Problem, target: Target) -> Launch:
    config, grid, splits = (
        choose_config(problem, target),
        workgroups(problem, target),
        split_count(problem, target),
    )
    start, pack = launcher(config.program(), target, [grid]), _packer(config, grid, problem, target)

    def whole(spec: GemmSpec, out: torch.Tensor) -> None:
        start(pack(spec, out, 0), spec, out)

    launch = whole if splits == 1 else _in_splits(start, pack, problem, target)
    return operands.within_reach(launch, problem) if config.aligned else launch


def _in_splits(
    start: Callable[..., None], pack: Callable[..., bytes], problem: Problem, target: Target
) -> Launch:
    splits, integers = split_count(problem, target), formats.sums_integers(problem, target)
    gain, shape = formats.gain(problem, target), (splits, *problem.batch, problem.m, problem.n)
    add_up = finish.finisher(
        problem, target, splits=splits, tokens=problem.m, integers=integers, gain=gain, in_runs=False
    )

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        partials = out.new_empty(shape, dtype=torch.int32 if integers else torch.float32)
        start(pack(spec, out, partials.data_ptr()), spec, out, partials)
        add_up(spec, out, partials, 0)

    return launch


def _packer(config: Config, grid: int, problem: Problem, target: Target) -> Callable[..., bytes]:
    chunk_tiles = problem.ready_rows and max(1, problem.ready_rows // config.tile.tokens)
    pack = common.packer(
        config.program(),
        members=math.prod(problem.batch),
        tiles_across=_across(problem, config.tile),
        band=min(BAND, chunk_tiles or BAND),
        splits=split_count(problem, target),
        workgroups=grid,
        k=problem.k,
        always_widens=problem.batch_invariant,
    )
    result, slots = (
        Epilogue(problem).packer(formats.gain(problem, target)),
        tokens.packer(problem, config.tile.tokens),
    )
    a, b = (
        operands.packer(each) if config.aligned or each.is_repacked else _matrices
        for each in (problem.a, problem.b)
    )

    def pack_arguments(spec: GemmSpec, out: torch.Tensor, partials: int) -> bytes:
        return pack(
            result=result(spec, out),
            a=a(spec.a),
            b=b(spec.b),
            tokens=slots(spec),
            ready=_ready(spec.ready, target) if spec.ready else _NOT_STREAMED,
            partials=partials,
        )

    return pack_arguments


def _matrices(operand: Any) -> list[bytes]:
    return list(map(matrix, operand.tensors)) if isinstance(operand, Bound) else [matrix(stored(operand))]


def _ready(ready: Ready, target: Target) -> bytes:
    timeout = int(ready.timeout_s * architecture(target).counter_hz)
    return _pack_ready(flags=ready.flags.data_ptr(), timeout=timeout, chunk_rows=ready.rows)


def estimate(problem: Problem, target: Target) -> float:
    """CUs without a tile stay idle."""
    tile, splits = _tile(problem, target), split_count(problem, target)
    busy = min(1, splits * max(1, _expected_tiles(problem, tile)) / target.multiprocessors)
    efficiency = costs.Efficiency(*(busy * each for each in tile.efficiency))
    return costs.roofline_us(problem, target, efficiency, tile.tokens) + (splits > 1) * costs.LAUNCH_US
