"""The tiles of the Hopper kernel, and which of them can take a problem. Each costs a compilation."""

from collections.abc import Iterator
from typing import NamedTuple

from gemmcore import Problem
from gemmcore.backends.cuda.kernels import costs
from gemmcore.backends.cuda.kernels.hopper.config import TMA_STORE_COLUMNS, Config
from gemmcore.backends.cuda.kernels.scheme import Scheme
from gemmcore.jit import Functions


class Tile(NamedTuple):
    """Rows lie along wgmma's M."""

    rows: int
    columns: int
    teams: int = 1


def _tiles(rows: int, *widths: int, teams: int = 1) -> tuple[Tile, ...]:
    return tuple(Tile(rows, columns, teams) for columns in widths)


# The odd widths share a model's N evenly among the SMs.
TILES = _tiles(64, 16, 32, 48, 64, 128) + _tiles(128, 32, 48, 64, 96, 128, 160, 192, 256)
# Only the usual kind of problem gets these too: one whose result TMA stores.
FINE_TILES = _tiles(128, 80, 112, 144, 176, 208, 224, 240) + _tiles(192, 128, 144)
# For a few tokens, which become the columns.
SWAPPED_TILES = _tiles(64, 16, 32)
MAX_SWAPPED_M = 32
# W8A8 gets fewer. Those for scales that change along K must divide a block of 128 columns.
SCALED_TILES = _tiles(64, 32, 64, 128) + _tiles(128, 32, 64, 128, 256)
UNBLOCKED_TILES = _tiles(64, 48) + _tiles(128, 48, 96, 192)
STREAMED_TILES = _tiles(64, 64) + _tiles(128, 128, 256)

# Where weights are decoded they are the rows. Repacked ones that need no promotion get the most.
DECODING_TILES = _tiles(256, 16) + _tiles(64, 32) + _tiles(128, 32, 64, 128)
REPACKED_TILES = _tiles(64, 16, 32, teams=2) + _tiles(128, 16, teams=2) + _tiles(128, 64, 128)
UNPROMOTED_TILES = (
    *_tiles(64, 16, teams=4),
    *_tiles(64, 64, teams=2),
    *_tiles(128, 32, teams=2),
    *_tiles(64, 128),
    *_tiles(192, 64, 128),
    *_tiles(256, 16, 32),
)
QUANTIZING_TILE = Tile(64, 16, teams=2)


def prototype(problem: Problem) -> Config:
    """A config with no tile yet, and with every option that the problem allows."""
    scheme, layout = Scheme.of(problem), problem.b.layout
    is_rounded_in_place = (problem.quantize_a, problem.a.format) == (problem.b.format, scheme.weights.holder)
    return Config(
        scheme,
        rows=0,
        columns=0,
        transposed_b=layout == "column",
        tma_store=_allows_tma_store(problem, scheme),
        fragments=layout == "fragments",
        quantizes=layout == "fragments" and is_rounded_in_place,
        streams=bool(problem.ready_rows),
        functions=Functions.of(problem),
    )


def has_vector_rows(problem: Problem) -> bool:
    """Whether the result's rows are contiguous and 16-byte aligned."""
    return problem.out.layout != "column" and costs.line_alignment(problem.out, problem.n) == 16


def _allows_tma_store(problem: Problem, scheme: Scheme) -> bool:
    """What csrc_cuda/hopper/tma_output.cuh needs of the result, the bias and the epilogue's tensors."""
    result, bias = problem.out.format, problem.bias
    return (
        has_vector_rows(problem)
        and problem.n % 8 == 0
        and scheme.a == scheme.b
        and result == ("bf16" if scheme.scaled else scheme.a)
        and (bias is None or ((bias.layout, bias.format) == ("vector", result) and bias.alignment >= 4))
        and all(
            each.format == result and each.layout in ("packed", "row", "vector") and each.alignment == 16
            for each in (problem.epilogue.tensors if problem.epilogue else ())
        )
    )


def candidates(like: Config, m: int, splits: int) -> Iterator[Config]:
    """The prototype with each tile that can take it."""
    return _decoding(like) if like.decodes else _direct(like, m, like.tma_store and splits == 1)


def _direct(like: Config, m: int, tma_store: bool) -> Iterator[Config]:
    """Where wgmma reads both operands as they are stored."""
    scheme = like.scheme
    if m <= MAX_SWAPPED_M and not scheme.blocked and not like.streams:
        for tile in SWAPPED_TILES:
            yield like._replace(rows=tile.rows, columns=tile.columns, swapped=True, tma_store=False)
    if like.streams:
        tiles = STREAMED_TILES
    elif scheme.scaled:
        tiles = SCALED_TILES + UNBLOCKED_TILES * (not scheme.blocked)
    else:
        tiles = TILES + FINE_TILES * tma_store
    for rows, columns, _ in tiles:
        # An epilogue's tensor may be the result, so the pieces of a store must not overlap.
        is_irregular = columns > TMA_STORE_COLUMNS and (columns % TMA_STORE_COLUMNS or rows > 128)
        if like.functions.epilogue and is_irregular:
            continue
        if not like.transposed_b or (rows <= 128 and columns in (64, 128, 256)):
            yield like._replace(
                rows=rows, columns=columns, tma_store=tma_store and columns >= TMA_STORE_COLUMNS
            )


def _decoding(like: Config) -> Iterator[Config]:
    """Where the weights are decoded in registers."""
    repacked = REPACKED_TILES + UNPROMOTED_TILES * (not like.scheme.block)
    for rows, columns, teams in repacked if like.fragments else DECODING_TILES:
        yield like._replace(rows=rows, columns=columns, teams=teams, swapped=True, quantizes=False)
    if like.quantizes:
        rows, columns, teams = QUANTIZING_TILE
        yield like._replace(rows=rows, columns=columns, teams=teams, swapped=True)
