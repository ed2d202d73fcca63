"""One row of `a` on Hopper. csrc_cuda/gemv/gemv.cu says how it works."""

import math
import struct
from typing import NamedTuple

import torch

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Target
from gemmcore.backends.cuda.kernels import costs, decode, epilogue
from gemmcore.backends.cuda.kernels.scheme import BYTES, Scheme
from gemmcore.backends.cuda.runtime.compiler import RUN_ON_HOPPER, Program, check_available
from gemmcore.backends.cuda.runtime.driver import launcher
from gemmcore.formats._names import DTYPES, FLOATS, MX_BLOCK
from gemmcore.formats._quantized import stored
from gemmcore.jit.functions import PLAIN, Functions

NARROW_ROWS = 8  # for each multiprocessor: with fewer, a block's own time counts and not the memory's
PIECE_ROWS, PIECE_K = 16, 128  # what a warp takes of MXFP4 at a time


class Config(NamedTuple):
    scheme: Scheme
    warps: int
    rows: int
    loads: int
    """In a round: of vectors of each row by a thread, or for MXFP4 of pieces by a warp."""
    repacked: bool = False
    functions: Functions = PLAIN

    @property
    def round_k(self) -> int:
        return (
            self.warps
            * self.loads
            * (PIECE_K if self.scheme.b == "mxfp4" else int(512 / BYTES[self.scheme.b]))
        )

    def program(self) -> Program:
        scheme, a = self.scheme, self.scheme.a.capitalize()
        if scheme.b == "mxfp4":
            sums = f"Fp4Sums<{'Repacked' if self.repacked else 'Plain'}Piece, {self.warps}, {self.loads}>"
        else:
            b = "FromE4m3<Fp16, true>" if scheme.scaled else f"Stored<{a}>"
            sums = f"RowSums<{a}, {b}, {self.warps}, {self.rows}, {self.loads}>"
        arguments = struct.Struct(f"PPq2i iI {epilogue.layout(scheme.scaled, self.functions)}")
        name = f"Gemv<{sums}, {scheme.epilogue}>"
        return Program("gemv/gemv.cu", name, 32 * self.warps, arguments, functions=self.functions)


def choose_config(problem: Problem, target: Target) -> Config:
    """Few enough threads that a row keeps all busy, and enough that it takes them few rounds of loads."""
    scheme = Scheme.of(problem)
    vectors, is_narrow = problem.k * BYTES[scheme.b] / 16, problem.n < NARROW_ROWS * target.multiprocessors
    if scheme.b == "mxfp4":
        # A multiprocessor holds 3, 6 or 9 such blocks, and a short second wave would cost the most.
        blocks = problem.n / PIECE_ROWS / target.multiprocessors
        warps = 16 if blocks <= 3 and vectors > 32 else 4 if 6 < blocks <= 9 or vectors <= 16 else 8
        sizes = warps, PIECE_ROWS, 2 if warps == 4 and vectors > 16 else 1
    elif vectors <= 128:
        sizes = 4, 4, 1
    elif scheme.scaled:  # more rows share the work of widening the activations
        sizes = (16, 2, 1) if is_narrow else (4, 4, 1) if vectors <= 512 else (8, 4, 1)
    elif vectors > (512 if is_narrow else 1024):
        sizes = 8, 1, 4
    else:
        sizes = 8, 2, 1 if vectors <= 256 else 2
    return Config(scheme, *sizes, problem.b.layout == "fragments", Functions.of(problem))


def estimate_us(problem: Problem, target: Target) -> float:
    """Bound by memory; or by the warps' instructions, where rows are short; or by the rounds of one block."""
    config = choose_config(problem, target)
    rounds = math.ceil(problem.k / config.round_k)
    vectors = problem.n * rounds * config.round_k * BYTES[config.scheme.b] / 16 / target.multiprocessors
    return 0.5 + max(costs.Work.of(problem).memory_us(target), vectors / 4000, 0.5 * rounds)


def build(problem: Problem, target: Target) -> Launch:
    config = choose_config(problem, target)
    program, size = config.program(), BYTES[config.scheme.b]
    start = launcher(program, target, (math.ceil(problem.n / config.rows), 1), overlap=True)
    is_long = problem.n * problem.k * size > decode.SHORT_BLOCK_BYTES * target.multiprocessors
    prefetched = target.multiprocessors * decode.PREFETCH_BYTES * (2 if is_long else 1)
    early_row = int(min(problem.k, config.round_k) * size)
    early = prefetched // (config.rows * early_row), early_row * (PIECE_ROWS if config.repacked else 1)
    pack, gain, scaled = program.arguments.pack, epilogue.gain(problem, "bf16"), config.scheme.scaled
    sizes, out_format = (problem.n, problem.k, *early), epilogue.FORMAT_CODES[DTYPES[problem.out.format]]
    packed_strides = (
        (int(problem.k * size), 1) if problem.b.layout == problem.out.layout == "packed" else None
    )

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a, b, bias = spec.a, stored(spec.b) if scaled else spec.b, epilogue.matrix(spec.bias)
        b_row, out_column = packed_strides or (b.stride(0) * b.itemsize, out.stride(1))
        tensors = epilogue.tensors(spec.epilogue) if spec.epilogue else ()
        scales = epilogue.scales(a, spec.b, gain) if scaled else ()
        result = out.data_ptr(), 0, out_column, out_format
        start(pack(a.data_ptr(), b.data_ptr(), b_row, *sizes, *tensors, *result, *bias, *scales))

    return launch


def _kernel(name: str, summary: str, **clauses: object) -> Kernel:
    return Kernel(
        name,
        decode.HOPPER.support.replace(m=Dim(max=1), **clauses),
        build,
        70,
        summary=summary,
        config=choose_config,
        check_available=check_available,
        verified=(RUN_ON_HOPPER,),
        precompiles=True,
    )


FLOAT = _kernel("cuda.gemv", "One token on Hopper: many small blocks, which start reading at once.")
FP8 = _kernel(
    "cuda.gemv_fp8",
    "The same for FP8 weights.",
    formats=tuple((a, "fp8_e4m3", result) for a in ("bf16", "fp16") for result in FLOATS),
    k=Dim(max=2**29, multiple_of=16),
    fp16_sums=False,
    b_scales=("tensor", "row"),
)
MXFP4 = _kernel(
    "cuda.gemv_mxfp4",
    "The same for MXFP4 weights, on the tensor cores.",
    formats=tuple(("bf16", "mxfp4", result) for result in FLOATS),
    k=Dim(max=2**29, multiple_of=MX_BLOCK),
    b=Access(layouts=("packed", "row", "fragments")),
    fp16_sums=False,
)
