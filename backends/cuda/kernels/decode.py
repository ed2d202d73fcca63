"""The kernels for the decode phase: at most 16 tokens. csrc_cuda/decode/decode.cu says how they work.

The constants are fitted to measurements on an H100.
"""

import functools
import math
from typing import NamedTuple

import torch

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Support, Target
from gemmcore.backends.cuda.archs import KIB, architecture
from gemmcore.backends.cuda.kernels import costs, recipes
from gemmcore.backends.cuda.kernels.epilogue import Epilogue
from gemmcore.backends.cuda.kernels.family import Family, verified_from_ampere
from gemmcore.backends.cuda.kernels.scheme import HOLDER, Scheme, gain
from gemmcore.backends.cuda.runtime import RUN_ON_HOPPER, Program, include, launcher
from gemmcore.formats import FLOATS, stored
from gemmcore.jit import I32, I64, PLAIN, POINTER, Functions, Struct
from gemmcore.plugin import folding_tokens, own_or_fp32

# As the kernel has them.
WARPS, PRODUCER_WARPS = 8, 2
TILE_ROWS = 16
FEW_TOKENS, MAX_TOKENS = 8, 16  # the two sizes of the activations' fragment
MAX_STAGES = 16
CP_ASYNC_ROW_BYTES = 4 * KIB  # of one row, in all stages of the ring without TMA
ROW_PADDING = 64  # bytes, which move the next row of a stage to the other half of the banks
LINE_BYTES = 128  # K is cut at whole cache lines, which are whole groups of scales too
INBOX_BYTES = 32 * WARPS * 4  # the fp32 sums that one block of a cluster sends

# Weights in flight per block, by tokens. Less leaves memory idle while the warps multiply; with more,
# the activations queue behind them.
RING_BYTES = {FEW_TOKENS: 64 * KIB, MAX_TOKENS: 96 * KIB}
GROUPED_RING_BYTES = 40 * KIB  # for a format with scales of its own, which queue there too
# Fetched into L2 while the previous kernel ends: about what memory delivers in the gap between two kernels.
PREFETCH_BYTES = 64 * KIB
PREFETCH_DIVISOR = 3  # and at most this part of a block's weights, or the prefetch delays the ring's copies
# Up to so many bytes of weights, a block's start and end count for more than its steady rate.
SHORT_BLOCK_BYTES = 512 * KIB
# Values of K in a chunk. Long ones halve the waits for activations, but only few tokens leave them registers.
CHUNK, LONG_CHUNK = 1024, 2048
# Tiles in a band. Each band reads all of `a` again, but the ring stands still while a band's sums are added.
SMALL_BAND, LARGE_BAND = 2, 3
# A shorter split of K saves a block of a cluster less than the meeting of the sums costs.
MIN_SPLIT_K = 768
# A cluster needs room within one GPC. If clusters take a larger part of the SMs, some must wait for it.
CLUSTER_OCCUPANCY = 3 / 4

# For the estimates, in µs.
START_US = 2.05  # the time of a launch with nothing to read
QUANTIZED_START_US = 2.99
UNOVERLAPPED_START_US = 1.96  # more without PDL
CLUSTER_US = 0.296  # where blocks split K
TOKEN_US = 0.0313  # for each token
TOKEN_SHARE = 0.000395  # of the memory's time besides, for each token
# What one block can load. With few rows of weights, the activations count for much.
SM_BYTES_PER_US = 74700
DECODE_FEW_US = 4.63e-05  # to decode and multiply one weight for few tokens, on one SM
DECODE_MANY_US = 5.16e-05
BLOCK_SCALE_SLOWDOWN = 1.27  # of that, where scales are applied to each group's accumulators
QUANTIZED_MEMORY_SLOWDOWN = 1.05  # for the scales, and the shorter rows

OPERANDS = Struct(a=POINTER, b=POINTER, a_stride=I64, pair_stride=I64, odd_offset=I64, m=I32, n=I32, k=I32)


class Partition(NamedTuple):
    """What is chosen per problem, with no new compilation: DecodePartition in decode/schedule.cuh."""

    k_split: int
    tile_rows: int
    chunk: int
    pitch: int
    stages: int
    early_stages: int
    prefetch_stages: int


PARTITION = Struct(**dict.fromkeys(Partition._fields, I32))


class Config(NamedTuple):
    """What is fixed at compile time: the Config of decode/decode.cu."""

    tma: bool
    scheme: Scheme
    tokens: int
    max_chunk: int
    band_tiles: int
    functions: Functions = PLAIN

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.scheme.scaled, self.functions)

    @property
    def multiplied(self) -> str:
        """FP8 is widened. An fp16 activation becomes two bf16 values, where only bf16 holds the weights."""
        scheme, applies_in = self.scheme, self.scheme.weights.applies_in
        if scheme.a == "fp8_e4m3":
            return "fp16"
        return HOLDER if applies_in and scheme.a not in applies_in else scheme.a

    def program(self) -> Program:
        scheme = self.scheme
        config: dict[str, int | str] = {
            "A": scheme.a_decoder(self.multiplied if scheme.a == "fp8_e4m3" else scheme.a),
            "B": scheme.b_decoder(self.multiplied),
            "Epilogue": self.epilogue.type,
            "kTma": self.tma,
            "kWarps": WARPS,
            "kTokens": self.tokens,
            "kMaxChunk": self.max_chunk,
            "kBandTiles": self.band_tiles,
        }
        arguments = Struct(operands=OPERANDS, epilogue=self.epilogue.struct, partition=PARTITION)
        threads, source = 32 * (WARPS + PRODUCER_WARPS * self.tma), include("decode/decode.cu")
        return Program(source, "Decode<Config>", threads, arguments, config=config, functions=self.functions)


class Grid(NamedTuple):
    """The blocks along N and along K, and the most that one of them gets."""

    blocks: int
    splits: int
    rows: int
    k: int
    weight_bytes: int


def choose_grid(tma: bool, problem: Problem, target: Target) -> Grid:
    """One block to an SM. Where N leaves SMs idle, clusters split K."""
    blocks = min(target.multiprocessors, math.ceil(problem.n / TILE_ROWS))
    room = int(target.multiprocessors * CLUSTER_OCCUPANCY) // blocks
    largest = min(architecture(target).max_cluster, room) if tma else 1
    splits = max(1, min(largest, math.ceil(problem.k / MIN_SPLIT_K)))
    scheme, sums = Scheme.of(problem), 2 if problem.gated else 1
    rows = sums * math.ceil(problem.n / sums / blocks)
    k = math.ceil(problem.k / splits / _line_k(scheme)) * _line_k(scheme)
    return Grid(blocks, math.ceil(problem.k / k), rows, k, int(rows * k * scheme.weights.bytes))


def choose_config(tma: bool, problem: Problem, target: Target) -> Config:
    grid, scheme = choose_grid(tma, problem, target), Scheme.of(problem)
    tokens, tiles = _tokens(problem), math.ceil(grid.rows / TILE_ROWS)
    may_be_long = tma and tokens == FEW_TOKENS and grid.k > CHUNK
    if scheme.scaled:
        chunk, band = LONG_CHUNK if may_be_long and not scheme.blocked else CHUNK, SMALL_BAND
    elif tiles > LARGE_BAND:
        chunk, band = CHUNK, SMALL_BAND if tokens == FEW_TOKENS else LARGE_BAND
    elif may_be_long and grid.weight_bytes <= SHORT_BLOCK_BYTES:
        chunk, band = LONG_CHUNK, 1
    else:
        chunk, band = CHUNK, tiles
    return Config(tma, scheme, tokens, chunk, band, Functions.of(problem))


def partition(config: Config, grid: Grid, prepared: bool) -> Partition:
    """Tiles and chunks of even size, which keep the same number of bytes in flight throughout."""
    weights = config.scheme.weights
    tile_rows = _even_size(grid.rows, TILE_ROWS, multiple_of=config.epilogue.sums)
    chunk = _even_size(grid.k, config.max_chunk, multiple_of=_line_k(config.scheme))
    pitch = int(chunk * weights.bytes) + ROW_PADDING
    if not config.tma:
        stages = int(CP_ASYNC_ROW_BYTES / (config.max_chunk * weights.bytes))
        return Partition(grid.k, tile_rows, chunk, pitch, stages, early_stages=0, prefetch_stages=0)

    def stages_in(size: int, at_least: int) -> int:
        return min(MAX_STAGES, max(at_least, round(size / (tile_rows * pitch))))

    stages = stages_in(GROUPED_RING_BYTES if weights.group else RING_BYTES[config.tokens], at_least=2)
    # A ring filled to the brim beforehand would make the first activations wait behind all of it.
    early_stages = math.ceil(stages / 2) if prepared else 0
    prefetch_stages = stages_in(min(PREFETCH_BYTES, grid.weight_bytes // PREFETCH_DIVISOR), at_least=1)
    return Partition(grid.k, tile_rows, chunk, pitch, stages, early_stages, prefetch_stages)


def dynamic_shared_bytes(config: Config, grid: Grid, cuts: Partition, target: Target) -> int:
    """The ring, and behind it the sums that the other blocks of a cluster send."""
    needed = cuts.stages * cuts.tile_rows * cuts.pitch + (grid.splits - 1) * INBOX_BYTES
    # With over half of the shared memory, a block of the next kernel starts just as one of this kernel ends.
    # Side by side they only compete for memory, however late the second starts.
    return max(needed, target.shared_memory // 2) if config.tma else needed


def _tokens(problem: Problem) -> int:
    return FEW_TOKENS if problem.m <= FEW_TOKENS else MAX_TOKENS


def _line_k(scheme: Scheme) -> int:
    return int(LINE_BYTES / scheme.weights.bytes)


def _even_size(total: int, limit: int, multiple_of: int) -> int:
    """The size of the fewest equal pieces, none over the limit, that cover the total."""
    return math.ceil(total / math.ceil(total / limit) / multiple_of) * multiple_of


def estimate_us(tma: bool, problem: Problem, target: Target) -> float:
    """Bound by memory; or for quantised weights by decoding them, which takes about as long."""
    work, scheme, grid = costs.Work.of(problem), Scheme.of(problem), choose_grid(tma, problem, target)
    loaded = grid.weight_bytes + problem.m * grid.k * work.a_bytes
    memory = costs.overlapped(work.memory_us(target), loaded / SM_BYTES_PER_US)
    fixed = TOKEN_US * problem.m + UNOVERLAPPED_START_US * (architecture(target).pdl and not tma)
    fixed += CLUSTER_US * (grid.splits > 1)
    if not scheme.scaled:
        return START_US + fixed + memory * (1 + TOKEN_SHARE * problem.m)
    each = DECODE_FEW_US if _tokens(problem) == FEW_TOKENS else DECODE_MANY_US
    slowdown = BLOCK_SCALE_SLOWDOWN if scheme.blocked else 1
    decoding = each * slowdown * problem.n * problem.k / target.multiprocessors
    return QUANTIZED_START_US + fixed + max(QUANTIZED_MEMORY_SLOWDOWN * memory, decoding)


def build(tma: bool, problem: Problem, target: Target) -> Launch:
    config, grid = choose_config(tma, problem, target), choose_grid(tma, problem, target)
    to_next_pair, to_odd = (1, problem.n // 2) if problem.gated == "halves" else (2, 1)  # in rows of b
    program, scheme, cuts = config.program(), config.scheme, partition(config, grid, problem.prepared)
    shared_bytes = dynamic_shared_bytes(config, grid, cuts, target)
    start = launcher(program, target, grid[:2], shared_bytes, cluster=(1, grid.splits), pdl=tma)

    pack = program.arguments.packer(operands={"m": problem.m, "n": problem.n, "k": problem.k}, partition=cuts)
    pack_epilogue = config.epilogue.packer(problem, gain=gain(problem, config.multiplied))
    a_stride = scheme.activations.contiguous_stride(problem.a, problem.k)
    b_stride, scaled = scheme.weights.contiguous_stride(problem.b, problem.k), scheme.scaled

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a, b = (stored(spec.a), stored(spec.b)) if scaled else (spec.a, spec.b)
        stride = b_stride or b.stride(0) * b.itemsize
        start(
            pack(
                operands__a=a.data_ptr(),
                operands__b=b.data_ptr(),
                operands__a_stride=a_stride or a.stride(0) * a.itemsize,
                operands__pair_stride=to_next_pair * stride,
                operands__odd_offset=to_odd * stride,
                epilogue=pack_epilogue(spec, out),
            )
        )

    return folding_tokens(launch)


_SUPPORT = Support(
    archs=("sm_90",),
    formats=own_or_fp32("fp16", "bf16"),
    m=Dim(max=MAX_TOKENS),
    n=Dim(max=2**30),  # indices within a dimension are 32-bit; offsets are 64-bit
    k=Dim(max=2**29, multiple_of=8),
    a=recipes.ROWS,
    b=recipes.ROWS,
    out=Access.any(),
    bias=Access.any(),
    bias_formats=FLOATS,
    fp16_sums=True,
    epilogues=True,
    gated=recipes.GATED,
)
# A slice of K has one scale, and its accumulators are floats.
_QUANTIZED = recipes.quantized(
    _SUPPORT,
    recipes.formats(("mxfp4", "fp8_e4m3", "int8", "int4", "nvfp4"), ("mxfp4", "fp8_e4m3", "int8", "nvfp4")),
    b=recipes.ROWS,
    a_scales=("fp8_e4m3:*", "nvfp4:*", *recipes.UNBLOCKED),
    # With int8 in small groups, a chunk's scales do not fit in registers.
    b_scales=("fp8_e4m3:*", "int4:*", "nvfp4:*", *(f"int8:{each}" for each in recipes.FP32_SCALINGS)),
    weight_only=("int8:group", "int8:block"),
)


def _kernel(name: str, tma: bool, support: Support, priority: int, summary: str) -> Kernel:
    family = Family(
        functools.partial(choose_config, tma),
        functools.partial(estimate_us, tma),
        functools.partial(build, tma),
        waits=tma,
    )
    if tma:
        return family.kernel(name, support, priority, summary, (RUN_ON_HOPPER,))
    return family.kernel(name, support.replace(archs=("sm_80+",)), priority, summary, verified_from_ampere())


HOPPER = _kernel(
    "cuda.decode",
    True,
    _SUPPORT,
    60,
    "A few tokens on Hopper: TMA streams the weights, from before the previous kernel ends (PDL).",
)
KERNELS = (
    HOPPER,
    _kernel(
        "cuda.decode_sm80",
        False,
        _SUPPORT,
        50,
        "A few tokens on Ampere and later: the same kernel, with weights loaded by cp.async.",
    ),
    _kernel(
        "cuda.decode_quant", True, _QUANTIZED, 60, "cuda.decode, with plain weights decoded in registers."
    ),
    _kernel("cuda.decode_quant_sm80", False, _QUANTIZED, 50, "The same for cuda.decode_sm80."),
)
