"""One row of `a` on Hopper. csrc_cuda/gemv.cu says how it works."""

import math
import struct
from typing import NamedTuple

import torch

from gemmcore import Dim, GemmSpec, Kernel, Launch, Problem, Target
from gemmcore._formats import FLOATS
from gemmcore._quantized import stored
from gemmcore.backends.cuda import costs, decode, epilogue
from gemmcore.backends.cuda.compiler import RUN_ON_HOPPER, Program, check_available
from gemmcore.backends.cuda.driver import launcher
from gemmcore.backends.cuda.scheme import BYTES, Scheme
from gemmcore.jit.functions import PLAIN, Functions

NARROW_ROWS = 8  # for each multiprocessor: with fewer, a block's own time counts and not the memory's


class Config(NamedTuple):
    scheme: Scheme
    warps: int
    rows: int
    loads: int
    """Of 16 bytes, by each thread from each row in one round."""
    functions: Functions = PLAIN

    def program(self) -> Program:
        scheme, a = self.scheme, self.scheme.a.capitalize()
        b = "FromE4m3<Fp16, true>" if scheme.scaled else f"Stored<{a}>"
        name = f"Gemv<{a}, {b}, {scheme.epilogue}, {self.warps}, {self.rows}, {self.loads}>"
        arguments = struct.Struct(f"PPq3i 0P {epilogue.layout(scheme.scaled, self.functions)}")
        return Program("gemv.cu", name, 32 * self.warps, arguments, functions=self.functions)


def row_vectors(problem: Problem) -> int:
    return int(problem.k * BYTES[Scheme.of(problem).b]) // 16


def choose_config(problem: Problem, target: Target) -> Config:
    """Few enough threads that a row keeps all busy, and enough that it takes them few rounds of loads."""
    scheme, vectors = Scheme.of(problem), row_vectors(problem)
    is_narrow = problem.n < NARROW_ROWS * target.multiprocessors
    if vectors <= 128:
        sizes = 4, 4, 1
    elif scheme.scaled:  # more rows share the work of widening the activations
        sizes = (16, 2, 1) if is_narrow else (4, 4, 1) if vectors <= 512 else (8, 4, 1)
    elif vectors > (512 if is_narrow else 1024):
        sizes = 8, 1, 4
    else:
        sizes = 8, 2, 1 if vectors <= 256 else 2
    return Config(scheme, *sizes, Functions.of(problem))


def estimate_us(problem: Problem, target: Target) -> float:
    """Bound by memory; or by the warps' instructions, where rows are short; or by the rounds of one block."""
    config = choose_config(problem, target)
    rounds = math.ceil(row_vectors(problem) / (32 * config.warps * config.loads))
    warp_loads = problem.n * config.warps * config.loads * rounds / target.multiprocessors
    return 0.5 + max(costs.Work.of(problem).memory_us(target), 0.008 * warp_loads, 0.5 * rounds)


def build(problem: Problem, target: Target) -> Launch:
    config, vectors = choose_config(problem, target), row_vectors(problem)
    program, scaled = config.program(), config.scheme.scaled
    start = launcher(program, target, (math.ceil(problem.n / config.rows), 1), overlap=True)
    share = 16 * vectors * problem.n // target.multiprocessors
    prefetched = (
        target.multiprocessors * decode.PREFETCH_BYTES * (2 if share > decode.SHORT_BLOCK_BYTES else 1)
    )
    round_bytes = 16 * config.rows * min(vectors, program.threads * config.loads)
    sizes = problem.n, vectors, prefetched // round_bytes
    pack = program.arguments.pack

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        b = stored(spec.b)
        operands = spec.a.data_ptr(), b.data_ptr(), b.stride(0) * b.itemsize
        tensors = epilogue.tensors(spec.epilogue) if spec.epilogue else ()
        scales = epilogue.scales(spec.a, spec.b, 1) if scaled else ()
        start(pack(*operands, *sizes, *tensors, *epilogue.matrix(out), *epilogue.matrix(spec.bias), *scales))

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
