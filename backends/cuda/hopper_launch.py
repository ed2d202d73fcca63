"""Launches csrc_cuda/hopper.cu with a given config and schedule. hopper.py chooses those."""

import functools
import math
import struct
from typing import NamedTuple

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.cuda import costs, epilogue
from gemmcore.backends.cuda.compiler import Program
from gemmcore.backends.cuda.driver import launcher, tensor_map

OPERAND = struct.Struct("128s Q 4i 40x")
ARGUMENTS = struct.Struct(f"{OPERAND.size}s {OPERAND.size}s 128s {epilogue.LAYOUT} 2q 2i 4I 7i 60x")

# L2 policies, with the values that CUTLASS gives them. createpolicy's own evict_normal is a fifth slower.
EVICT_NORMAL, EVICT_FIRST = 0x1000 << 48, 0x12F0 << 48

LINE_BYTES = 128
OUTPUT_BUFFER_BYTES = 2048
MAX_STAGES = 16
RESERVED_BYTES = 2048  # the barriers, and room to align the ring


class Config(NamedTuple):
    """What is fixed at compile time. Rows lie along wgmma's M, and are b's if swapped."""

    format: str
    rows: int
    columns: int
    swapped: bool = False
    transposed_b: bool = False
    copy_buffers: int = 0

    @property
    def transposed(self) -> tuple[bool, bool]:
        return self.transposed_b and self.swapped, self.transposed_b and not self.swapped

    @property
    def line_bytes(self) -> int:
        return (self.rows + self.columns) * LINE_BYTES

    def other_bytes(self, splits: int) -> int:
        """Shared memory besides the ring."""
        warps = self.rows // 16
        inboxes = math.ceil(warps / splits) * (splits - 1) * 16 * self.columns * 4
        return RESERVED_BYTES + warps * max(1, self.copy_buffers) * OUTPUT_BUFFER_BYTES + inboxes

    def lines_that_fit(self, splits: int, target: Target) -> int:
        return (target.shared_memory - self.other_bytes(splits)) // self.line_bytes

    def program(self) -> Program:
        numbers = self.rows, self.columns, *map(int, (self.swapped, *self.transposed)), self.copy_buffers
        name = f"Hopper<{self.format.capitalize()}, {str(numbers)[1:-1]}>"
        loaders = 128 if self.rows * self.columns > 128 * 128 else 64
        return Program("hopper.cu", name, 2 * self.rows + loaders, ARGUMENTS, arch_suffix="a")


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
    def in_order(of_a: int, of_b: int) -> tuple[int, int]:
        return (of_b, of_a) if config.swapped else (of_a, of_b)

    paired, splits, counts = schedule.paired, schedule.splits, in_order(problem.m, problem.n)
    order = math.ceil(counts[0] / (config.rows << paired)), math.ceil(counts[1] / config.columns)
    tiles = math.prod(problem.batch) * math.prod(order)
    blocks = tiles if splits > 1 else min(tiles, target.multiprocessors >> paired) << paired
    ring_bytes = schedule.stages * schedule.stage_lines * config.line_bytes
    # With over half of the shared memory, no block of the next kernel starts beside one of this.
    shared_bytes = max(
        ring_bytes + config.other_bytes(splits) - RESERVED_BYTES // 2, target.shared_memory // 2
    )
    start = launcher(
        config.program(), target, (blocks, splits), shared_bytes, cluster=(1 << paired, splits), overlap=True
    )

    a_extent, b_extent = in_order(config.rows, config.columns)
    # Along N a tile starts at a whole vector.
    lasts = in_order(max(0, problem.m - a_extent), max(0, problem.n + -problem.n % 8 - b_extent))
    lines = max(splits, math.ceil(problem.k * costs.itemsize(problem.a) / LINE_BYTES))
    plan = *order, min(order[0], schedule.band), tiles, paired, *lasts, *divmod(lines, splits)
    sizes = *counts, *plan, schedule.stage_lines, schedule.stages

    a_rows = min(a_extent, problem.m)
    b_rows = b_extent if paired or config.transposed_b else min(b_extent, problem.n)
    b_box = (64 if config.transposed_b else b_rows) >> paired
    a_options = EVICT_NORMAL, a_rows * LINE_BYTES, 0, False
    b_options = schedule.b_policy, b_rows * LINE_BYTES, schedule.prefetch_lines, problem.prepared

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a, b, bias = spec.a, spec.b.mT if config.transposed_b else spec.b, spec.bias
        operands = _operand(_view(a), a_rows, a_options), _operand(_view(b), b_box, b_options)
        results = (
            _map(_view(out), 16) if config.copy_buffers else b"",
            *epilogue.matrix(out),
            *epilogue.matrix(bias),
        )
        strides = (
            (*epilogue.batch_strides(out, 1), *epilogue.batch_strides(bias, 1)) if problem.batch else (0, 0)
        )
        start(ARGUMENTS.pack(*operands[:: -1 if config.swapped else 1], *results, *strides, *sizes))

    return launch


View = tuple[int, int, tuple[int, ...], tuple[int, ...]]


def _view(tensor: torch.Tensor) -> View:
    return tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride()


@functools.lru_cache(4096)
def _operand(view: View, lines: int, options: tuple[int, ...]) -> bytes:
    return OPERAND.pack(_map(view, lines), *options, any(view[3][:-2]))


@functools.lru_cache(4096)
def _map(view: View, lines: int) -> bytes:
    """For boxes of that many lines of 128 bytes."""
    address, size, shape, strides = view
    (count, rows, columns), (batch_stride, row_stride, _) = (1, *shape)[-3:], (0, *strides)[-3:]
    # A dimension of size 1 can have any stride, but the copy engine wants an aligned one.
    strides = row_stride * size if rows > 1 else 16, batch_stride * size or 16
    return tensor_map(
        address, size, (columns, rows, count if batch_stride else 1), strides, (LINE_BYTES // size, lines, 1)
    )
