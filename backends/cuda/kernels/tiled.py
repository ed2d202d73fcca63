"""The mma.sync kernels: any sizes and layouts. csrc_cuda/tiled/tiled.cu says how they work."""

import functools
import itertools
import math

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Support, Target, Verified
from gemmcore._base.caches import CAPACITY
from gemmcore.backends.cuda.kernels import costs, tiled_launch
from gemmcore.backends.cuda.kernels.scheme import BYTES, Scheme
from gemmcore.backends.cuda.kernels.tiled_launch import Config, Tile, is_transposed
from gemmcore.backends.cuda.runtime.compiler import RUN_ON_HOPPER, check_available
from gemmcore.formats._names import FLOATS, own_or_fp32
from gemmcore.jit.functions import Functions
from gemmcore.plugin import by_members, member

WIDE = Tile(128, 256, 128, (2, 4, 1), 3, 1)
SQUARE = Tile(128, 128, 128, (2, 2, 1), 3, 2)
MEDIUM = Tile(64, 128, 128, (2, 2, 1), 4, 2)
SMALL = Tile(64, 64, 128, (2, 1, 2), 6, 2)
THIN = Tile(16, 64, 256, (1, 1, 4), 4, 2)
DECODING = Tile(128, 128, 128, (2, 4, 1), 2, 1)
DECODING_BLOCKED = Tile(64, 128, 128, (2, 4, 1), 2, 1)  # with two sets of sums
DECODING_SMALL = Tile(32, 64, 128, (1, 2, 2), 2, 2)
TURING_SQUARE = Tile(128, 128, 64, (2, 4, 1), 2, 1)
TURING_SMALL = Tile(64, 64, 128, (2, 1, 2), 2, 2)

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
SPLITS = (1, 2, 4, 8, 16)


def flipped(problem: Problem) -> Problem:
    """A column-major result is the row-major one of the operands' other order."""
    if (
        problem.out.layout != "column"
        or Scheme.of(problem).scaled
        or problem.fusions
        or problem.batch_invariant
    ):
        return problem
    return problem.model_copy(update={"m": problem.n, "n": problem.m, "a": problem.b, "b": problem.a})


def plan(turing: bool, problem: Problem, target: Target) -> tuple[float, Config, int]:
    """The least estimated time, with its config and number of splits."""
    problem, scheme = flipped(problem), Scheme.of(problem)
    functions = Functions.of(problem)
    if scheme.scaled:
        large = DECODING_BLOCKED if scheme.block else DECODING
        time, tile, splits = _choose((large, DECODING_SMALL), 1, turing, problem, target)
        depth_bytes = min(tile.depth_bytes, 2 * scheme.block or tile.depth_bytes)
        return time, Config(scheme, tile._replace(depth_bytes=depth_bytes), functions=functions), splits
    # A fused operand has a loader of its own.
    sides = [
        each
        for each, fused in (((problem.a, problem.m), functions.a), ((problem.b, problem.n), functions.b))
        if not fused
    ]
    width = min((tiled_launch.load_width(operand, problem.k) for operand, _ in sides), default=16)
    lengths = [
        (rows if is_transposed(operand) else problem.k) * costs.itemsize(operand) for operand, rows in sides
    ]
    ragged = width < 16 or any(length % 16 for length in lengths)
    transposed = is_transposed(problem.a) and not functions.a, is_transposed(problem.b) and not functions.b

    # The rarer the layout, the fewer its tiles: each costs a compilation.
    tiles: tuple[Tile, ...]
    if functions.a or functions.b:
        tiles = (DECODING if sum(functions.counts()[1:]) <= 3 else DECODING_BLOCKED, DECODING_SMALL)
    elif turing:
        tiles = (TURING_SMALL,) if ragged else (TURING_SQUARE, TURING_SMALL)
    else:
        tiles = (
            (MEDIUM,) if ragged else (SQUARE, SMALL) if transposed[0] else (WIDE, SQUARE, MEDIUM, SMALL, THIN)
        )
    slowness = 1 if not ragged else 2.6 if width else 7.5
    time, tile, splits = _choose(tiles, slowness, turing, problem, target)
    fp16_sums = problem.fp16_sums and tile in (WIDE, SQUARE, TURING_SQUARE)
    fp16_sums &= not (any(transposed) or problem.batch_invariant)
    return time, Config(scheme, tile, *transposed, ragged, fp16_sums, turing, functions), splits


def _choose(
    tiles: tuple[Tile, ...], slowness: float, turing: bool, problem: Problem, target: Target
) -> tuple[float, Tile, int]:
    def best(work: costs.Work, order: tuple[tuple[Tile, ...], int | None]) -> tuple[float, Tile, int]:
        return _best(order[0], slowness, work, Scheme.of(problem), order[1], turing, target)

    work = costs.Work.of(problem)
    tiles = tuple(tile for tile in tiles if tile.shared_bytes <= target.shared_memory)
    if not problem.batch_invariant:
        return best(work, (tiles, problem.split_k))
    alike = (tuple(other for other in tiles if other.k_order == tile.k_order) for tile in tiles)
    orders = itertools.product(dict.fromkeys(alike), SPLITS)
    return best(work, costs.best_fixed_order(orders, work, lambda *choice: best(*choice)[0]))


@functools.lru_cache(CAPACITY)
def _best(
    tiles: tuple[Tile, ...],
    slowness: float,
    work: costs.Work,
    scheme: Scheme,
    forced: int | None,
    turing: bool,
    target: Target,
) -> tuple[float, Tile, int]:
    rates, memory = costs.rates(target), work.memory_us(target)
    options = []
    for tile in tiles:
        count = work.batch * math.ceil(work.m / tile.rows) * math.ceil(work.n / tile.columns)
        stage = slowness * tile.rows * tile.columns * tile.depth_bytes / 2 / (rates.mma * EFFICIENCY[tile])
        if slowness > 1 and count < target.multiprocessors:
            stage *= 2  # with nothing to hide the loads behind
        # Unless forced, splitting stops at two blocks to a multiprocessor, which bounds the scratch memory.
        for splits in (
            [forced] if forced else (s for s in SPLITS if s == 1 or s * count <= 2 * target.multiprocessors)
        ):
            block = (
                math.ceil(work.k * BYTES[scheme.multiplied] / tile.depth_bytes / splits) * stage
                + tile.rows * tile.columns / 8192
            )
            time = 2.5 + costs.overlapped(math.ceil(count * splits / target.multiprocessors) * block, memory)
            if not tiled_launch.uses_cluster(turing, splits, target):
                time += 2.5 + 8 * splits * work.batch * work.m * work.n / rates.memory
            elif splits > 1:
                time += 0.6 + 0.3 * splits
            options.append((time, tile, splits))
    return min(options)


def estimate_us(turing: bool, problem: Problem, target: Target) -> float:
    return plan(turing, problem, target)[0]


def build(turing: bool, problem: Problem, target: Target) -> Launch:
    _, config, splits = plan(turing, problem, target)
    launch = tiled_launch.build(config, splits, flipped(problem), target)
    if flipped(problem) is problem:
        return launch
    return lambda spec, out: launch(
        GemmSpec(spec.b, spec.a, None if spec.bias is None else spec.bias.expand(out.shape).mT), out.mT
    )


def _kernel(name: str, turing: bool, priority: int, summary: str, *verified: Verified) -> Kernel:
    floats = own_or_fp32("fp16") if turing else own_or_fp32("fp16", "bf16")
    anything, size = Access.any(), Dim(max=2**29)  # indices within a dimension are 32-bit; offsets are 64-bit
    support = Support(
        archs=("sm_75+" if turing else "sm_80+",),
        formats=(*floats, ("int8", "int8", "int32")),
        m=size,
        n=size,
        k=size,
        a=anything,
        b=anything,
        out=anything,
        bias=anything,
        batch_dims=None,
        bias_formats=FLOATS,
        fp16_sums=True,
        split_k=Dim(),
        epilogues=True,
        fused_operands=not turing,
        batch_invariant=True,
    )
    return Kernel(
        name,
        support,
        functools.partial(by_members, functools.partial(build, turing), 2),
        priority,
        summary=summary,
        config=lambda problem, target: plan(turing, member(problem, 2), target)[1],
        check_available=check_available,
        precompiles=True,
        verified=(RUN_ON_HOPPER, *verified),
    )


AMPERE = _kernel(
    "cuda.tiled",
    False,
    30,
    "Any sizes and layouts on Ampere and later: cp.async, ldmatrix and mma.sync.",
    *(
        Verified(arch, "compiled", "its configs are among those run on sm_90")
        for arch in ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120")
    ),
)
TURING = _kernel(
    "cuda.tiled_sm75",
    True,
    20,
    "The same kernel with only Turing's instructions, which have no bf16.",
    Verified("sm_75", "compiled", "its configs are those run on sm_90"),
)
