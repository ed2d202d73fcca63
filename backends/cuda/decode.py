"""The decode kernels: at most 16 rows of `a`. csrc_cuda/decode.cu says how they work."""

import functools
import math
import struct
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Support, Target, Verified
from gemmcore.backends.cuda.compiler import Program, check_available
from gemmcore.backends.cuda.driver import launcher

Ring = Literal["BulkRing", "WarpRing"]

# Decode::Arguments: the operands, the epilogue's result and bias, and the partition.
ARGUMENTS = struct.Struct("PPqq3i Pqqi Pqqi 0P 7i 0P")
FLOAT_FORMATS = ("fp16", "bf16", "fp32")  # in the order of FloatFormat

WARPS = 8
PRODUCER_WARPS = 2
TILE_ROWS = 16
WEIGHT_BYTES = 2
MAX_STAGES = 16

# Fewer rows would spread a small N over more blocks, but each block reads all of `a`.
MIN_BLOCK_ROWS = 4
# Weights in flight per block. Less leaves memory idle; with more, the activations queue behind them.
RING_BYTES = 112 * 1024
# Fetched into L2 while the previous kernel ends: about what memory delivers in the gap between two kernels.
PREFETCH_BYTES = 64 * 1024


@dataclass(frozen=True)
class Config:
    """What is fixed at compile time."""

    ring: Ring
    format: str
    token_tiles: int
    max_chunk: int
    group_tiles: int

    def program(self) -> Program:
        weights = f"DenseWeights<{self.format.capitalize()}>"
        sizes = f"{WARPS}, {self.max_chunk}, {8 * self.token_tiles}, {self.group_tiles}"
        threads = 32 * (WARPS + PRODUCER_WARPS * (self.ring == "BulkRing"))
        return Program(
            "decode.cu", f"Decode<{weights}, {self.ring}, BiasEpilogue, {sizes}>", threads, ARGUMENTS
        )


class Partition(NamedTuple):
    """What is chosen per problem, with no new compilation: DecodePartition in decode_schedule.cuh."""

    k_share: int
    tile_rows: int
    chunk: int
    pitch: int
    stages: int
    early_stages: int
    prefetch_stages: int


def choose_config(ring: Ring, problem: Problem, target: Target) -> Config:
    token_tiles = math.ceil(problem.m / 8)
    # Long chunks use DRAM best and large groups re-read `a` least, but both cost registers. Few tokens
    # leave room for the one, and many need the other. The WarpRing must fit 99 KB of shared memory.
    long_chunks = ring == "BulkRing" and token_tiles == 1
    max_chunk, group_tiles = (2048, 2) if long_chunks else (1024, 4)
    return Config(ring, problem.a.format, token_tiles, max_chunk, group_tiles)


def partition(config: Config, problem: Problem, target: Target) -> tuple[int, int, Partition]:
    """The number of blocks, their dynamic shared memory, and how each cuts up its share."""
    blocks = min(target.multiprocessors, math.ceil(problem.n / MIN_BLOCK_ROWS))
    # Tiles and chunks of even size keep the same number of bytes in flight throughout.
    block_rows = math.ceil(problem.n / blocks)
    tile_rows = _even_share(block_rows, TILE_ROWS, multiple_of=1)
    chunk = _even_share(problem.k, config.max_chunk, multiple_of=64)
    pitch = chunk * WEIGHT_BYTES + 64
    stage_bytes = tile_rows * pitch
    if config.ring == "WarpRing":
        return blocks, 2 * stage_bytes, Partition(problem.k, tile_rows, chunk, pitch, 2, 0, 0)

    stages = min(MAX_STAGES, round(RING_BYTES / stage_bytes))
    # A ring filled to the brim beforehand would make the first activations wait behind all of it.
    early_stages = math.ceil(stages * 2 / 3) if problem.prepared else 0
    prefetch_stages = min(MAX_STAGES, round(PREFETCH_BYTES / stage_bytes))
    # With over half of the shared memory, a block of the next kernel starts just as one of this kernel ends.
    # Side by side they would only compete for memory.
    shared_bytes = max(stages * stage_bytes, target.shared_memory // 2)
    return (
        blocks,
        shared_bytes,
        Partition(problem.k, tile_rows, chunk, pitch, stages, early_stages, prefetch_stages),
    )


def _even_share(total: int, limit: int, multiple_of: int) -> int:
    """The size of the fewest equal pieces, none over the limit, that cover the total."""
    return math.ceil(total / math.ceil(total / limit) / multiple_of) * multiple_of


def build(ring: Ring, problem: Problem, target: Target) -> Launch:
    config = choose_config(ring, problem, target)
    blocks, shared_bytes, cuts = partition(config, problem, target)
    start = launcher(config.program(), target, (blocks, 1), shared_bytes, overlap=ring == "BulkRing")
    m, n, k = problem.m, problem.n, problem.k
    out_format = FLOAT_FORMATS.index(problem.out.format)
    bias_format = FLOAT_FORMATS.index((problem.bias or problem.out).format)

    packed = all(operand.layout == "packed" for operand in (problem.a, problem.b, problem.out))
    packed_strides = k, k, n, 1

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a, b, bias = spec.a, spec.b, spec.bias
        a_row, b_row, out_row, out_column = (
            packed_strides if packed else (a.stride()[0], b.stride()[0], *out.stride())
        )
        # A vector has no row stride: every row reads the same values.
        bias_matrix = (0, 0, 0) if bias is None else (bias.data_ptr(), *(0, *bias.stride())[-2:])
        operands = a.data_ptr(), b.data_ptr(), a_row, b_row * WEIGHT_BYTES, m, n, k
        result = out.data_ptr(), out_row, out_column, out_format
        start(ARGUMENTS.pack(*operands, *result, *bias_matrix, bias_format, *cuts))

    return launch


def _kernel(name: str, ring: Ring, arch: str, priority: int, summary: str, *verified: Verified) -> Kernel:
    rows = Access(layouts=("packed", "row"))
    support = Support(
        archs=(arch,),
        formats=(
            ("fp16", "fp16", "fp16"),
            ("fp16", "fp16", "fp32"),
            ("bf16", "bf16", "bf16"),
            ("bf16", "bf16", "fp32"),
        ),
        m=Dim(max=16),
        n=Dim(max=2**30),  # indices within a dimension are 32-bit; offsets are 64-bit
        k=Dim(max=2**29, multiple_of=8),
        a=rows,
        b=rows,
        out=Access.any(),
        bias=Access.any(),
        bias_formats=("fp16", "bf16", "fp32"),
    )
    return Kernel(
        name,
        support,
        functools.partial(build, ring),
        priority,
        summary=summary,
        config=functools.partial(choose_config, ring),
        check_available=check_available,
        verified=verified,
    )


HOPPER = _kernel(
    "cuda.decode",
    "BulkRing",
    "sm_90",
    60,
    "A few tokens on Hopper: the copy engine streams the weights, from before the previous kernel ends.",
    Verified("sm_90", "hardware", "H100"),
)
AMPERE = _kernel(
    "cuda.decode_sm80",
    "WarpRing",
    "sm_80+",
    50,
    "A few tokens on Ampere and later: the same kernel, with weights loaded by cp.async.",
    Verified("sm_90", "hardware", "H100, with the configs that every other architecture gets"),
    *(Verified(arch, "compiled") for arch in ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120")),
)
