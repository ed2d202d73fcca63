"""Any sizes and layouts. csrc_hip/tiled.hip says how it works."""

import functools
import math
from typing import Any, NamedTuple

import torch

from gemmcore import Access, Bound, Dim, GemmSpec, Kernel, Launch, Problem, Target
from gemmcore._problem.problem import LAYOUTS
from gemmcore._spec.ready import consumers, first_tile_row
from gemmcore.backends.rocm.kernels import fp8, gemm, shards
from gemmcore.backends.rocm.runtime import compiler
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Argument, Program
from gemmcore.formats._names import DTYPES, FLOATS, Formats, own_or_fp32
from gemmcore.formats._quantized import stored
from gemmcore.jit.functions import Functions
from gemmcore.plugin import by_members

LARGE, SMALL = (128, 128), (32, 64)
MAX_SIZE = 2**29  # indices within a dimension are 32-bit
THREADS = 256
STAGE_BYTES = 128
BAND = 8  # tiles
MIN_SHARE_STAGES = 8  # fewer save less than the second launch costs
TICKS_PER_S = 10**8


class Config(NamedTuple):
    format: str
    scaled: bool
    tile: tuple[int, int]
    shuffled: bool
    functions: Functions
    transposed: tuple[bool, bool]
    shared: bool
    """These two are set by the arguments, so they cost no compilation; but each way is checked apart."""

    def program(self) -> Program:
        _, a, b = (gemm.MATRIX * max(1, count) for count in self.functions.counts())
        constants = {
            "kScaled": self.scaled,
            "kTokens": self.tile[0],
            "kRows": self.tile[1],
            "kShuffled": self.shuffled,
        }
        parameters = f"{{{a}}} {{{b}}} {{PQi}} {{IIIIII}} iP"
        return gemm.program("tiled", 4, parameters, self.format, self.functions, **constants)


def _tiles(problem: Problem, tile: tuple[int, int]) -> int:
    return max((1, *problem.batch[-1:])) * math.ceil(problem.m / tile[0]) * math.ceil(problem.n / tile[1])


def _tile(problem: Problem, target: Target) -> tuple[int, int]:
    """The large one where it fills half the chip, unless fused operands need its registers."""
    fills = min(problem.m, problem.n) > 64 and 2 * _tiles(problem, LARGE) >= target.multiprocessors
    return LARGE if fills and sum(Functions.of(problem).counts()[1:]) <= 3 else SMALL


def shares(problem: Problem, target: Target) -> int:
    """Unless forced, as many as there are CUs to spare. So the partial sums are at most 8 KB for each CU."""
    stages = problem.k * DTYPES[problem.b.format].itemsize // STAGE_BYTES
    spare = 1 if problem.ready_rows else target.multiprocessors // _tiles(shards.model(problem), SMALL)
    return problem.split_k or max(1, min(spare, stages // MIN_SHARE_STAGES))


def choose_config(problem: Problem, target: Target) -> Config:
    name, layouts = problem.b.format, (problem.a.layout, problem.b.layout)
    return Config(
        name,
        name not in FLOATS and problem.out.format != "int32",
        _tile(problem, target),
        layouts[1] == "shuffled",
        Functions.of(problem),
        (layouts[0] == "column", layouts[1] == "column"),
        shares(problem, target) > 1,
    )


def _resident_workgroups(program: Program, target: Target) -> int:
    """On one CU, by the registers and the LDS that the compiler has used."""
    facts = compiler.metadata(compiler.assembly(program, target.arch), program.entry)
    lanes = compiler.number(facts, "wavefront_size")
    # Each of four SIMDs has so many registers for a lane, given out in such steps, and room for 8 waves.
    registers, step = (512, 8) if lanes == 64 else (1536, 24)
    waves = 4 * min(8, registers // step // math.ceil(compiler.number(facts, "vgpr_count") / step))
    return max(
        1,
        min(
            waves * lanes // THREADS,
            target.shared_memory // compiler.number(facts, "group_segment_fixed_size"),
        ),
    )


def workgroups(problem: Problem, target: Target) -> int:
    config, processors = choose_config(problem, target), target.multiprocessors
    if problem.ready_rows:  # one to a CU, or the dispatcher might not leave whole CUs free
        room = consumers(processors)
    else:
        room = processors * _resident_workgroups(config.program(), target)
    return min(shares(problem, target) * _tiles(problem, config.tile), room)


def build(problem: Problem, target: Target) -> Launch:
    config, count = choose_config(problem, target), shares(problem, target)
    program, tile_rows = config.program(), config.tile[0]
    pieces, grid = count * _tiles(problem, config.tile), workgroups(problem, target)
    start, result = launcher(program, target, [grid]), gemm.result(problem, target)
    band = max(1, min(BAND, (problem.ready_rows or BAND * tile_rows) // tile_rows))

    def multiply(spec: GemmSpec, out: torch.Tensor, partials: torch.Tensor | None) -> None:
        ready = spec.ready
        waiting = (ready.flags, int(ready.timeout_s * TICKS_PER_S), ready.rows) if ready else (None, 0, 0)
        work = pieces, math.prod(problem.batch), count, band, ready and first_tile_row(ready, tile_rows), grid
        start(*result(spec, out), *_operand(spec.a), *_operand(spec.b), *waiting, *work, problem.k, partials)

    return fp8.quantizing(shards.summed(multiply, count, problem, target), problem, target)


def _operand(operand: Any) -> list[Argument]:
    return gemm.matrices(operand.tensors if isinstance(operand, Bound) else [stored(operand)])


def _kernel(
    name: str, summary: str, archs: tuple[str, ...], formats: tuple[Formats, ...], **clauses: object
) -> Kernel:
    size, anything = Dim(max=MAX_SIZE), Access.any()
    usual = {
        "n": size,
        "k": size,
        "batch_dims": None,
        "a": anything,
        "b": anything,
        "split_k": Dim(),
        "batch_invariant": True,
        "a_scales": ("tensor", "row"),
        "b_scales": ("tensor", "row"),
    }
    any_batch = functools.partial(by_members, build, 1)
    return gemm.kernel(
        name, MAX_SIZE, 30, summary, choose_config, any_batch, archs=archs, formats=formats, **usual | clauses
    )


_PLAIN = (*own_or_fp32("fp16", "bf16"), *(("int8", "int8", result) for result in ("int32", *FLOATS)))
MFMA = _kernel(
    "rocm.tiled",
    "Any sizes and layouts: persistent workgroups, stages in swizzled LDS, and MFMA.",
    gemm.ARCHS,
    _PLAIN,
    b=Access(layouts=(*LAYOUTS, "shuffled"), alignment=1),
    fused_operands=True,
    ready=True,
)
WMMA = _kernel(
    "rocm.tiled_wmma",
    "The same kernel on RDNA3, in waves of 32.",
    ("gfx1100",),
    _PLAIN,
    fused_operands=True,
    ready=True,
)
E4M3 = _kernel("rocm.tiled_fp8", "The same kernel for FP8.", ("gfx942", "gfx950"), **fp8.clauses("fp8_e4m3"))
FNUZ = _kernel(
    "rocm.tiled_fnuz", "The same for gfx942's own FP8.", ("gfx942",), **fp8.clauses("fp8_e4m3fnuz")
)
