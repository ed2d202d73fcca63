"""Launches csrc_cuda/hopper/hopper.cu with a given config and schedule. hopper.py chooses those."""

import functools
import math
import struct
from typing import NamedTuple, TypeVar

import torch

from gemmcore import GemmSpec, Launch, Problem, Ready, Target
from gemmcore._spec.ready import consumers, first_tile_row
from gemmcore.backends.cuda.kernels import epilogue
from gemmcore.backends.cuda.kernels.scheme import BYTES, Scheme
from gemmcore.backends.cuda.packings import GROUP_ROWS
from gemmcore.backends.cuda.runtime.compiler import Program
from gemmcore.backends.cuda.runtime.driver import launcher, tensor_map
from gemmcore.formats._names import MX_BLOCK
from gemmcore.formats._quantized import stored
from gemmcore.jit.functions import PLAIN, Functions

T = TypeVar("T")

OPERAND = struct.Struct("128s Q 4i 40x")

# L2 policies, with the values that CUTLASS gives them. createpolicy's own evict_normal is a fifth slower.
EVICT_NORMAL, EVICT_FIRST = 0x1000 << 48, 0x12F0 << 48

LINE_BYTES = 128
OUTPUT_BUFFER_BYTES = 2048
MAX_STAGES = 16
RESERVED_BYTES = 2048  # the barriers, and room to align the ring

# By the warps that multiply: the registers of each thread, before and after the loaders give up theirs.
REGISTERS = {4: (248, 0), 8: (168, 232), 12: (128, 152), 16: (96, 112)}


class Config(NamedTuple):
    """What is fixed at compile time. Rows lie along wgmma's M, and are b's if swapped."""

    scheme: Scheme
    rows: int
    columns: int
    swapped: bool = False
    transposed_b: bool = False
    copy_buffers: int = 0
    """Unless 0, the copy engine stores the result: in the operands' format, or in bf16 if it is scaled."""
    fragments: bool = False
    """Whether b is repacked."""
    teams: int = 1
    quantizes: bool = False
    """Whether it rounds `a` to MXFP4 itself."""
    streams: bool = False
    functions: Functions = PLAIN

    @property
    def decodes(self) -> bool:
        return self.scheme.a != self.scheme.b

    @property
    def warps(self) -> int:
        """That multiply."""
        return self.teams * self.rows // 16

    @property
    def line_k(self) -> int:
        return self.teams * (128 if self.decodes else int(LINE_BYTES / BYTES[self.scheme.a]))

    @property
    def widths(self) -> tuple[int, int]:
        """Bytes in a team's part of a line, for one row of a and of b."""
        k = self.line_k // self.teams
        return int(k * BYTES[self.scheme.a]), int(k * BYTES[self.scheme.b]) + self.fragments * k // MX_BLOCK

    @property
    def line_bytes(self) -> int:
        (a_rows, b_rows), (a_width, b_width) = self.in_order(self.rows, self.columns), self.widths
        return self.teams * (a_rows * a_width + 1024 * math.ceil(b_rows * b_width / 1024))

    def in_order(self, first: T, second: T) -> tuple[T, T]:
        """From those of a and b to those of the rows and columns, or back."""
        return (second, first) if self.swapped else (first, second)

    def other_bytes(self, splits: int) -> int:
        """Shared memory besides the ring."""
        inboxes = math.ceil(self.rows / 16 / splits) * (splits - 1) * 16 * self.columns * 4
        buffers = self.copy_buffers or 1 + (self.teams > 1 and self.columns > 32)
        return RESERVED_BYTES + self.warps * buffers * OUTPUT_BUFFER_BYTES + inboxes

    def lines_that_fit(self, splits: int, target: Target) -> int:
        return (target.shared_memory - self.other_bytes(splits)) // self.line_bytes

    def program(self) -> Program:
        scheme, tile, sums = self.scheme, f"{self.rows}, {self.columns}", self.columns // 2
        if self.decodes:
            queue = "Mx" if scheme.b == "mxfp4" else "Block" if scheme.blocked else "No"
            decoder = scheme.decoder(scheme.b, True)
            weights = (
                f"FragmentWeights<{decoder}>"
                if self.fragments
                else f"PlainWeights<{decoder}, {queue}ScaleQueue>"
            )
            policy = f"DecodingMath<{weights}, {scheme.block}, {tile}>"
            policy = f"QuantizingMath<{policy}>" if self.quantizes else policy
            needed = sums * (2 if scheme.block else 1) + 110
        elif scheme.a == "e4m3":
            policy, needed = f"PromotingMath<{tile}, {+scheme.blocked}>", 2 * sums + 48
        else:
            transposed = ", ".join(map(str, self.in_order(0, +self.transposed_b)))
            policy, needed = f"SharedMath<{scheme.a.capitalize()}, {tile}, {transposed}>", sums + 100
        own, traded = REGISTERS[self.warps]
        # The registers that the sums leave hold the epilogue's first tensors.
        tensors, working = (
            self.functions.counts()[0] * bool(self.copy_buffers),
            sums * (1 + (scheme.a == "e4m3")),
        )
        early = max(0, min(tensors, (max(own, traded) - working - 20 * tensors - 20) // (sums // 2)))
        needed += early * sums // 2
        registers = traded if needed > own else 0
        rest = +self.swapped, self.copy_buffers, registers, self.teams, early, +self.streams
        numbers = f"{tile}, {str(rest)[1:-1]}"
        name = f"Hopper<{policy}, {scheme.epilogue}, {'Fp16' if scheme.a == 'fp16' else 'Bf16'}, {numbers}>"
        threads = 32 * self.warps + (128 if registers else 64)
        epilogue_layout = epilogue.layout(scheme.scaled, self.functions)
        fields = f"{OPERAND.size}s {OPERAND.size}s 128s {epilogue_layout} 2q 3i 0P 4I 7i PQ3I"
        arguments = struct.Struct(f"{fields} {-struct.calcsize(fields) % 64}x")
        return Program(
            "hopper/hopper.cu", name, threads, arguments, arch_suffix="a", functions=self.functions
        )


class Schedule(NamedTuple):
    """What is chosen per problem, with no new compilation."""

    paired: bool
    splits: int
    stage_lines: int
    stages: int
    band: int
    prefetch_lines: int
    b_policy: int


def build(config: Config, schedule: Schedule, problem: Problem, target: Target) -> Launch:
    scheme, in_order = config.scheme, config.in_order
    paired, splits, counts = schedule.paired, schedule.splits, in_order(problem.m, problem.n)
    order = math.ceil(counts[0] / (config.rows << paired)), math.ceil(counts[1] / config.columns)
    tiles = math.prod(problem.batch) * math.prod(order)
    processors = consumers(target.multiprocessors) if config.streams else target.multiprocessors
    blocks = tiles if splits > 1 else min(tiles, processors >> paired) << paired
    ring_bytes = schedule.stages * schedule.stage_lines * config.line_bytes
    # With over half of the shared memory, no block of the next kernel starts beside one of this.
    shared_bytes = max(
        ring_bytes + config.other_bytes(splits) - RESERVED_BYTES // 2, target.shared_memory // 2
    )
    start = launcher(
        config.program(), target, (blocks, splits), shared_bytes, cluster=(1 << paired, splits), overlap=True
    )

    a_extent, b_extent = in_order(config.rows, config.columns)
    # Along N a tile starts at a whole vector, or a whole group of repacked rows.
    group = GROUP_ROWS if config.fragments else 1
    whole_n = problem.n + -problem.n % max(8, group)
    lasts = in_order(max(0, problem.m - a_extent), max(0, whole_n - b_extent))
    if problem.b.scale == "block" and not config.swapped:
        lasts = lasts[0], problem.n  # the columns of a tile must stay within their block
    lines = max(splits, math.ceil(problem.k / config.line_k))
    plan = *order, min(order[0], schedule.band), tiles, paired
    ring = *divmod(lines, splits), schedule.stage_lines, schedule.stages
    # Tiles that overlap would apply the epilogue twice to a tensor that is the result.
    sizes, in_place_sizes = ((*counts, problem.k, *plan, *each, *ring) for each in (lasts, counts))

    # A pair shares its columns, and each of the two loads half of them.
    (a_width, b_width), (a_shared, b_shared) = config.widths, in_order(False, paired)
    a_rows = a_extent if a_shared else min(a_extent, problem.m)
    b_rows = b_extent if b_shared or config.transposed_b else min(b_extent, problem.n + -problem.n % group)
    a_box = LINE_BYTES, a_rows >> a_shared
    b_box = min(b_width, LINE_BYTES), (64 if config.transposed_b else b_rows) >> b_shared
    if config.fragments:
        b_box = group * b_width, b_rows // group
    a_options = EVICT_NORMAL, a_rows * a_width, 0, False
    b_options = schedule.b_policy, b_rows * b_width, schedule.prefetch_lines, problem.prepared
    pack, gain = config.program().arguments.pack, epilogue.gain(problem, scheme.a)

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a, b, bias = stored(spec.a), spec.b.mT if config.transposed_b else stored(spec.b), spec.bias
        operands = _operand(_view(a), a_box, a_options), _operand(_view(b), b_box, b_options)
        results = (
            _map(_view(out), (LINE_BYTES, 16)) if config.copy_buffers else b"",
            *epilogue.tensors(spec.epilogue),
            *epilogue.matrix(out),
            *epilogue.matrix(bias),
            *(epilogue.scales(spec.a, spec.b, gain, rounding=problem.rounding) if scheme.scaled else ()),
        )
        strides = (
            (*epilogue.batch_strides(out, 1), *epilogue.batch_strides(bias, 1)) if problem.batch else (0, 0)
        )
        in_place = spec.epilogue and any(each.data_ptr() == out.data_ptr() for each in spec.epilogue.tensors)
        ready = _ready(spec.ready, problem.m, config.rows << paired) if spec.ready else (0,) * 5
        start(
            pack(*in_order(*operands), *results, *strides, *(in_place_sizes if in_place else sizes), *ready)
        )

    return launch


def _ready(ready: Ready, m: int, tile_rows: int) -> tuple[int, ...]:
    return ready.flags.data_ptr(), int(ready.timeout_s * 1e9), ready.rows, m, first_tile_row(ready, tile_rows)


View = tuple[int, int, tuple[int, ...], tuple[int, ...]]


def _view(tensor: torch.Tensor) -> View:
    return tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride()


@functools.lru_cache(4096)
def _operand(view: View, box: tuple[int, int], options: tuple[int, ...]) -> bytes:
    return OPERAND.pack(_map(view, box), *options, any(view[3][:-2]))


@functools.lru_cache(4096)
def _map(view: View, box: tuple[int, int]) -> bytes:
    """The box is so many bytes by so many rows."""
    address, size, shape, strides = view
    (count, rows, columns), (batch_stride, row_stride, _) = (1, *shape)[-3:], (0, *strides)[-3:]
    # A dimension of size 1 can have any stride, but the copy engine wants an aligned one.
    strides = row_stride * size if rows > 1 else 16, batch_stride * size or 16
    element = size if box[0] <= LINE_BYTES else 8  # a box has at most 256 to a row
    sizes = columns * size // element, rows, count if batch_stride else 1
    return tensor_map(address, element, sizes, strides, (box[0] // element, box[1], 1))
