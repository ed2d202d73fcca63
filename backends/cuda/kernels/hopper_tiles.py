"""The tiles of the wgmma kernels, and which of them a problem gets."""

import functools
import itertools
import math
from collections.abc import Iterator

from gemmcore import Problem, Target
from gemmcore._base.caches import CAPACITY
from gemmcore.backends.cuda.kernels import costs
from gemmcore.backends.cuda.kernels.hopper_launch import LINE_BYTES, Config
from gemmcore.backends.cuda.kernels.scheme import Scheme
from gemmcore.jit.functions import Functions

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
STREAMED_TILES = ((64, 64), (128, 128), (128, 256))
UNBLOCKED_TILES = ((64, 48), (128, 48), (128, 96), (128, 192))

# Where weights are decoded they are the rows: (rows, columns, teams). Repacked ones with bf16 get the most.
DECODING_TILES = ((256, 16, 1), (64, 32, 1), (128, 32, 1), (128, 64, 1), (128, 128, 1))
REPACKED_TILES = ((64, 16, 2), (128, 16, 2), (64, 32, 2), (128, 64, 1), (128, 128, 1))
REPACKED_BF16_TILES = (
    (64, 16, 4),
    (256, 16, 1),
    (128, 32, 2),
    (256, 32, 1),
    (64, 64, 2),
    (192, 64, 1),
    (64, 128, 1),
    (192, 128, 1),
)

SPLITS = (1, 2, 3, 4, 6)
# Each block of a cluster adds the others' sums to its own, so with more the order depends on a row's place.
INVARIANT_SPLITS = (1, 2)
MIN_STAGES = 3
COPY_BUFFERS = 2  # more would cost the widest tile a stage
QUANTIZER_US = 1.6  # a launch of its own


def plan(problem: Problem, target: Target) -> tuple[float, Config, int]:
    """The least estimated time, with its config and number of splits."""
    out, bias, layout = problem.out, problem.bias, problem.b.layout
    vectors = out.layout != "column" and costs.line_alignment(out, problem.n) == 16
    scheme = Scheme.of(problem)
    copyable = vectors and problem.n % 8 == 0 and scheme.a == scheme.b
    copyable &= out.format == ("bf16" if scheme.scaled else scheme.a)
    copyable &= bias is None or ((bias.layout, bias.format) == ("vector", out.format) and bias.alignment >= 4)
    tensors = problem.epilogue.tensors if problem.epilogue else ()
    for each in tensors:
        copyable &= (
            each.format == out.format and each.layout in ("packed", "row", "vector") and each.alignment == 16
        )
    # For each 128 columns of a tile.
    store_us = (0.75 if vectors else 8) * costs.itemsize(out) / 2 + (bias is not None) + len(tensors)
    like = Config(
        scheme,
        0,
        0,
        transposed_b=layout == "column",
        copy_buffers=COPY_BUFFERS * copyable,
        fragments=layout == "fragments",
        quantizes=(layout, problem.a.format, problem.quantize_a) == ("fragments", "bf16", "mxfp4"),
        streams=bool(problem.ready_rows),
        functions=Functions.of(problem),
    )
    work = costs.Work.of(problem)
    if not problem.batch_invariant:
        return _best(like, store_us, work, target, 1 if like.streams else problem.split_k)
    # The tile's size has no say in a sum. Nor may the result's layout, which changes with M.
    any_result = like._replace(copy_buffers=0)
    orders = itertools.product(INVARIANT_SPLITS, (1, 2) if like.fragments else (1,))
    order = costs.best_fixed_order(
        orders, work, lambda each, order: _best(any_result, 1, each, target, *order)[0]
    )
    return _best(like, store_us, work, target, *order)


@functools.lru_cache(CAPACITY)
def _best(
    like: Config,
    store_us: float,
    work: costs.Work,
    target: Target,
    forced: int | None,
    teams: int | None = None,
) -> tuple[float, Config, int]:
    memory, processors = work.memory_us(target), target.multiprocessors

    def estimate(config: Config, splits: int) -> float:
        rows, columns = config.in_order(work.m, work.n)
        blocks = splits * work.batch * math.ceil(rows / config.rows) * math.ceil(columns / config.columns)
        if splits > 1 and blocks > processors and not forced:
            return math.inf
        lines, width = math.ceil(work.k / config.line_k / splits), config.columns / 128
        row_bytes, column_bytes = config.in_order(*config.widths)
        loaded = config.teams * (
            min(config.rows, rows) * row_bytes + min(config.columns, columns) * column_bytes
        )
        line = _decoding_line_us(config) if config.decodes else _line_us(config, splits, loaded)
        tile = lines * line + width * (0.7 if config.copy_buffers else store_us + 0.65 * config.decodes)
        waves = math.ceil(blocks / processors)
        busy, idle_share = waves * tile, 1 - blocks / (waves * processors)
        busy *= 1.6 if splits > 1 and waves > 1 else 1  # clusters do not stay, so nothing hides their ends
        time = 1.7 + costs.overlapped(busy, memory * (1 + 0.05 * idle_share), blocks * lines * loaded / 16e6)
        time += QUANTIZER_US * (like.quantizes and not config.quantizes)
        if splits > 1:
            time += 0.13 * splits + 1.5 * width
        # A cluster needs room within one GPC. On nearly all of the chip, the larger ones must wait for it.
        return time + (busy + 1) * (splits > 2 and blocks > 0.85 * processors)

    options = (
        (config, splits)
        for splits in ([forced] if forced else SPLITS)
        for config in (_decoding_configs(like) if like.decodes else _configs(like, work.m, splits))
        if config.lines_that_fit(splits, target) >= MIN_STAGES and teams in (None, config.teams)
    )
    return min((estimate(*option), *option) for option in options)


def _line_us(config: Config, splits: int, loaded_bytes: int) -> float:
    """It takes the tensor cores, or shared memory, or at the least a round of the loop."""
    tensor = (
        0.32
        * config.rows
        * config.columns
        / 128**2
        * (1.08 if splits > 1 else 1.02 if config.rows > 128 else 1)
    )
    read = config.rows // 64 * (64 + config.columns)
    return max(tensor, 0.00037 * (loaded_bytes / LINE_BYTES + read), 0.12)


def _decoding_line_us(config: Config) -> float:
    """Decoding and multiplying hardly overlap, and a warpgroup alone also waits for its own loads."""
    promotes, width = bool(config.scheme.block), config.columns / 128
    own = (0.113 + 0.03 * promotes if config.fragments else 0.21) + 0.03 * promotes + 0.25 * config.quantizes
    return costs.overlapped(
        config.warps / 4 * (own + 0.217 * width * (1 + promotes)), 0.09 + own + 0.04 * width
    )


def _configs(like: Config, m: int, splits: int) -> Iterator[Config]:
    scheme, copies = like.scheme, like.copy_buffers * (splits == 1)
    for rows, columns in SWAPPED_TILES * (m <= 32 and not scheme.blocked and not like.streams):
        yield like._replace(rows=rows, columns=columns, swapped=True, copy_buffers=0)
    tiles = (
        SCALED_TILES + UNBLOCKED_TILES * (not scheme.blocked)
        if scheme.scaled
        else TILES + FINE_TILES * bool(copies)
    )
    for rows, columns in STREAMED_TILES if like.streams else tiles:
        if like.functions.epilogue and columns > 64 and (columns % 64 or rows > 128):
            continue
        if not like.transposed_b or (rows <= 128 and columns in (64, 128, 256)):
            yield like._replace(rows=rows, columns=columns, copy_buffers=copies * (columns >= 64))


def _decoding_configs(like: Config) -> Iterator[Config]:
    repacked = REPACKED_TILES + REPACKED_BF16_TILES * (not like.scheme.block)
    for rows, columns, teams in repacked if like.fragments else DECODING_TILES:
        yield like._replace(rows=rows, columns=columns, teams=teams, swapped=True, quantizes=False)
    if like.quantizes:
        yield like._replace(rows=64, columns=16, teams=2, swapped=True)
