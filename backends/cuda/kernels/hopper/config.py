"""What the Hopper kernel fixes at compile time, the storage that this needs, and its arguments."""

import functools
import math
from typing import NamedTuple, TypeVar

from gemmcore import Target
from gemmcore.backends.cuda import packings
from gemmcore.backends.cuda.kernels import scheduler
from gemmcore.backends.cuda.kernels.epilogue import Epilogue
from gemmcore.backends.cuda.kernels.scheme import FORMATS, HALVES, SCALE_BLOCK, Scheme
from gemmcore.backends.cuda.runtime import Program, include
from gemmcore.jit import I32, I64, PLAIN, U64, Bytes, ConfigValue, Functions, Struct

T = TypeVar("T")
_kept = functools.lru_cache(4096)  # for what every estimate asks of a config

WARP_ROWS, WARPGROUP_ROWS = 16, 64
LINE_BYTES = 128  # of K in a line (k-block): the width of TMA's swizzle
DECODED_LINE_K = packings.LINE_K  # values in a line, where weights are decoded
BOX_ALIGNMENT = 128  # bytes
SWIZZLE_BYTES = 1024  # after which the swizzle repeats, and to which each operand is aligned
TMA_STORE_COLUMNS = 64  # in one output buffer
TRANSPOSED_STORE_TOKENS = 32  # at a time, where the tokens are the columns
TMA_STORE_BUFFERS = 2  # of each warp; more would cost the widest tile a stage
OUTPUT_BUFFER_BYTES = 2048
MAX_STAGES, MAX_STAGE_LINES = 16, 4
BARRIER_BYTES, TILE_BYTES = 420, 20  # in the ring's header, and there for each stage's tile of a group
SHARED_BYTES = 227 * 1024  # that a block can have on Hopper
MAX_OWN_INBOX_BYTES = 32 * 1024  # more would cost the ring stages; sharing it costs a cluster barrier
MAX_WHOLE_LINE_COLUMNS = 208  # where weights are decoded: the ring would hold only two wider lines
MAX_PIECE_COLUMNS = SCALE_BLOCK  # whose partial sums are promoted at a time

TENSOR_MAP = Bytes(128, alignment=64)
OPERAND = Struct(
    map=TENSOR_MAP, policy=U64, line_bytes=I32, prefetch_lines=I32, prepared=I32, batched=I32, side_rows=I32
)
PLAN = Struct(
    paired=I32,
    first_row=I32,
    first_column=I32,
    last_row=I32,
    last_column=I32,
    lines=I32,
    longer_splits=I32,
    inboxes_in_ring=I32,
    stage_lines=I32,
    stages=I32,
)


class Budget(NamedTuple):
    """The registers that a consumer thread can have."""

    at_launch: int
    traded: int
    """Once a producer warpgroup has given up its own (setmaxnreg); 0 if that gains nothing."""


BUDGETS = {4: Budget(248, 0), 8: Budget(168, 232), 12: Budget(128, 152), 16: Budget(96, 112)}  # by warps
# What each main loop needs besides its accumulators. Too few would spill; too many cost two idle warps.
DIRECT_REGISTERS, PROMOTING_REGISTERS, DECODING_REGISTERS = 100, 48, 110
STORE_REGISTERS = 20  # for a TMA store, and again for each tensor of its epilogue


class Registers(NamedTuple):
    """How a config spends its registers."""

    traded: int
    """For each consumer thread, or 0 if it does with those that it starts with."""
    early_tensors: int
    """How many of the epilogue's tensors wait in the registers that the accumulators leave."""


class Storage(NamedTuple):
    """How a config spends its dynamic shared memory."""

    line_bytes: int
    """For a line of both operands in the ring."""
    other_bytes: int
    """For the output buffers, and what other CTAs of a split-K cluster send."""
    static_bytes: int
    """For the barriers, the block scales and the groups' table."""
    inboxes_in_ring: bool
    """Whether what other CTAs send goes into the ring instead, once that is done with."""

    def lines_that_fit(self, target: Target) -> int:
        return (target.shared_memory - self.static_bytes - self.other_bytes) // self.line_bytes


class Operands(NamedTuple):
    """A number for each operand."""

    a: int
    b: int


class Config(NamedTuple):
    """What is fixed at compile time. Rows lie along wgmma's M, and are b's if swapped."""

    scheme: Scheme
    rows: int
    columns: int
    swapped: bool = False
    transposed_b: bool = False
    tma_store: bool = False
    """Whether TMA stores the result, which then has `result_format`."""
    fragments: bool = False
    """Whether b has the packing of that name."""
    teams: int = 1
    """The warpgroups that share the same rows, each with a part of every line."""
    spare_rows: int = 0
    """Those of a swapped tile that stay empty."""
    quantizes: bool = False
    """Whether it quantises `a` itself."""
    streams: bool = False
    """Whether it waits for the flags of `ready=`."""
    functions: Functions = PLAIN
    grouped: bool = False

    @property
    def decodes(self) -> bool:
        """Whether it is weight-only: W4A16 or W8A16."""
        return self.scheme.decodes

    @property
    def promotes(self) -> bool:
        """Whether the partial sums of W8A8 move to fp32 after each line: for FP8, and for block scales."""
        return not self.decodes and (self.scheme.a == "fp8_e4m3" or self.scheme.blocked)

    @property
    def result_format(self) -> str:
        return self.scheme.a if self.scheme.a in HALVES else "bf16"

    @property
    def warps(self) -> int:
        """The consumer warps."""
        return self.teams * self.rows // WARP_ROWS

    @property
    @_kept
    def line_k(self) -> int:
        """The values of K in a line."""
        return self.teams * (
            DECODED_LINE_K if self.decodes else int(LINE_BYTES / self.scheme.activations.bytes)
        )

    @property
    @_kept
    def extents(self) -> Operands:
        """Each operand's rows in a tile."""
        return Operands(*self.in_order(self.rows - self.spare_rows, self.columns))

    @property
    def stages_per_line(self) -> int:
        """If it is two, the sizes of a line in the ring, from here on, are those of its half."""
        return 2 if self.decodes and self.columns > MAX_WHOLE_LINE_COLUMNS else 1

    @property
    @_kept
    def widths(self) -> Operands:
        """The bytes of one row in a team's part of a line. Repacked weights have their scales among them."""
        k, weights = self.line_k // self.teams // self.stages_per_line, self.scheme.weights
        b_bytes = (
            self.b_boxes * packings.piece_bytes(weights) / WARP_ROWS if self.fragments else k * weights.bytes
        )
        return Operands(int(k * self.scheme.activations.bytes), int(b_bytes))

    @property
    def b_boxes(self) -> int:
        """In a team's part of a line of a packed weight."""
        k = DECODED_LINE_K / self.stages_per_line
        return math.ceil(k / packings.piece_k(self.scheme.weights)) if self.fragments else 1

    @property
    def output_buffers(self) -> int:
        """Of each warp. Teams add up their accumulators there."""
        if self.tma_store and not self.swapped:
            return TMA_STORE_BUFFERS
        return 2 if self.teams > 1 and self.columns > 32 else 1

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.scheme.scaled, self.functions)

    @property
    def scheduler(self) -> scheduler.Scheduler:
        if self.grouped:
            return scheduler.grouped(self.swapped)
        return scheduler.STREAMED if self.streams else scheduler.BATCHED

    def in_order(self, first: T, second: T) -> tuple[T, T]:
        """From those of a and b to those of the rows and columns, or back."""
        return (second, first) if self.swapped else (first, second)

    @property
    def pieces(self) -> int:
        """Of the columns, whose partial sums are promoted one after another."""
        widest = MAX_PIECE_COLUMNS // self.stages_per_line  # the widest tiles have no registers for more
        return math.ceil(self.columns / widest) if self.promotes or self.scheme.blocked else 1

    @property
    def scale_span(self) -> int:
        """So many columns lie in one block of b's scales, wherever their tile starts."""
        return math.gcd(self.columns // self.epilogue.sides, SCALE_BLOCK)

    @property
    def column_scales(self) -> int:
        """The block scales of a tile's columns."""
        return 0 if self.decodes else self.columns if self.swapped else self.columns // self.scale_span

    @property
    def line_bytes(self) -> int:
        """Of both operands in the ring."""
        a_rows, b_rows = self.in_order(self.rows, self.columns)
        widths, boxes = self.widths, self.b_boxes * self.epilogue.sides
        box_bytes = _whole(b_rows * widths.b / boxes, BOX_ALIGNMENT)
        return self.teams * (a_rows * widths.a + _whole(boxes * box_bytes, SWIZZLE_BYTES))

    @property
    def most_lines(self) -> int:
        """That the ring can have."""
        return min(MAX_STAGES * MAX_STAGE_LINES, SHARED_BYTES // self.line_bytes)

    @_kept
    def storage(self, splits: int) -> Storage:
        row_sides = self.epilogue.sides if self.swapped else 1
        receivers = row_sides * math.ceil(self.rows / WARP_ROWS / row_sides / splits)
        inboxes = receivers * (splits - 1) * WARP_ROWS * self.columns * 4
        buffers = self.warps * self.output_buffers * OUTPUT_BUFFER_BYTES
        scales = (
            self.scheme.blocked * self.most_lines * self.teams * (self.rows + _whole(self.column_scales, 2))
        )
        groups = self.grouped * (scheduler.GROUP_TABLE_BYTES + MAX_STAGES * TILE_BYTES)
        static = BARRIER_BYTES + 4 * scales + groups
        in_ring = MAX_OWN_INBOX_BYTES < inboxes <= SHARED_BYTES // 2  # which the ring always has
        return Storage(
            self.line_bytes, buffers + inboxes * (not in_ring), _whole(static, SWIZZLE_BYTES), in_ring
        )

    def registers(self) -> Registers:
        budget, per_set = BUDGETS[self.warps], self.columns // 2
        accumulators = per_set * (2 if self.promotes or self.scheme.block(self.fragments) else 1)
        loop = (
            DECODING_REGISTERS if self.decodes else PROMOTING_REGISTERS if self.promotes else DIRECT_REGISTERS
        )
        tensors, per_tensor = self.functions.counts()[0] * self.tma_store, per_set // 2
        spare = max(budget) - accumulators - STORE_REGISTERS * (1 + tensors)
        early = max(0, min(tensors, spare // per_tensor))
        return Registers(
            budget.traded if accumulators + loop + early * per_tensor > budget.at_launch else 0, early
        )

    def program(self) -> Program:
        return _program(self)


def _whole(size: float, unit: int) -> int:
    return unit * math.ceil(size / unit)


@functools.lru_cache(1024)
def _program(config: Config) -> Program:
    registers = config.registers()
    members: dict[str, ConfigValue] = {
        "kRows": config.rows,
        "kColumns": config.columns,
        "kSpareRows": config.spare_rows,
        "kSwapped": config.swapped,
        "kTeams": config.teams,
        "kPieces": config.pieces,
        "kStagesPerLine": config.stages_per_line,
        "kMaxStages": MAX_STAGES,
        "kMaxLines": config.most_lines,
        "kHeaderBytes": config.storage(1).static_bytes,
        "kOutputBuffers": config.output_buffers,
        "kTmaStore": config.tma_store,
        "kEarlyTensors": registers.early_tensors,
        "kRegisters": registers.traded,
        "kBlockScales": config.scheme.blocked,
        "kColumnScales": config.column_scales,
        "Result": FORMATS[config.result_format].type,
        "Scheduler": config.scheduler.type,
        "Epilogue": config.epilogue.type,
    }
    arguments = Struct(
        rows=OPERAND,
        columns=OPERAND,
        out=TENSOR_MAP,
        epilogue=config.epilogue.struct,
        out_batch_stride=I64,
        bias_batch_stride=I64,
        tiles=config.scheduler.arguments,
        plan=PLAN,
        k=I32,
    )
    producer_warps = 4 if registers.traded else 2 + config.scheme.blocked
    return Program(
        include("hopper/hopper.cu"),
        "Hopper<Config>",
        32 * (config.warps + producer_warps),
        arguments,
        config=members | _math(config),
        functions=config.functions,
        arch_suffix="a",
    )


def _math(config: Config) -> dict[str, ConfigValue]:
    """The Math policy, after the members of `Config` that only it reads."""
    scheme = config.scheme
    if not config.decodes:
        shared: dict[str, ConfigValue] = {
            "Format": scheme.activations.type,
            "kTransposedB": config.transposed_b,
        }
        if not config.promotes:
            return shared | {"Math": "SharedMath<Config>"}
        policy = "SwappedPromotingMath" if config.swapped and scheme.blocked else "PromotingMath"
        return shared | {"Math": f"{policy}<Config>"}
    layout = "PackedLayout" if config.fragments else "PlainLayout"
    weights: dict[str, ConfigValue] = {
        "Decoder": scheme.weights.decoder_to(scheme.a),
        "Layout": f"{layout}<Config, Decoder>",
    }
    if config.quantizes:
        return weights | {
            "Encoder": f"AsBf16<{scheme.weights.encoder}>",
            "Math": "QuantizingMath<Config, Layout>",
        }
    return weights | {"Math": "DecodingMath<Config, Layout>"}
