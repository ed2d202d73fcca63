"""Launches csrc_cuda/tiled/tiled.cu with a chosen config and number of splits, and then any second pass."""

import math
from collections.abc import Callable
from typing import Any

import torch

from gemmcore import Bound, GemmSpec, Launch, Operand, Problem, Target
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels.epilogue import batch_strides, bound_bytes
from gemmcore.backends.cuda.kernels.scheduler import Extent, Tiling
from gemmcore.backends.cuda.kernels.scheme import gain
from gemmcore.backends.cuda.kernels.tiled.candidates import load_width
from gemmcore.backends.cuda.kernels.tiled.config import (
    ACCUMULATOR_BYTES,
    BATCH,
    BATCH_DIMS,
    LINES,
    STRIDES,
    SUM_THREADS,
    Config,
)
from gemmcore.backends.cuda.runtime import launcher
from gemmcore.formats import stored

ACCUMULATOR_DTYPES = {"float": torch.float32, "int": torch.int32}

_pack_lines, _pack_strides, _pack_batch = LINES.packer(), STRIDES.packer(), BATCH.packer()


def build(config: Config, splits: int, problem: Problem, target: Target) -> Launch:
    """The launch for a problem with at most two batch dimensions."""
    if config.is_one_launch(splits, target):
        return _multiply(config, splits, problem, target, partial=False)
    no_epilogue = config._replace(functions=config.functions._replace(epilogue=None))
    multiply = _multiply(no_epilogue, splits, problem, target, partial=True)
    add_up = _add_up(config, splits, problem, target)
    dtype = ACCUMULATOR_DTYPES[config.scheme.activations.accumulator]

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        partials = out.new_empty((splits, *out.shape), dtype=dtype)
        multiply(spec, partials[0])
        add_up(spec, out, partials)

    return launch


def _multiply(config: Config, splits: int, problem: Problem, target: Target, *, partial: bool) -> Launch:
    """The GEMM. With `partial`, each split writes its accumulators alone, behind those of the one before."""
    tile, program, depth = config.tile, config.program(), config.tile.depth_bytes // config.element_bytes
    tiling = Tiling(Extent(problem.m, problem.n), Extent(tile.rows, tile.columns), math.prod(problem.batch))
    cluster, pdl = (1, 1 if partial else splits), architecture(target).pdl
    start = launcher(program, target, (tiling.tiles, splits), tile.shared_bytes, cluster=cluster, pdl=pdl)
    pack = program.arguments.packer(
        split_stride=ACCUMULATOR_BYTES * _results(problem) if partial else 0,
        tiles=tiling.batched(),
        k=problem.k,
        split_length=math.ceil(problem.k / splits / depth) * depth,
    )
    a_lines = _lines_packer(problem.a, problem.k, config.transposed_a)
    b_lines = _lines_packer(problem.b, problem.k, config.transposed_b)
    pack_epilogue = config.epilogue.packer(
        problem, gain=gain(problem, config.scheme.multiplied), partial=partial
    )
    pack_batch, fused = _batch_packer(problem), config.operand_tensors

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a, b = _first_tensor(spec.a), _first_tensor(spec.b)
        arguments = pack(
            all=bound_bytes(spec.a, spec.b) if fused else (),
            a=a_lines(a),
            b=b_lines(b),
            epilogue=pack_epilogue(spec, out),
            batch=pack_batch(a, b, out, None if partial else spec.bias),
        )
        start(arguments)

    return launch


def _add_up(
    config: Config, splits: int, problem: Problem, target: Target
) -> Callable[[GemmSpec, torch.Tensor, torch.Tensor], None]:
    """The second pass: from the splits' accumulators, through the epilogue, to the result."""
    program, results = config.sum_program(), _results(problem)
    start = launcher(program, target, (math.ceil(results / SUM_THREADS), 1), pdl=architecture(target).pdl)
    pack = program.arguments.packer(results=results, m=problem.m, n=problem.n, splits=splits)
    pack_epilogue = config.epilogue.packer(problem, gain=gain(problem, config.scheme.multiplied))
    pack_batch = _batch_packer(problem)

    def launch(spec: GemmSpec, out: torch.Tensor, partials: torch.Tensor) -> None:
        batch = pack_batch(None, None, out, spec.bias)
        start(pack(partials=partials.data_ptr(), epilogue=pack_epilogue(spec, out), batch=batch))

    return launch


def _results(problem: Problem) -> int:
    return math.prod(problem.batch) * problem.m * problem.n


def _first_tensor(operand: Any) -> torch.Tensor:
    return operand.tensors[0] if isinstance(operand, Bound) else stored(operand)


def _lines_packer(operand: Operand, k: int, transposed: bool) -> Callable[[torch.Tensor], bytes]:
    """A function from the operand's tensor to a packed `Lines`."""
    width, (across, along) = load_width(operand, k), (-1, -2) if transposed else (-2, -1)

    def pack(tensor: torch.Tensor) -> bytes:
        # A dimension of size 1 can have any stride, but even an empty copy needs an aligned address.
        stride, size = tensor.stride(across) if tensor.shape[across] > 1 else 0, tensor.itemsize
        step = 1 if width else tensor.stride(along)
        return _pack_lines(
            data=tensor.data_ptr(), stride=stride * size, element_stride=step * size, width=width
        )

    return pack


def _batch_packer(problem: Problem) -> Callable[..., bytes]:
    """A function from a, b, the result and the bias to a packed `Batch`."""

    def pack(*tensors: torch.Tensor | None) -> bytes:
        strides = (batch_strides(each, BATCH_DIMS) for each in tensors)
        a, b, out, bias = (_pack_strides(outer=outer, inner=inner) for outer, inner in strides)
        return _pack_batch(a=a, b=b, out=out, bias=bias, inner_size=(1, *problem.batch)[-1])

    unbatched = pack(None, None, None, None)
    return pack if problem.batch else lambda *tensors: unbatched
