"""The GEMV kernels: one token, on Hopper. csrc_cuda/gemv/gemv.cu says how they work.

The constants are fitted to measurements on an H100.
"""

import math
from typing import NamedTuple

import torch

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Target
from gemmcore.backends.cuda.kernels import costs, decode
from gemmcore.backends.cuda.kernels.epilogue import Epilogue
from gemmcore.backends.cuda.kernels.scheme import FORMATS, Scheme, gain
from gemmcore.backends.cuda.runtime import RUN_ON_HOPPER, Program, check_available, include, launcher
from gemmcore.formats import FLOATS, stored
from gemmcore.jit import I32, I64, PLAIN, POINTER, U32, Functions, Struct

# As the kernel has them.
VECTOR_BYTES = 16
PIECE_ROWS, PIECE_K = 16, 128  # what a warp takes of four-bit weights at a time

NARROW_ROWS = 8  # for each SM: with fewer, a block's own time counts and not the memory's
RESIDENT_BLOCKS = {16: 3, 8: 6, 4: 9}  # of four-bit weights on an SM, by their warps

# For the estimate.
START_US = 0.5  # the time of a launch with nothing to read
ROUND_US = 0.5  # the latency of one round of loads
VECTORS_PER_US = 4000  # that the warps of an SM can issue, idle lanes included

OPERANDS = Struct(a=POINTER, b=POINTER, b_stride=I64, n=I32, k=I32)


class Block(NamedTuple):
    """The shape of a block (CTA)."""

    warps: int
    rows: int
    loads: int
    """In a round: vectors of each row by a thread, or pieces by a warp."""

    @property
    def vectors(self) -> int:
        """Of one row in a round, if it takes vectors."""
        return 32 * self.warps * self.loads


class Config(NamedTuple):
    """What is fixed at compile time: the Config of gemv/gemv.cu."""

    scheme: Scheme
    block: Block
    fragments: bool = False
    """Whether the weights are in that packing."""
    functions: Functions = PLAIN

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.scheme.scaled, self.functions)

    @property
    def round_k(self) -> int:
        """The values of K that a block takes in one round."""
        if _takes_pieces(self.scheme):
            return self.block.warps * self.block.loads * PIECE_K
        return int(self.block.vectors * VECTOR_BYTES / self.scheme.weights.bytes)

    def program(self) -> Program:
        scheme, block, a = self.scheme, self.block, self.scheme.activations.type
        if _takes_pieces(scheme):
            piece = f"PackedPiece<{scheme.weights.fragments}<A>>" if self.fragments else "PlainPiece<B>"
            decoder, sums = scheme.decoder(scheme.b), f"PieceSums<Config, {piece}>"
        else:  # one-byte weights go to fp32 by way of fp16, which takes the fewest instructions
            decoder = scheme.decoder(scheme.b, fp8=True, to="fp16" if scheme.scaled else scheme.b)
            sums = "RowSums<Config>"
        config: dict[str, int | str] = {
            "kWarps": block.warps,
            "kRows": block.rows,
            "kLoads": block.loads,
            "A": a,
            "B": decoder,
            "Sums": sums,
            "Epilogue": self.epilogue.type,
        }
        arguments = Struct(
            operands=OPERANDS, early_blocks=I32, early_bytes=U32, epilogue=self.epilogue.struct
        )
        threads, source = 32 * block.warps, include("gemv/gemv.cu")
        return Program(source, "Gemv<Config>", threads, arguments, config=config, functions=self.functions)


def _takes_pieces(scheme: Scheme) -> bool:
    """Whether the weights are so narrow that they need the tensor cores."""
    return scheme.weights.bytes < 1


def choose_config(problem: Problem, target: Target) -> Config:
    """Few enough threads that a row keeps all busy, and enough that it takes them few rounds of loads."""
    scheme, rows = Scheme.of(problem), problem.n / target.multiprocessors
    if _takes_pieces(scheme):
        block = _block_of_pieces(problem.k / PIECE_K, problem.n / PIECE_ROWS / target.multiprocessors)
    else:
        block = _block_of_rows(
            problem.k * scheme.weights.bytes / VECTOR_BYTES, rows < NARROW_ROWS, scheme.scaled
        )
    return Config(scheme, block, problem.b.layout == "fragments", Functions.of(problem))


def _block_of_pieces(row_pieces: float, blocks_per_sm: float) -> Block:
    """The size at which all blocks are resident, if there is one: a short second wave would cost the most."""
    if row_pieces <= 4:  # more warps would be idle
        return Block(warps=4, rows=PIECE_ROWS, loads=1)
    if blocks_per_sm <= RESIDENT_BLOCKS[16] and row_pieces > 8:
        return Block(warps=16, rows=PIECE_ROWS, loads=1)
    if RESIDENT_BLOCKS[8] < blocks_per_sm <= RESIDENT_BLOCKS[4]:
        return Block(warps=4, rows=PIECE_ROWS, loads=2)
    return Block(warps=8, rows=PIECE_ROWS, loads=1)


def _block_of_rows(row_vectors: float, is_narrow: bool, is_quantized: bool) -> Block:
    """The first block that takes a row in at most so many rounds, or else the one for long rows."""
    small = Block(warps=4, rows=4, loads=1)
    if is_quantized and is_narrow:
        rounds, long = {small: 1}, Block(warps=16, rows=2, loads=1)
    elif is_quantized:  # more rows share the work of widening the activations
        rounds, long = {small: 4}, Block(warps=8, rows=4, loads=1)
    else:
        medium, large = Block(warps=8, rows=2, loads=1), Block(warps=8, rows=2, loads=2)
        rounds, long = {small: 1, medium: 1, large: 1 if is_narrow else 2}, Block(warps=8, rows=1, loads=4)
    return next((block for block, most in rounds.items() if row_vectors <= most * block.vectors), long)


def estimate_us(problem: Problem, target: Target) -> float:
    """Bound by memory; or by the warps' instructions, where rows are short; or by the rounds of one block."""
    config = choose_config(problem, target)
    rounds = math.ceil(problem.k / config.round_k)
    vectors = problem.n * rounds * config.round_k * config.scheme.weights.bytes / VECTOR_BYTES
    issuing = vectors / target.multiprocessors / VECTORS_PER_US
    return START_US + max(costs.Work.of(problem).memory_us(target), issuing, ROUND_US * rounds)


def _early_loads(config: Config, problem: Problem, target: Target) -> dict[str, int]:
    """The first blocks fetch their first round into L2 while the previous kernel ends (PDL)."""
    size, sms = config.scheme.weights.bytes, target.multiprocessors
    is_long = problem.n * problem.k * size > decode.SHORT_BLOCK_BYTES * sms
    prefetched = sms * decode.PREFETCH_BYTES * (2 if is_long else 1)  # a long kernel's tail is longer too
    row_bytes = int(min(problem.k, config.round_k) * size)
    return {
        "early_blocks": prefetched // (config.block.rows * row_bytes),
        "early_bytes": row_bytes * (PIECE_ROWS if config.fragments else 1),
    }


def build(problem: Problem, target: Target) -> Launch:
    config = choose_config(problem, target)
    program, scheme = config.program(), config.scheme
    start = launcher(program, target, (math.ceil(problem.n / config.block.rows), 1), pdl=True)

    sizes = {"n": problem.n, "k": problem.k}
    pack = program.arguments.packer(operands=sizes, **_early_loads(config, problem, target))
    pack_epilogue = config.epilogue.packer(problem, gain=gain(problem, scheme.multiplied))
    b_stride, scaled = scheme.weights.contiguous_stride(problem.b, problem.k), scheme.scaled

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        b = stored(spec.b) if scaled else spec.b
        start(
            pack(
                operands__a=spec.a.data_ptr(),
                operands__b=b.data_ptr(),
                operands__b_stride=b_stride or b.stride(0) * b.itemsize,
                epilogue=pack_epilogue(spec, out),
            )
        )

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
        estimate=estimate_us,
    )


FLOAT = _kernel("cuda.gemv", "One token on Hopper: many small blocks, which start reading at once.")
FP8 = _kernel(
    "cuda.gemv_fp8",
    "cuda.gemv for FP8 weights (W8A16).",
    formats=tuple((a, "fp8_e4m3", result) for a in ("bf16", "fp16") for result in FLOATS),
    k=Dim(max=2**29, multiple_of=16),
    fp16_sums=False,
    b_scales=("tensor", "row"),
)
MXFP4 = _kernel(
    "cuda.gemv_mxfp4",
    "cuda.gemv for MXFP4 weights (W4A16), on the tensor cores.",
    formats=tuple(("bf16", "mxfp4", result) for result in FLOATS),
    k=Dim(max=2**29, multiple_of=FORMATS["mxfp4"].group),
    b=Access(layouts=("packed", "row", "fragments")),
    fp16_sums=False,
)
