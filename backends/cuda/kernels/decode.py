"""The decode kernels: at most 16 rows of `a`. csrc_cuda/decode/decode.cu says how they work."""

import functools
import math
import struct
from typing import Literal, NamedTuple

import torch

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Support, Target, Verified
from gemmcore.backends.cuda.kernels import epilogue
from gemmcore.backends.cuda.kernels.scheme import BYTES, Scheme
from gemmcore.backends.cuda.runtime.compiler import RUN_ON_HOPPER, Program, check_available
from gemmcore.backends.cuda.runtime.driver import MAX_CLUSTER, launcher
from gemmcore.formats._names import DTYPES, FLOATS, own_or_fp32
from gemmcore.formats._quantized import stored
from gemmcore.jit.functions import PLAIN, Functions

Ring = Literal["BulkRing", "WarpRing"]

WARPS = 8
PRODUCER_WARPS = 2
TILE_ROWS = 16
MAX_STAGES = 16

# Weights in flight per block, by tokens. Less leaves memory idle while the warps multiply; with more,
# the activations queue behind them.
RING_BYTES = {8: 64 * 1024, 16: 96 * 1024}
MXFP4_RING_BYTES = 40 * 1024  # its scales queue there too
# Fetched into L2 while the previous kernel ends: about what memory delivers in the gap between two kernels.
PREFETCH_BYTES = 64 * 1024
# Up to this share of the weights, a block's start and end count for more than its steady rate.
SHORT_BLOCK_BYTES = 512 * 1024
# Less of K saves a block of a cluster less than the meeting of the sums costs.
MIN_K_SHARE = 768


class Config(NamedTuple):
    """What is fixed at compile time."""

    ring: Ring
    scheme: Scheme
    tokens: int
    max_chunk: int
    group_tiles: int
    functions: Functions = PLAIN

    def program(self) -> Program:
        scheme, hopper = self.scheme, self.ring == "BulkRing"
        if scheme.b == "mxfp4":
            operands = f"Crossed<{scheme.a.capitalize()}, Bf16>, FromMxfp4<Bf16>, MxScales"
        else:
            scales = "BlockScales" if scheme.blocked else "NoScales"
            operands = f"{scheme.decoder(scheme.a, hopper)}, {scheme.decoder(scheme.b, hopper)}, {scales}"
        sizes = f"{WARPS}, {self.max_chunk}, {self.tokens}, {self.group_tiles}"
        name = f"Decode<{operands}, {self.ring}, {scheme.epilogue}, {sizes}>"
        arguments = struct.Struct(f"PPqq3i {epilogue.layout(scheme.scaled, self.functions)} 7i 0P")
        threads = 32 * (WARPS + PRODUCER_WARPS * hopper)
        return Program("decode/decode.cu", name, threads, arguments, functions=self.functions)


class Partition(NamedTuple):
    """What is chosen per problem, with no new compilation: DecodePartition in decode/schedule.cuh."""

    k_share: int
    tile_rows: int
    chunk: int
    pitch: int
    stages: int
    early_stages: int
    prefetch_stages: int


class Share(NamedTuple):
    """The grid, and the most that one block gets."""

    blocks: int
    splits: int
    rows: int
    k: int
    weight_bytes: int


def k_multiple(scheme: Scheme) -> int:
    """K is cut at whole lines of 128 bytes, which are whole blocks of scales too."""
    return int(128 / BYTES[scheme.b])


def share_out(ring: Ring, problem: Problem, target: Target) -> Share:
    blocks = min(target.multiprocessors, math.ceil(problem.n / TILE_ROWS))
    # A cluster needs room within one GPC. On more than three quarters of the chip, some must wait for it.
    room = min(MAX_CLUSTER, target.multiprocessors * 3 // 4 // blocks) if ring == "BulkRing" else 1
    splits = max(1, min(room, math.ceil(problem.k / MIN_K_SHARE)))
    scheme, rows = Scheme.of(problem), math.ceil(problem.n / blocks)
    k_share = math.ceil(problem.k / splits / k_multiple(scheme)) * k_multiple(scheme)
    return Share(blocks, math.ceil(problem.k / k_share), rows, k_share, int(rows * k_share * BYTES[scheme.b]))


def choose_config(ring: Ring, problem: Problem, target: Target) -> Config:
    return _sizes(ring, problem, target)._replace(functions=Functions.of(problem))


def _sizes(ring: Ring, problem: Problem, target: Target) -> Config:
    share, scheme = share_out(ring, problem, target), Scheme.of(problem)
    tokens, tiles = 8 * math.ceil(problem.m / 8), math.ceil(share.rows / TILE_ROWS)
    if scheme.scaled:
        long = ring == "BulkRing" and tokens == 8 and not scheme.block and share.k > 1024
        return Config(ring, scheme, tokens, 2048 if long else 1024, 2)
    # Long chunks halve the waits for activations, but only few tokens leave registers for them.
    short = tiles <= 3 and share.k > 1024 and share.weight_bytes <= SHORT_BLOCK_BYTES
    if ring == "BulkRing" and tokens == 8 and short:
        return Config(ring, scheme, tokens, 2048, 1)
    # Each group reads all of `a` again, but the ring stands still while a group's sums are added.
    return Config(ring, scheme, tokens, 1024, tiles if tiles <= 3 else 2 if tokens == 8 else 3)


def partition(config: Config, share: Share, prepared: bool) -> Partition:
    # Tiles and chunks of even size keep the same number of bytes in flight throughout.
    tile_rows = _even_share(share.rows, TILE_ROWS, multiple_of=1)
    chunk = _even_share(share.k, config.max_chunk, multiple_of=k_multiple(config.scheme))
    size = BYTES[config.scheme.b]
    pitch = int(chunk * size) + 64
    if config.ring == "WarpRing":
        return Partition(share.k, tile_rows, chunk, pitch, int(4096 / (config.max_chunk * size)), 0, 0)

    def stages_in(size: int, at_least: int) -> int:
        return min(MAX_STAGES, max(at_least, round(size / (tile_rows * pitch))))

    stages = stages_in(MXFP4_RING_BYTES if config.scheme.b == "mxfp4" else RING_BYTES[config.tokens], 2)
    # A ring filled to the brim beforehand would make the first activations wait behind all of it.
    early_stages = math.ceil(stages / 2) if prepared else 0
    prefetch_stages = stages_in(min(PREFETCH_BYTES, share.weight_bytes // 3), 1)
    return Partition(share.k, tile_rows, chunk, pitch, stages, early_stages, prefetch_stages)


def dynamic_shared_bytes(config: Config, share: Share, cuts: Partition, target: Target) -> int:
    """The ring, and behind it the sums that the other blocks of a cluster send."""
    needed = cuts.stages * cuts.tile_rows * cuts.pitch + (share.splits - 1) * 32 * WARPS * 4
    # With over half of the shared memory, a block of the next kernel starts just as one of this kernel ends.
    # Side by side they only compete for memory, however late the second starts.
    return max(needed, target.shared_memory // 2) if config.ring == "BulkRing" else needed


def _even_share(total: int, limit: int, multiple_of: int) -> int:
    """The size of the fewest equal pieces, none over the limit, that cover the total."""
    return math.ceil(total / math.ceil(total / limit) / multiple_of) * multiple_of


def build(ring: Ring, problem: Problem, target: Target) -> Launch:
    config, share = choose_config(ring, problem, target), share_out(ring, problem, target)
    cuts = partition(config, share, problem.prepared)
    start = launcher(
        config.program(),
        target,
        (share.blocks, share.splits),
        dynamic_shared_bytes(config, share, cuts, target),
        cluster=(1, share.splits),
        overlap=ring == "BulkRing",
    )
    m, n, k = problem.m, problem.n, problem.k
    out_format = epilogue.FORMAT_CODES[DTYPES[problem.out.format]]
    packed = all(operand.layout == "packed" for operand in (problem.a, problem.b, problem.out))
    scheme, pack = config.scheme, config.program().arguments.pack
    packed_strides = int(k * BYTES[scheme.a]), int(k * BYTES[scheme.b]), n, 1
    gain = epilogue.gain(problem, "bf16")

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a, b = spec.a, spec.b
        scales = epilogue.scales(a, b, gain) if scheme.scaled else ()
        if scales:
            a, b = stored(a), stored(b)
        a_row, b_row, out_row, out_column = (
            packed_strides if packed else (a.stride(0) * a.itemsize, b.stride(0) * b.itemsize, *out.stride())
        )
        operands = a.data_ptr(), b.data_ptr(), a_row, b_row, m, n, k
        result = out.data_ptr(), out_row, out_column, out_format
        tensors = epilogue.tensors(spec.epilogue) if spec.epilogue else ()
        start(pack(*operands, *tensors, *result, *epilogue.matrix(spec.bias), *scales, *cuts))

    return launch


def _kernel(name: str, ring: Ring, arch: str, priority: int, summary: str, *verified: Verified) -> Kernel:
    rows = Access(layouts=("packed", "row"))
    support = Support(
        archs=(arch,),
        formats=own_or_fp32("fp16", "bf16"),
        m=Dim(max=16),
        n=Dim(max=2**30),  # indices within a dimension are 32-bit; offsets are 64-bit
        k=Dim(max=2**29, multiple_of=8),
        a=rows,
        b=rows,
        out=Access.any(),
        bias=Access.any(),
        bias_formats=FLOATS,
        fp16_sums=True,
        epilogues=True,
    )
    return Kernel(
        name,
        support,
        functools.partial(build, ring),
        priority,
        summary=summary,
        config=functools.partial(choose_config, ring),
        check_available=check_available,
        precompiles=True,
        verified=verified,
    )


HOPPER = _kernel(
    "cuda.decode",
    "BulkRing",
    "sm_90",
    60,
    "A few tokens on Hopper: the copy engine streams the weights, from before the previous kernel ends.",
    RUN_ON_HOPPER,
)
AMPERE = _kernel(
    "cuda.decode_sm80",
    "WarpRing",
    "sm_80+",
    50,
    "A few tokens on Ampere and later: the same kernel, with weights loaded by cp.async.",
    RUN_ON_HOPPER,
    *(
        Verified(arch, "compiled", "its configs are those run on sm_90")
        for arch in ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120")
    ),
)
