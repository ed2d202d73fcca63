"""The wgmma kernels, for aligned operands on Hopper. csrc_cuda/hopper.cu says how they work."""

import functools
import math
from collections.abc import Iterator

from gemmcore import Access, Dim, Kernel, Launch, Problem, Support, Target
from gemmcore._formats import FLOATS, Formats, own_or_fp32
from gemmcore.backends.cuda import costs, hopper_launch
from gemmcore.backends.cuda.compiler import RUN_ON_HOPPER, check_available
from gemmcore.backends.cuda.driver import MAX_CLUSTER
from gemmcore.backends.cuda.hopper_launch import LINE_BYTES, MAX_STAGES, Config, Schedule
from gemmcore.backends.cuda.scheme import Scheme

Tiles = tuple[tuple[int, int], ...]

# (rows, columns). The odd widths share a model's N evenly among the multiprocessors.
SWAPPED_TILES = ((64, 16), (64, 32))
TILES = (
    *((64, columns) for columns in (16, 32, 48, 64, 128)),
    *((128, columns) for columns in (32, 48, 64, 96, 128, 160, 192, 256)),
)
# Each costs a compilation, so only the usual kind of problem gets these: one that the copy engine stores.
FINE_TILES = (*((128, columns) for columns in (80, 112, 144, 176, 208, 224, 240)), (192, 128), (192, 144))
# Scaled results get fewer tiles. Those for scales that change along K must divide a block of 128 columns.
SCALED_TILES = (
    *((64, columns) for columns in (32, 64, 128)),
    *((128, columns) for columns in (32, 64, 128, 256)),
)
UNBLOCKED_TILES = ((64, 48), (128, 48), (128, 96), (128, 192))
# Where weights are decoded they are the rows. MXFP4 with bf16 is the most used, and gets more.
DECODING_TILES = ((64, 32), (128, 32), (128, 64), (128, 128))
MXFP4_TILES = tuple((rows, tokens) for rows in (64, 128, 192, 256) for tokens in (16, 32, 64, 128))[:-1]
SPLITS = (1, 2, 3, 4, 6)
MIN_STAGES = 3
COPY_BUFFERS = 2  # more would cost the widest tile a stage

# Up to this M, all tiles that need a part of b are worked on at one time, so L2 need not keep it.
MAX_STREAMING_M = 512
# Of b, fetched into L2 while the previous kernel ends: what memory delivers in the gap between two kernels.
PREFETCH_BYTES = 48 * 1024


def plan(problem: Problem, target: Target) -> tuple[float, Config, int]:
    """The least estimated time, with its config and number of splits."""
    out, bias = problem.out, problem.bias
    vectors = out.layout != "column" and costs.line_alignment(out, problem.n) == 16
    scheme = Scheme.of(problem)
    copyable = vectors and problem.n % 8 == 0 and scheme.a == scheme.b
    copyable &= out.format == ("bf16" if scheme.scaled else scheme.a)
    copyable &= bias is None or ((bias.layout, bias.format) == ("vector", out.format) and bias.alignment >= 4)
    # For each 128 columns of a tile.
    store_us = (0.75 if vectors else 8) * costs.itemsize(out) / 2 + (bias is not None)
    layout = problem.b.layout
    like = Config(scheme, 0, 0, False, layout == "column", COPY_BUFFERS * copyable, layout == "fragments")
    return _best(like, store_us, costs.Work.of(problem), problem.split_k, target)


@functools.lru_cache(8192)
def _best(
    like: Config, store_us: float, work: costs.Work, forced: int | None, target: Target
) -> tuple[float, Config, int]:
    memory, processors = work.memory_us(target), target.multiprocessors

    def estimate(config: Config, splits: int) -> float:
        rows, columns = (work.n, work.m) if config.swapped else (work.m, work.n)
        blocks = splits * work.batch * math.ceil(rows / config.rows) * math.ceil(columns / config.columns)
        if splits > 1 and blocks > processors and not forced:
            return math.inf
        lines, width = math.ceil(work.k / config.line_k / splits), config.columns / 128
        row_bytes, column_bytes = config.in_order(*config.widths)
        loaded = (
            min(config.rows, rows) * row_bytes + min(config.columns, columns) * column_bytes
        ) / LINE_BYTES
        read = config.rows // 64 * (64 + config.columns)
        # A line takes the tensor cores, or shared memory, or at the least a round of the loop.
        tensor = 0.32 * config.rows / 128 * width * (1.08 if splits > 1 else 1.02 if config.rows > 128 else 1)
        line = max(tensor, 0.00037 * (loaded + read), 0.12)
        if config.decodes:
            line = costs.overlapped(2 * tensor, 0.16 * config.rows / 64, 0.2)
        tile = lines * line + width * (0.7 if config.copy_buffers else store_us)
        waves = math.ceil(blocks / processors)
        busy, idle_share = waves * tile, 1 - blocks / (waves * processors)
        time = 1.7 + costs.overlapped(
            busy, memory * (1 + 0.05 * idle_share), blocks * lines * loaded * LINE_BYTES / 16e6
        )
        if splits > 1:
            time += 0.13 * splits + 1.5 * width
        # A cluster needs room within one GPC. On nearly all of the chip, the larger ones must wait for it.
        return time + (busy + 1) * (splits > 2 and blocks > 0.85 * processors)

    options = (
        each
        for each in _options(like, work.m, forced)
        if each[0].lines_that_fit(each[1], target) >= MIN_STAGES
    )
    return min((estimate(*option), *option) for option in options)


def _options(like: Config, m: int, forced: int | None) -> Iterator[tuple[Config, int]]:
    scheme = like.scheme
    swapped: Tiles
    plain: Tiles
    if like.decodes:
        swapped, plain = MXFP4_TILES if like.fragments and not scheme.block else DECODING_TILES, ()
    else:
        swapped = SWAPPED_TILES * (m <= 32 and not scheme.blocked)
        plain = SCALED_TILES + UNBLOCKED_TILES * (not scheme.blocked) if scheme.scaled else TILES
    if not like.decodes:
        like = like._replace(scheme=scheme._replace(blocked=False))  # which is then known at run time
    for splits in [forced] if forced else SPLITS:
        copies = like.copy_buffers * (splits == 1)
        for rows, columns in swapped:
            yield like._replace(rows=rows, columns=columns, swapped=True, copy_buffers=0), splits
        for rows, columns in plain + FINE_TILES * bool(copies and not scheme.scaled):
            if not like.transposed_b or (rows <= 128 and columns in (64, 128, 256)):
                yield like._replace(rows=rows, columns=columns, copy_buffers=copies * (columns >= 64)), splits


def schedule(config: Config, splits: int, problem: Problem, target: Target) -> Schedule:
    # An even number of tiles along M pairs up, and each pair loads its part of b once.
    paired = splits == 1 and not config.swapped and math.ceil(problem.m / config.rows) % 2 == 0
    # Each stage costs a round of the barriers, which a small tile must share among several lines.
    room = config.lines_that_fit(splits, target)
    stage_lines = 4 if room >= 16 else 2 if room >= 8 else 1
    streams_b = problem.m <= MAX_STREAMING_M
    b_line_bytes = config.in_order(config.rows, config.columns)[1] * config.widths[1]
    # In a batch, each b has its own a, and fetching ahead pays only where b is most of the traffic.
    prefetches = streams_b and (not problem.batch or 4 * problem.m <= problem.n)
    return Schedule(
        paired=paired,
        splits=splits,
        stage_lines=stage_lines,
        stages=min(MAX_STAGES, room // stage_lines),
        band=costs.BAND_ROWS // (config.rows << paired),
        prefetch_lines=prefetches * PREFETCH_BYTES // b_line_bytes,
        b_policy=hopper_launch.EVICT_FIRST if streams_b else hopper_launch.EVICT_NORMAL,
    )


def estimate_us(problem: Problem, target: Target) -> float:
    return plan(problem, target)[0]


def build(problem: Problem, target: Target) -> Launch:
    _, config, splits = plan(problem, target)
    return hopper_launch.build(config, schedule(config, splits, problem, target), problem, target)


def _kernel(name: str, formats: tuple[Formats, ...], summary: str) -> Kernel:
    is_float, rows = formats[0][0] != "int8", Access(layouts=("packed", "row"))
    support = Support(
        archs=("sm_90",),
        formats=formats,
        m=Dim(max=2**29),  # indices within a dimension are 32-bit; offsets are 64-bit
        n=Dim(max=2**29),
        k=Dim(max=2**29, multiple_of=8 if is_float else 16),
        batch_dims=1,
        a=rows,
        b=Access(layouts=("packed", "row", "column")) if is_float else rows,
        out=Access.any(),
        bias=Access.any(),
        bias_formats=FLOATS if is_float else (),
        fp16_sums=is_float,
        split_k=Dim(max=MAX_CLUSTER),
    )
    return Kernel(
        name,
        support,
        build,
        40,
        summary=summary,
        config=lambda problem, target: plan(problem, target)[1],
        check_available=check_available,
        verified=(RUN_ON_HOPPER,),
    )


FLOAT = _kernel(
    "cuda.hopper",
    own_or_fp32("fp16", "bf16"),
    "Any M on Hopper: persistent, with wgmma fed by the copy engine.",
)
INT8 = _kernel(
    "cuda.hopper_int8",
    (("int8", "int8", "int32"),),
    "The same kernel for int8, which wgmma cannot transpose.",
)
