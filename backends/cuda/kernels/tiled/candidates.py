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
# For fused operands, which pass through registers. The second has room for more tensors.
FUSED = Tile(128, 128, depth_bytes=128, warps=Warps(2, 4, 1), stages=2, resident=1)
FUSED_MEDIUM = Tile(64, 128, depth_bytes=128, warps=Warps(2, 4, 1), stages=2, resident=1)
FUSED_SMALL = Tile(32, 64, depth_bytes=128, warps=Warps(1, 2, 2), stages=2, resident=2)
TURING_SQUARE = Tile(128, 128, depth_bytes=64, warps=Warps(2, 4, 1), stages=2, resident=1)
TURING_SMALL = Tile(64, 64, depth_bytes=128, warps=Warps(2, 1, 2), stages=2, resident=2)

# Each tile's share of the best rate: the smaller, the more it loads for each instruction.
EFFICIENCY = {
    WIDE: 1,
    SQUARE: 0.98,
    MEDIUM: 0.8,
    SMALL: 0.6,
    THIN: 0.3,
    FUSED: 0.7,
    FUSED_MEDIUM: 0.5,
    FUSED_SMALL: 0.3,
    TURING_SQUARE: 0.8,
    TURING_SMALL: 0.5,
}
FP16_ACCUMULATOR_TILES = (WIDE, SQUARE, TURING_SQUARE)  # the others are not bound by the tensor cores
MAX_FUSED_TENSORS = 3  # of fused operands, whose vectors fit beside FUSED's accumulators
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
        # A fused operand has a loader of its own.
        a = problem.multiplied_a
        loaded = [(a, problem.m)] * (not functions.a) + [(problem.b, problem.n)] * (not functions.b)
        width = min(
            (load_width(operand, problem.k, operand is a and bool(problem.groups)) for operand, _ in loaded),
            default=16,
        )
        ragged = width < 16 or any(_line_bytes(operand, rows, problem.k) % 16 for operand, rows in loaded)
        transposed_a = is_transposed(problem.a) and not functions.a
        transposed_b = is_transposed(problem.b) and not functions.b
        fp16_sums = problem.fp16_sums and not (transposed_a or transposed_b or problem.batch_invariant)
        like = Config(
            scheme,
            MEDIUM,
            transposed_a,
            transposed_b,
            ragged,
            fp16_sums,
            turing,
            functions,
            bool(problem.groups),
        )
        return cls(like, _tiles(like), 1 if not ragged else RAGGED_SLOWDOWN if width else ELEMENTS_SLOWDOWN)

    def config(self, tile: Tile) -> Config:
        """The config with one of the tiles."""
        return self.like._replace(tile=tile, fp16_sums=self.like.fp16_sums and tile in FP16_ACCUMULATOR_TILES)


def _tiles(like: Config) -> tuple[Tile, ...]:
    """The rarer the layout, the fewer its tiles."""
    if like.functions.a or like.functions.b:
        return FUSED if like.operand_tensors <= MAX_FUSED_TENSORS else FUSED_MEDIUM, FUSED_SMALL
    if like.turing:
        return (TURING_SMALL,) if like.ragged else (TURING_SQUARE, TURING_SMALL)
    if like.ragged:
        return (MEDIUM,)
    return (SQUARE, SMALL) if like.transposed_a else (WIDE, SQUARE, MEDIUM, SMALL, THIN)


def is_transposed(operand: Operand) -> bool:
    """Whether it is kept with K across the lines. ldmatrix transposes only 16-bit elements."""
    return operand.layout == "column" and costs.itemsize(operand) == 2


def load_width(operand: Operand, k: int, is_cut: bool = False) -> int:
    """The bytes of its widest aligned load, or 0 if its elements are gathered one by one: `Lines::width`.

    With `is_cut` a tile may start at any row, as in a grouped GEMM.
    """
    has_lines = operand.layout != "column" or (is_transposed(operand) and not is_cut)
    alignment = costs.line_alignment(operand, k) if has_lines else 0
    return next(width for width in (16, 4, 0) if width <= alignment)


def _line_bytes(operand: Operand, rows: int, k: int) -> int:
    return (rows if is_transposed(operand) else k) * costs.itemsize(operand)
