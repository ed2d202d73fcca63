"""Launches csrc_cuda/tiled/tiled.cu with a given config and number of splits. tiled.py chooses those."""

import math
import struct
from typing import NamedTuple

import torch

from gemmcore import Bound, GemmSpec, Launch, Operand, Problem, Target
from gemmcore.backends.cuda.kernels import costs, epilogue
from gemmcore.backends.cuda.kernels.scheme import BYTES, Scheme
from gemmcore.backends.cuda.runtime.compiler import Program
from gemmcore.backends.cuda.runtime.driver import MAX_CLUSTER, can_overlap, launcher
from gemmcore.formats._quantized import stored
from gemmcore.jit.functions import PLAIN, Functions

BATCH = "8q I 0P"
SUM_THREADS = 256


class Tile(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    warps: tuple[int, int, int]
    """Along M, N and K."""
    stages: int
    resident: int
    """Blocks to a multiprocessor, as far as registers go."""

    @property
    def k_order(self) -> tuple[int, int]:
        """Tiles that agree in this give the same bits."""
        return self.depth_bytes, self.warps[2]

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
    fp16_sums: bool = False
    turing: bool = False
    functions: Functions = PLAIN

    def type(self) -> str:
        scheme, tile = self.scheme, self.tile
        name = scheme.multiplied.capitalize()
        sums = "HalfAccumulator" if self.fp16_sums else f"Accumulator<{name}::Sum>"
        sizes = (
            tile.rows,
            tile.columns,
            tile.depth_bytes,
            tile.stages,
            +self.transposed_a,
            +self.transposed_b,
            +self.ragged,
        )
        policies = (
            f"MmaMath<{name}, {sums}, {+self.turing}>, WarpLayout<{str(tile.warps)[1:-1]}>, {scheme.epilogue}"
        )
        decoding = f"{scheme.decoder(scheme.a)}, {scheme.decoder(scheme.b)}, {scheme.block}"
        return f"Tiled<{policies}, {str(sizes)[1:-1]}, {decoding}>"

    def program(self) -> Program:
        operands = epilogue.TENSOR * sum(self.functions.counts()[1:]) + "Pqqi 0P Pqqi 0P"
        layout = f"{operands} {epilogue.layout(self.scheme.scaled, self.functions)} {BATCH} q 3I 4i 0P"
        threads = 32 * math.prod(self.tile.warps)
        return Program(
            "tiled/tiled.cu",
            self.type(),
            threads,
            struct.Struct(layout),
            self.tile.resident,
            functions=self.functions,
        )


def sum_program(scheme: Scheme, functions: Functions = PLAIN) -> Program:
    name = f"SumSplits<{'int' if scheme.a == 'int8' else 'float'}, {scheme.epilogue}>"
    arguments = struct.Struct(f"Pq {epilogue.layout(scheme.scaled, functions)} {BATCH} 3i 0P")
    return Program("tiled/sum_splits.cu", name, SUM_THREADS, arguments, functions=functions)


def is_transposed(operand: Operand) -> bool:
    """Whether it is kept with K across the lines. Other layouts are gathered into lines along K."""
    return operand.layout == "column" and operand.format != "int8"


def load_width(operand: Operand, k: int) -> int:
    """`Lines::width`."""
    has_lines = operand.layout != "column" or is_transposed(operand)
    alignment = costs.line_alignment(operand, k) if has_lines else 0
    return next(width for width in (16, 4, 0) if width <= alignment)


def uses_cluster(turing: bool, splits: int, target: Target) -> bool:
    return splits <= (MAX_CLUSTER if target.arch == "sm_90" and not turing else 1)


def build(config: Config, splits: int, problem: Problem, target: Target) -> Launch:
    """For at most two batch dimensions."""
    tile, (m, n, k), count = config.tile, (problem.m, problem.n, problem.k), math.prod(problem.batch)
    order = math.ceil(m / tile.rows), math.ceil(n / tile.columns)
    scheme, gain = config.scheme, epilogue.gain(problem, config.scheme.multiplied)
    depth = int(tile.depth_bytes / BYTES[scheme.multiplied])
    sizes = (
        *order,
        min(order[0], max(1, costs.BAND_ROWS // tile.rows)),
        m,
        n,
        k,
        math.ceil(k / splits / depth) * depth,
    )
    in_cluster, overlap = uses_cluster(config.turing, splits, target), can_overlap(target)
    grid, cluster = (count * math.prod(order), splits), (1, splits if in_cluster else 1)
    # Partial sums get no epilogue.
    first = (
        config if in_cluster else config._replace(functions=config.functions._replace(epilogue=None))
    ).program()
    multiply = launcher(first, target, grid, tile.shared_bytes, cluster=cluster, overlap=overlap)
    widths = load_width(problem.a, k), load_width(problem.b, k)

    def batch(*tensors: torch.Tensor | None) -> list[int]:
        return [
            *(stride for each in tensors for stride in epilogue.batch_strides(each, 2)),
            (1, *problem.batch)[-1],
        ]

    def scales(spec: GemmSpec, partial: bool = False) -> tuple[float, ...]:
        return epilogue.scales(spec.a, spec.b, gain, partial) if scheme.scaled else ()

    def start(spec: GemmSpec, out: torch.Tensor, bias: torch.Tensor | None, share_stride: int) -> None:
        a, b = (each.tensors[0] if isinstance(each, Bound) else stored(each) for each in (spec.a, spec.b))
        lines = *_lines(a, config.transposed_a, widths[0]), *_lines(b, config.transposed_b, widths[1])
        operands = *epilogue.tensors(spec.a, spec.b), *lines, *epilogue.tensors(in_cluster and spec.epilogue)
        results = *epilogue.matrix(out), *epilogue.matrix(bias), *scales(spec, share_stride > 0)
        multiply(first.arguments.pack(*operands, *results, *batch(a, b, out, bias), share_stride, *sizes))

    if in_cluster:
        return lambda spec, out: start(spec, out, spec.bias, 0)

    results = count * m * n
    second = sum_program(scheme, Functions(config.functions.epilogue))
    add_up = launcher(second, target, (math.ceil(results / SUM_THREADS), 1), overlap=overlap)
    sum_dtype = torch.int32 if scheme.a == "int8" else torch.float32

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        partials = out.new_empty((splits, *out.shape), dtype=sum_dtype)
        start(spec, partials[0], None, 4 * results)
        finish = (
            *epilogue.tensors(spec.epilogue),
            *epilogue.matrix(out),
            *epilogue.matrix(spec.bias),
            *scales(spec),
        )
        places = *batch(None, None, out, spec.bias), m, n, splits
        add_up(second.arguments.pack(partials.data_ptr(), results, *finish, *places))

    return launch


def _lines(tensor: torch.Tensor, transposed: bool, width: int) -> tuple[int, ...]:
    across, along = (-1, -2) if transposed else (-2, -1)
    # A dimension of size 1 can have any stride, but even an empty copy needs an aligned address.
    stride = tensor.stride(across) if tensor.shape[across] > 1 else 0
    return (
        tensor.data_ptr(),
        stride * tensor.itemsize,
        (1 if width else tensor.stride(along)) * tensor.itemsize,
        width,
    )
