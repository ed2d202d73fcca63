"""Few tokens, in any formats. csrc_hip/kernels/decode.hip says how it works."""

import math
import secrets
from typing import NamedTuple

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.rocm import formats
from gemmcore.backends.rocm.archs import architecture
from gemmcore.backends.rocm.kernels import common, costs, operands, prologue, tokens
from gemmcore.backends.rocm.kernels.common import TILE
from gemmcore.backends.rocm.kernels.epilogue import Epilogue, result_struct
from gemmcore.backends.rocm.kernels.operands import STORED, Product
from gemmcore.backends.rocm.kernels.prologue import Prologue
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.jit import I32, POINTER, U32, U64, Struct
from gemmcore.plugin import token_bucket

WAVES, ROWS = 4, 2 * TILE
LINE_BITS = 1024  # of a row of weights, in one turn of a wave
TOKEN_REGISTERS = 64  # of a lane, for the activations of one turn
MAX_SCALED_DEPTH = 128  # of a turn in waves of 32, where the activations' scales take registers too
WORKGROUPS_PER_CU = 1.5  # that split-K aims at, for one tile of tokens
MAX_SPLITS = 64
# A prepared weight's K is compiled in if it is as layers have it. Each length costs a compilation.
MIN_COMPILED_K, COMPILED_K_MULTIPLE = 2048, 64
EFFICIENCY = costs.Efficiency(memory=0.7, matrix=0.2)

_TAG = secrets.randbits(56) << 8  # csrc_hip/schedule/arrivals.h


class Config(NamedTuple):
    product: Product
    token_tiles: int
    depth: int
    length: int
    quantizes: bool
    threads: int
    prologue: Prologue | None
    is_split: bool
    """Set by the arguments, so it costs no compilation; but both ways are checked."""

    def program(self) -> Program:
        arguments = Struct(
            result=result_struct(self.product.functions),
            a=STORED,
            b=STORED,
            tokens=tokens.struct(self.product.grouped),
            partials=POINTER,
            arrivals=POINTER,
            tag=U64,
            splits=U32,
            split_length=I32,
            k=I32,
            rounding=U32,
            always_widens=I32,
        )
        return common.program(
            "decode",
            self.threads,
            arguments,
            self.product.functions,
            **self.product.config(),
            kDepth=self.depth,
            kTokenTiles=self.token_tiles,
            kWaves=WAVES,
            kQuantizes=self.quantizes,
            kLength=self.length,
        )


def _token_tile_counts(problem: Problem, target: Target) -> tuple[int, ...]:
    """Each costs a compilation."""
    matrix = architecture(target).matrix
    if matrix == "cdna":
        return (1, 4) if problem.is_quantized or problem.batch_invariant else (1, 4, 8)
    most = 2 if matrix == "rdna3" else 4  # a lane has 256 registers, and on RDNA3 holds all of a tile's k
    return 1, most // 2 if formats.group_scale(problem.multiplied_a) else most


def _token_tiles(problem: Problem, target: Target) -> int:
    """Real groups are uneven, so there a tile has room for twice the mean."""
    m = costs.tokens_per_weight(problem)[1] * (2 if problem.groups else 1)
    counts = _token_tile_counts(problem, target)
    return next((each for each in counts if min(m, token_bucket(problem.m)) <= each * TILE), counts[-1])


def _depth(problem: Problem, target: Target) -> int:
    """A cache line of each row, if the tokens' registers allow. It sets the order of the sum."""
    row, rest = architecture(target), prologue.after(problem, target)
    tiles = (
        _token_tile_counts(problem, target)[-1] if problem.batch_invariant else _token_tiles(problem, target)
    )
    lanes_along_k = 1 if row.matrix == "rdna3" else row.wave_size // TILE
    a, b = formats.Side.of(rest.a), formats.Side.of(rest.b)
    deepest = TOKEN_REGISTERS * 32 * lanes_along_k // (a.bits * tiles)
    if a.span and row.matrix != "cdna":
        deepest = min(deepest, MAX_SCALED_DEPTH)
    return min(LINE_BITS // b.bits, deepest)


def _quantizes_in_the_lanes(problem: Problem, target: Target) -> bool:
    """It saves a launch, but is done again by each workgroup."""
    is_fp4 = problem.quantize_a and formats.kind_of(problem, target) == formats.FP4
    return bool(is_fp4) and problem.a.format == "bf16" and problem.m <= TILE


def _tiles(problem: Problem, target: Target) -> int:
    return tokens.slots(problem, _token_tiles(problem, target) * TILE) * math.ceil(problem.n / ROWS)


def split_length(problem: Problem, target: Target) -> int:
    """For as many splits as there are CUs to spare, if each wave still gets a turn."""
    m = costs.INVARIANT_TOKENS if problem.batch_invariant else token_bucket(problem.m)
    tiles = math.ceil(problem.n / ROWS) * math.ceil(m / TILE)
    count = 1 if problem.groups else int(WORKGROUPS_PER_CU * target.multiprocessors / tiles)
    turns = WAVES * _depth(problem, target)
    return math.ceil(problem.k / max(1, min(count, MAX_SPLITS)) / turns) * turns


def choose_config(problem: Problem, target: Target) -> Config:
    quantizes = _quantizes_in_the_lanes(problem, target)
    is_layer = problem.prepared and problem.k >= MIN_COMPILED_K and problem.k % COMPILED_K_MULTIPLE == 0
    return Config(
        product=Product.of(problem if quantizes else prologue.after(problem, target), target),
        token_tiles=_token_tiles(problem, target),
        depth=_depth(problem, target),
        length=problem.k if is_layer else 0,
        quantizes=quantizes,
        threads=WAVES * architecture(target).wave_size,
        prologue=Prologue.of(problem),
        is_split=split_length(problem, target) < problem.k,
    )


def _partial_words(problem: Problem, target: Target) -> int:
    """Even, so that the counters after them are aligned."""
    splits = math.ceil(problem.k / split_length(problem, target))
    return 0 if splits == 1 else -(-splits * problem.m * problem.n // 2) * 2


def scratch(problem: Problem, target: Target) -> int:
    words = _partial_words(problem, target)
    return prologue.scratch(problem) + (words and 4 * words + 8 * _tiles(problem, target))


def build(problem: Problem, target: Target) -> Launch:
    if _quantizes_in_the_lanes(problem, target):
        return _build_product(problem, target)
    return prologue.built(_build_product, problem, target)


def _build_product(problem: Problem, target: Target) -> Launch:
    config, length = choose_config(problem, target), split_length(problem, target)
    program, tiles, splits = config.program(), _tiles(problem, target), math.ceil(problem.k / length)
    start, words = launcher(program, target, [tiles, splits]), _partial_words(problem, target)
    pack = common.packer(
        program,
        tag=_TAG,
        splits=splits,
        split_length=length,
        k=problem.k,
        rounding=formats.FORMATS[problem.b.format].roundings.get(problem.rounding, 0),
        always_widens=problem.batch_invariant,
    )
    result, slots = (
        Epilogue(problem).packer(formats.gain(problem, target)),
        tokens.packer(problem, config.token_tiles * TILE),
    )
    a, b = operands.packer(problem.a), operands.packer(problem.b)

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        room = out.new_empty(words + 2 * tiles, dtype=torch.int32) if words else None
        address = 0 if room is None else room.data_ptr()
        packed = pack(
            result=result(spec, out),
            a=a(spec.a),
            b=b(spec.b),
            tokens=slots(spec),
            partials=address,
            arrivals=address + 4 * words,
        )
        start(packed, spec, out, room)

    return operands.within_reach(launch, problem)


def estimate(problem: Problem, target: Target) -> float:
    return costs.roofline_us(problem, target, EFFICIENCY, _token_tiles(problem, target) * TILE)
