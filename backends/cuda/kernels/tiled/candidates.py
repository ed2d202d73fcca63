"""The tiles of the tiled kernel, and which of them can take a problem. Each costs a compilation."""

from typing import NamedTuple

from gemmcore import Operand, Problem
from gemmcore.backends.cuda.kernels import costs
from gemmcore.backends.cuda.kernels.scheme import Scheme
from gemmcore.backends.cuda.kernels.tiled.config import Config, Tile, Warps
from gemmcore.jit import Functions

WIDE = Tile(128, 256, depth_bytes=128, warps=Warps(2, 4, 1), stages=3, resident=1)
SQUARE = Tile(128, 128, depth_bytes=128, warps=Warps(2, 2, 1), stages=3, resident=2)
MEDIUM = Tile(64, 128, depth_bytes=128, warps=Warps(2, 2, 1), stages=4, resident=2)
SMALL = Tile(64, 64, depth_bytes=128, warps=Warps(2, 1, 2), stages=6, resident=2)
THIN = Tile(16, 64, depth_bytes=256, warps=Warps(1, 1, 4), stages=4, resident=2)
# For operands that pass through registers. The second has room for partial sums, or for more tensors.
DECODING = Tile(128, 128, depth_bytes=128, warps=Warps(2, 4, 1), stages=2, resident=1)
DECODING_BLOCKED = Tile(64, 128, depth_bytes=128, warps=Warps(2, 4, 1), stages=2, resident=1)
DECODING_SMALL = Tile(32, 64, depth_bytes=128, warps=Warps(1, 2, 2), stages=2, resident=2)
TURING_SQUARE = Tile(128, 128, depth_bytes=64, warps=Warps(2, 4, 1), stages=2, resident=1)
TURING_SMALL = Tile(64, 64, depth_bytes=128, warps=Warps(2, 1, 2), stages=2, resident=2)

# Each tile's share of the best rate: the smaller, the more it loads for each instruction.
EFFICIENCY = {
    WIDE: 1,
    SQUARE: 0.98,
    MEDIUM: 0.8,
    SMALL: 0.6,
    THIN: 0.3,
    DECODING: 0.7,
    DECODING_BLOCKED: 0.5,
    DECODING_SMALL: 0.3,
    TURING_SQUARE: 0.8,
    TURING_SMALL: 0.5,
}
FP16_ACCUMULATOR_TILES = (WIDE, SQUARE, TURING_SQUARE)  # the others are not bound by the tensor cores
MAX_DECODING_TENSORS = 3  # of fused operands, whose vectors fit beside DECODING's accumulators
# How many times longer a stage takes with ragged lines, and with loads of single elements.
RAGGED_SLOWDOWN, ELEMENTS_SLOWDOWN = 2.6, 7.5


class Candidates(NamedTuple):
    """The configs that can take a problem."""

    like: Config
    """With any of the tiles, and with every option that the problem allows."""
    tiles: tuple[Tile, ...]
    slowdown: float = 1

    @classmethod
    def of(cls, turing: bool, problem: Problem) -> "Candidates":
        scheme, functions = Scheme.of(problem), Functions.of(problem)
        if scheme.scaled:
            tiles = DECODING_BLOCKED if scheme.block else DECODING, DECODING_SMALL
            return cls(Config(scheme, tiles[0], functions=functions), tiles)
        # A fused operand has a loader of its own.
        loaded = [(problem.a, problem.m)] * (not functions.a) + [(problem.b, problem.n)] * (not functions.b)
        width = min((load_width(operand, problem.k) for operand, _ in loaded), default=16)
        ragged = width < 16 or any(_line_bytes(operand, rows, problem.k) % 16 for operand, rows in loaded)
        transposed_a = is_transposed(problem.a) and not functions.a
        transposed_b = is_transposed(problem.b) and not functions.b
        fp16_sums = problem.fp16_sums and not (transposed_a or transposed_b or problem.batch_invariant)
        like = Config(scheme, MEDIUM, transposed_a, transposed_b, ragged, fp16_sums, turing, functions)
        return cls(
            like, _unscaled_tiles(like), 1 if not ragged else RAGGED_SLOWDOWN if width else ELEMENTS_SLOWDOWN
        )

    def config(self, tile: Tile) -> Config:
        """The config with one of the tiles. A stage must lie within one block of scales."""
        like = self.like
        depth_bytes = min(tile.depth_bytes, 2 * like.scheme.block or tile.depth_bytes)
        fp16_sums = like.fp16_sums and tile in FP16_ACCUMULATOR_TILES
        return like._replace(tile=tile._replace(depth_bytes=depth_bytes), fp16_sums=fp16_sums)


def _unscaled_tiles(like: Config) -> tuple[Tile, ...]:
    """The rarer the layout, the fewer its tiles."""
    if like.functions.a or like.functions.b:
        return DECODING if like.operand_tensors <= MAX_DECODING_TENSORS else DECODING_BLOCKED, DECODING_SMALL
    if like.turing:
        return (TURING_SMALL,) if like.ragged else (TURING_SQUARE, TURING_SMALL)
    if like.ragged:
        return (MEDIUM,)
    return (SQUARE, SMALL) if like.transposed_a else (WIDE, SQUARE, MEDIUM, SMALL, THIN)


def is_transposed(operand: Operand) -> bool:
    """Whether it is kept with K across the lines. ldmatrix transposes only 16-bit elements."""
    return operand.layout == "column" and costs.itemsize(operand) == 2


def load_width(operand: Operand, k: int) -> int:
    """The bytes of its widest aligned load, or 0 if its elements are gathered one by one: `Lines::width`."""
    has_lines = operand.layout != "column" or is_transposed(operand)
    alignment = costs.line_alignment(operand, k) if has_lines else 0
    return next(width for width in (16, 4, 0) if width <= alignment)


def _line_bytes(operand: Operand, rows: int, k: int) -> int:
    return (rows if is_transposed(operand) else k) * costs.itemsize(operand)
