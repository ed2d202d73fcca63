"""What the tiled kernel and its second pass fix at compile time, and their arguments."""

import functools
import math
from typing import NamedTuple

from gemmcore import Target
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels import scheduler, second_pass
from gemmcore.backends.cuda.kernels.epilogue import Epilogue, bound_struct
from gemmcore.backends.cuda.kernels.scheme import Scheme
from gemmcore.backends.cuda.runtime import Program, include
from gemmcore.jit import I32, I64, PLAIN, POINTER, ConfigValue, Functions, Struct

LINES = Struct(data=POINTER, stride=I64, element_stride=I64, width=I32)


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
    grouped: bool = False

    @property
    def element_bytes(self) -> int:
        """The size of a value in shared memory."""
        return int(self.scheme.activations.bytes)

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

    @property
    def scheduler(self) -> scheduler.Scheduler:
        return scheduler.grouped(swapped=False) if self.grouped else scheduler.BATCHED


@functools.lru_cache(1024)
def _program(config: Config) -> Program:
    tile, multiplied = config.tile, config.scheme.activations
    members: dict[str, ConfigValue] = {
        "kRows": tile.rows,
        "kColumns": tile.columns,
        "kDepthBytes": tile.depth_bytes,
        "kStages": tile.stages,
        "kTransposedA": config.transposed_a,
        "kTransposedB": config.transposed_b,
        "kRagged": config.ragged,
        "kTuring": config.turing,
        "Scheduler": config.scheduler.type,
        "Fragment": "HalfAccumulator" if config.fp16_sums else f"Accumulator<{multiplied.accumulator}>",
        "Math": f"MmaMath<{multiplied.type}, Fragment, kTuring>",
        "Warps": f"WarpLayout<{tile.warps.m}, {tile.warps.n}, {tile.warps.k}>",
        "Epilogue": config.epilogue.type,
    }
    arguments = Struct(
        bound_struct(config.operand_tensors),
        a=LINES,
        b=LINES,
        epilogue=config.epilogue.struct,
        batch=second_pass.BATCH,
        split_stride=I64,
        tiles=config.scheduler.arguments,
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
