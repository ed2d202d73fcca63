"""What the tiled kernel and its second pass fix at compile time, and their arguments."""

import functools
import math
from typing import NamedTuple

from gemmcore import Target
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels import scheduler
from gemmcore.backends.cuda.kernels.epilogue import Epilogue, bound_struct
from gemmcore.backends.cuda.kernels.scheme import FORMATS, Scheme
from gemmcore.backends.cuda.runtime import Program, include
from gemmcore.jit import I32, I64, PLAIN, POINTER, U32, ConfigValue, Functions, Struct

BATCH_DIMS = 2  # that one launch takes
ACCUMULATOR_BYTES = 4
SUM_THREADS = 256

LINES = Struct(data=POINTER, stride=I64, element_stride=I64, width=I32)
STRIDES = Struct(outer=I64, inner=I64)
BATCH = Struct(a=STRIDES, b=STRIDES, out=STRIDES, bias=STRIDES, inner_size=U32)


class Warps(NamedTuple):
    """How many warps lie along each dimension."""

    m: int
    n: int
    k: int


class Tile(NamedTuple):
    """What one CTA computes, and how."""

    rows: int
    columns: int
    depth_bytes: int
    """Of K in a stage."""
    warps: Warps
    stages: int
    resident: int
    """CTAs on an SM, as far as registers go."""

    @property
    def k_order(self) -> tuple[int, int]:
        """Tiles that agree in this give the same bits."""
        return self.depth_bytes, self.warps.k

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * self.depth_bytes


class Config(NamedTuple):
    """What is fixed at compile time."""

    scheme: Scheme
    tile: Tile
    transposed_a: bool = False
    transposed_b: bool = False
    ragged: bool = False
    """Whether some line is unaligned, or strided, or ends within a vector."""
    fp16_sums: bool = False
    turing: bool = False
    """Whether it uses only sm_75's instructions."""
    functions: Functions = PLAIN

    @property
    def element_bytes(self) -> int:
        """The size of a value in shared memory."""
        return int(FORMATS[self.scheme.multiplied].bytes)

    @property
    def operand_tensors(self) -> int:
        """The tensors that fused operands are bound to."""
        return sum(self.functions.counts()[1:])

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.scheme.scaled, Functions(self.functions.epilogue))

    def is_one_launch(self, splits: int, target: Target) -> bool:
        """Whether the splits fit a cluster. Otherwise a second pass adds them up."""
        return splits <= (1 if self.turing else architecture(target).max_cluster)

    def program(self) -> Program:
        return _program(self)

    def sum_program(self) -> Program:
        """The second pass of split-K."""
        epilogue = self.epilogue
        return Program(
            include("tiled/sum_splits.cu"),
            "SumSplits<Config>",
            SUM_THREADS,
            Struct(
                partials=POINTER, results=I64, epilogue=epilogue.struct, batch=BATCH, m=I32, n=I32, splits=I32
            ),
            config={"Sum": self.scheme.activations.accumulator, "Epilogue": epilogue.type},
            functions=epilogue.functions,
        )


@functools.lru_cache(1024)
def _program(config: Config) -> Program:
    scheme, tile, multiplied = config.scheme, config.tile, FORMATS[config.scheme.multiplied]
    members: dict[str, ConfigValue] = {
        "kRows": tile.rows,
        "kColumns": tile.columns,
        "kDepthBytes": tile.depth_bytes,
        "kStages": tile.stages,
        "kTransposedA": config.transposed_a,
        "kTransposedB": config.transposed_b,
        "kRagged": config.ragged,
        "kTuring": config.turing,
        "Scheduler": scheduler.BATCHED.type,
        "Fragment": "HalfAccumulator" if config.fp16_sums else f"Accumulator<{multiplied.accumulator}>",
        "Math": f"MmaMath<{multiplied.type}, Fragment, kTuring>",
        "Warps": f"WarpLayout<{tile.warps.m}, {tile.warps.n}, {tile.warps.k}>",
        "DecoderA": scheme.decoder(scheme.a),
        "DecoderB": scheme.decoder(scheme.b),
        "Epilogue": config.epilogue.type,
    }
    arguments = Struct(
        bound_struct(config.operand_tensors),
        a=LINES,
        b=LINES,
        epilogue=config.epilogue.struct,
        batch=BATCH,
        split_stride=I64,
        tiles=scheduler.BATCHED.arguments,
        k=I32,
        split_length=I32,
    )
    return Program(
        include("tiled/tiled.cu"),
        "Tiled<Config>",
        32 * math.prod(tile.warps),
        arguments,
        config=members,
        functions=config.functions,
        resident_blocks=tile.resident,
    )
