"""The tiles of the Hopper kernel, and which of them can take a problem. Each costs a compilation."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gemmcore import Problem
from gemmcore.backends.cuda.kernels import costs
from gemmcore.backends.cuda.kernels.hopper.config import TMA_STORE_COLUMNS, WARP_ROWS, Config
from gemmcore.backends.cuda.kernels.scheme import HOLDER, SCALE_BLOCK, Scheme
from gemmcore.jit import Functions


class Tile(NamedTuple):
    """Rows lie along wgmma's M."""

    rows: int
    columns: int
    teams: int = 1
    spare_rows: int = 0


def _tiles(rows: int, *widths: int, teams: int = 1) -> tuple[Tile, ...]:
    return tuple(Tile(rows, columns, teams) for columns in widths)


MIN_COLUMNS = 16
# The odd widths share a model's N evenly among the SMs.
TILES = _tiles(64, 16, 32, 48, 64, 128) + _tiles(128, 32, 48, 64, 96, 128, 160, 192, 256)
# Only the usual kind of problem gets these too: one whose result TMA stores.
FINE_TILES = _tiles(128, 80, 112, 144, 176, 208, 224, 240) + _tiles(192, 128, 144)
# For a few tokens, which become the columns.
SWAPPED_TILES = _tiles(64, 16, 32)
SPARE_ROWS = 16  # An SM reads only so fast. With so many of those rows empty, a third more SMs share N.
MAX_SWAPPED_M = 32
MANY_TOKENS = 2 * MAX_SWAPPED_M + 1  # from here on, the candidates are the same
SWAPPED_GROUP_TILES = _tiles(128, 16, 32, 64)
# W8A8 gets fewer.
SCALED_TILES = _tiles(64, 32, 48, 64, 96, 128) + _tiles(128, 32, 48, 64, 80, 96, 128, 160, 192, 256)
# A warpgroup waits for each line that it promotes, so for the fewest tokens two take turns.
PROMOTING_TILE = Tile(64, 16, teams=2)
STREAMED_TILES = _tiles(64, 64) + _tiles(128, 128, 256)
# Where a group's last tile is much the lighter, as with 192 rows for 256, the same CTAs get all heavy ones.
GROUP_TILES = _tiles(64, 128, 256) + _tiles(128, 128, 192, 256)

# Where weights are decoded they are the rows. Those that need no promotion get the most.
DECODING_TILES = (
    _tiles(64, 16, 32, 64, teams=2)
    + _tiles(128, 16, 32, teams=2)
    + _tiles(128, 16, 32, 64, 80, 96, 128, 192, 256)
    + _tiles(192, 16, 32, 64)
)
UNPROMOTED_TILES = (
    *_tiles(64, 16, teams=4),
    *_tiles(64, 128),
    *_tiles(192, 128, 144),
    *_tiles(256, 16, 32, 64),
    *_tiles(128, 144, 160, 176, 208, 224, 240),
)
# Plain weights with scales in groups keep those in registers. They are only those that nobody prepared.
UNPACKED_TILES = _tiles(64, 32) + _tiles(128, 16, 64, 128)
QUANTIZING_TILE = Tile(64, 16, teams=2)
QUANTIZING_GROUP = 32  # values of K


class Prototype(NamedTuple):
    """All of a problem that decides its candidates, but for its sizes."""

    like: Config
    """With no tile yet, and with every option that the problem allows."""
    shared_scales: int
    """So many columns have one scale of b, or 0 if none changes along K. A tile's span must divide them."""


def prototype(problem: Problem) -> Prototype:
    scheme, layout = Scheme.of(problem), problem.b.layout
    is_rounded_in_place = (problem.quantize_a, problem.a.format) == (
        problem.b.format,
        HOLDER,
    ) and scheme.weights.group == QUANTIZING_GROUP
    like = Config(
        scheme,
        rows=0,
        columns=0,
        transposed_b=layout == "column",
        fragments=problem.b.is_repacked,
        quantizes=problem.b.is_repacked and is_rounded_in_place and not problem.groups,
        streams=bool(problem.ready_rows),
        functions=Functions.of(problem),
        grouped=bool(problem.groups),
    )
    shared = (
        math.gcd(SCALE_BLOCK, problem.n // 2 if problem.gated == "halves" else 0)
        if problem.b.scale == "block"
        else 1
        if problem.b.scale == "group"
        else 0
    )
    return Prototype(like._replace(tma_store=_allows_tma_store(problem, like)), shared)


def has_vector_rows(problem: Problem) -> bool:
    """Whether the result's rows are contiguous and 16-byte aligned."""
    return problem.out.layout != "column" and costs.line_alignment(problem.out, problem.out_n) == 16


def _allows_tma_store(problem: Problem, like: Config) -> bool:
    """What csrc_cuda/hopper/tma_output.cuh needs of the result, the bias and the epilogue's tensors."""
    result, bias = problem.out.format, problem.bias
    return (
        has_vector_rows(problem)
        and problem.out_n % 8 == 0
        and result == like.result_format
        and not ((problem.gated or problem.groups) and like.functions.counts()[0])
        and (bias is None or ((bias.layout, bias.format) == ("vector", result) and bias.alignment >= 4))
        and all(
            each.format == result and each.layout in ("packed", "row", "vector") and each.alignment == 16
            for each in (problem.epilogue.tensors if problem.epilogue else ())
        )
    )


def candidates(kind: Prototype, m: int, splits: int) -> Iterator[Config]:
    """The prototype with each tile that can take it. `m` is the tokens of one GEMM, or of one group."""
    like = kind.like
    if like.decodes:
        return _decoding(like, m)
    unswapped = like._replace(tma_store=like.tma_store and splits == 1)
    direct = [each for each in _direct(unswapped) if _shares_scales(each, kind.shared_scales)]
    if like.streams or (direct and m > MAX_SWAPPED_M * (1 + like.grouped)):
        return iter(direct)
    swapped = (_swapped(like, tile) for tile in _swapped_tiles(like, m, splits))
    # With few tokens, a direct tile wins only where there are no swapped ones with spare rows.
    return itertools.chain(swapped, direct * (like.grouped or like.transposed_b))


def _swapped_tiles(like: Config, m: int, splits: int) -> list[Tile]:
    if (like.grouped or m > MAX_SWAPPED_M) and not like.transposed_b:
        return list(SWAPPED_GROUP_TILES)
    tiles = _wide_enough(SWAPPED_TILES + (PROMOTING_TILE,) * like.promotes, like, m)
    if like.transposed_b or splits > 1:
        return tiles
    return tiles + [tile._replace(spare_rows=SPARE_ROWS) for tile in tiles]


def _wide_enough(tiles: Iterable[Tile], like: Config, m: int) -> list[Tile]:
    """Two of the narrowest swapped tiles never beat one of twice the width, but in groups of uneven size."""
    return [tile for tile in tiles if tile.columns > MIN_COLUMNS or m <= MIN_COLUMNS or like.grouped]


def _swapped(like: Config, tile: Tile) -> Config:
    """See csrc_cuda/hopper/transposed_output.cuh, which stores all of a warp's rows or none."""
    has_whole_warps = tile.spare_rows % (WARP_ROWS * like.epilogue.sides) == 0
    tma_store = like.tma_store and has_whole_warps and not like.functions.counts()[0]
    return like._replace(**tile._asdict(), swapped=True, tma_store=tma_store)


def _direct(like: Config) -> Iterator[Config]:
    """Where the tokens are the rows, and wgmma reads both operands as they are stored."""
    scheme = like.scheme
    if like.streams or like.grouped:
        tiles = STREAMED_TILES if like.streams else GROUP_TILES
    elif scheme.scaled:
        tiles = SCALED_TILES
    else:
        tiles = TILES + FINE_TILES * (like.tma_store or bool(like.functions.gated))
    for rows, columns, *_ in tiles:
        # An epilogue's tensor may be the result, so the pieces of a store must not overlap.
        is_irregular = columns > TMA_STORE_COLUMNS and (columns % TMA_STORE_COLUMNS or rows > 128)
        if like.functions.gated:  # each side is whole runs
            is_irregular = columns % (2 * MIN_COLUMNS) or (rows > 128 and not like.tma_store)
        if like.functions.epilogue and is_irregular:
            continue
        if not like.transposed_b or (rows <= 128 and columns in (64, 128, 256)):
            yield like._replace(
                rows=rows,
                columns=columns,
                tma_store=like.tma_store and columns >= like.epilogue.sums * TMA_STORE_COLUMNS,
            )


def _shares_scales(config: Config, shared: int) -> bool:
    """See PromotingMath in csrc_cuda/hopper/promoting.cuh."""
    return not (config.scheme.blocked and shared % config.scale_span)


def _decoding(like: Config, m: int) -> Iterator[Config]:
    """Where the weights are decoded in registers."""
    scheme = like.scheme
    tiles = (
        DECODING_TILES + UNPROMOTED_TILES * (not scheme.blocked)
        if like.fragments or not scheme.weights.group
        else UNPACKED_TILES
    )
    for tile in _wide_enough(tiles, like, m):
        config = _swapped(like._replace(quantizes=False), tile)
        # A group's last tile is half empty on average, which would cost the widest ones more than they gain.
        if _has_registers(config) and not (like.grouped and config.stages_per_line > 1):
            yield config
    if like.quantizes:
        yield _swapped(like, QUANTIZING_TILE)


def _has_registers(config: Config) -> bool:
    """Each further warpgroup or column leaves fewer: too few for some decoders, or the general store."""
    weights = config.scheme.weights
    if config.teams > 2:
        return not (config.grouped and weights.group and weights.bytes == 1)
    if config.stages_per_line > 1:
        return config.tma_store
    return config.tma_store or config.rows <= 128 or config.rows * config.columns < 128 * 128
