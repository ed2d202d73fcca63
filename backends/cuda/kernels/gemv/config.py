"""What the GEMV kernel fixes at compile time, and its arguments."""

import math
from typing import NamedTuple

from gemmcore import Problem, Target
from gemmcore.backends.cuda import packings
from gemmcore.backends.cuda.kernels import decode
from gemmcore.backends.cuda.kernels.epilogue import Epilogue
from gemmcore.backends.cuda.kernels.scheme import FORMATS, HOLDER, Scheme
from gemmcore.backends.cuda.runtime import Program, include
from gemmcore.jit import I32, I64, PLAIN, POINTER, U32, ConfigValue, Functions, Struct

VECTOR_BYTES, WARP_SIZE = 16, 32

OPERANDS = Struct(a=POINTER, b=POINTER, a_stride=I64, b_stride=I64, n=I32, k=I32)
EARLY_LOADS = Struct(blocks=I32, bytes=U32)


class Block(NamedTuple):
    """The shape of a block (CTA)."""

    warps: int
    """That split K."""
    rows: int
    loads: int
    """In a round: vectors of each row by a thread, or lines by a warp."""


class Config(NamedTuple):
    """What is fixed at compile time: the Config of gemv/gemv.cu."""

    scheme: Scheme
    block: Block = Block(1, 1, 1)
    fragments: bool = False
    """Whether the weights are in that packing."""
    functions: Functions = PLAIN
    quantizes: str | None = None
    """The format of `a` in memory, if the kernel itself quantises it, in groups along K."""

    @classmethod
    def like(cls, problem: Problem) -> "Config":
        """With no block yet."""
        return cls(Scheme.of(problem), fragments=problem.b.is_repacked, functions=Functions.of(problem))

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.scheme.scaled, self.functions)

    @property
    def takes_lines(self) -> bool:
        """Whether it needs the tensor cores: for narrow or packed weights, or to have time to quantise."""
        weights = self.scheme.weights
        return (
            self.fragments
            or bool(self.quantizes)
            or (weights.bytes < 1 and self.scheme.a in weights.applies_in)
        )

    @property
    def sides(self) -> int:
        """The sets of warps, each with rows of its own."""
        return self.epilogue.sides if self.fragments else 1

    @property
    def rows(self) -> int:
        return self.sides * self.block.rows

    @property
    def decoded(self) -> str:
        """What the weights are decoded to. FP8 and int8 reach fp32 most quickly by way of fp16."""
        scheme, weights = self.scheme, self.scheme.weights
        if self.quantizes:
            return "fp16"
        if self.takes_lines or not scheme.scaled or scheme.a in weights.applies_in:
            return scheme.a
        return HOLDER if weights.applies_in else "fp16"

    @property
    def round_k(self) -> int:
        """The values of K that a block takes in one round."""
        each = (
            packings.LINE_K if self.takes_lines else int(WARP_SIZE * VECTOR_BYTES / self.scheme.weights.bytes)
        )
        return self.block.warps * self.block.loads * each

    def line_bytes(self, k: int) -> int:
        """Of so many values of a row, or in a packing of a group of rows."""
        weights = self.scheme.weights
        return (
            math.ceil(k / packings.LINE_K) * packings.line_bytes(weights)
            if self.fragments
            else int(k * weights.bytes)
        )

    def early_loads(self, problem: Problem, target: Target) -> dict[str, int]:
        """The first blocks fetch their first round into L2 while the previous kernel ends (PDL)."""
        sms, size = target.multiprocessors, self.line_bytes(min(problem.k, self.round_k))
        is_long = problem.n * problem.k * self.scheme.weights.bytes > decode.SHORT_BLOCK_BYTES * sms
        prefetched = sms * decode.PREFETCH_BYTES * (2 if is_long else 1)  # a long kernel's tail is longer too
        return {"blocks": prefetched // (self.lines * size), "bytes": size}

    @property
    def lines(self) -> int:
        """Of b, in a block."""
        return self.sides if self.fragments else self.rows

    def members(self, sets: int = 1) -> dict[str, ConfigValue]:
        """Of `struct Config`, for a block with so many times the warps."""
        scheme, block = self.scheme, self.block
        line = "PackedLine<B>" if self.fragments else "PlainLine<B>"
        if self.quantizes:
            line = f"QuantizingLine<B, {FORMATS[self.quantizes].type}, {scheme.activations.encoder}>"
        return {
            "kWarps": sets * self.sides * block.warps,
            "kParts": block.warps,
            "kRows": self.rows,
            "kLoads": block.loads,
            "A": scheme.a_decoder(scheme.a if scheme.activations.bytes == 2 else "fp16"),
            "B": scheme.b_decoder(self.decoded),
            "Sums": f"LineSums<Config, {line}>" if self.takes_lines else "RowSums<Config>",
            "Epilogue": self.epilogue.type,
        }

    def program(self) -> Program:
        arguments = Struct(operands=OPERANDS, early=EARLY_LOADS, epilogue=self.epilogue.struct)
        threads, source = WARP_SIZE * self.sides * self.block.warps, include("gemv/gemv.cu")
        return Program(
            source, "Gemv<Config>", threads, arguments, config=self.members(), functions=self.functions
        )
