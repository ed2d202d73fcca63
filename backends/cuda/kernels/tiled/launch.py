"""Launches csrc_cuda/tiled/tiled.cu with a chosen config and number of splits, and then any second pass."""

import math
from collections.abc import Callable
from typing import Any

import torch

from gemmcore import Bound, GemmSpec, Launch, Operand, Problem, Target
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels import second_pass
from gemmcore.backends.cuda.kernels.epilogue import bound_bytes
from gemmcore.backends.cuda.kernels.scheduler import Extent, Tiling
from gemmcore.backends.cuda.kernels.tiled.candidates import load_width
from gemmcore.backends.cuda.kernels.tiled.config import LINES, Config
from gemmcore.backends.cuda.runtime import launcher
from gemmcore.formats import stored

_pack_lines = LINES.packer()


def build(config: Config, splits: int, problem: Problem, target: Target) -> Launch:
    """The launch for a problem with at most two batch dimensions."""
    if config.is_one_launch(splits, target):
        return _multiply(config, splits, problem, target, partial=False)
    no_epilogue = config._replace(functions=config.functions._replace(epilogue=None))
    multiply = _multiply(no_epilogue, splits, problem, target, partial=True)
    return second_pass.after_splits(
        multiply, splits, config.scheme.activations.accumulator, config.epilogue, 1, problem, target
    )


def _multiply(config: Config, splits: int, problem: Problem, target: Target, *, partial: bool) -> Launch:
    """The GEMM. With `partial`, each split writes its accumulators alone, behind those of the one before."""
    tile, program, depth = config.tile, config.program(), config.tile.depth_bytes // config.element_bytes
    tiling = Tiling.of(problem, Extent(tile.rows, tile.columns), config.epilogue.sides)
    cluster, pdl = (1, 1 if partial else splits), architecture(target).pdl
    start = launcher(program, target, (tiling.tiles, splits), tile.shared_bytes, cluster=cluster, pdl=pdl)
    pack = program.arguments.packer(
        split_stride=second_pass.split_stride(problem) if partial else 0,
        k=problem.k,
        split_length=math.ceil(problem.k / splits / depth) * depth,
    )
    a_lines = _lines_packer(problem.multiplied_a, problem.k, config.transposed_a, is_cut=config.grouped)
    b_lines = _lines_packer(problem.b, problem.k, config.transposed_b)
    pack_epilogue, pack_tiles = config.epilogue.packer(problem, partial=partial), tiling.packer(problem)
    pack_batch, fused = second_pass.batch_packer(problem), config.operand_tensors

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a, b = _first_tensor(spec.a), _first_tensor(spec.b)
        arguments = pack(
            all=bound_bytes(spec.a, spec.b) if fused else (),
            a=a_lines(a),
            b=b_lines(b),
            epilogue=pack_epilogue(spec, out),
            batch=pack_batch(a, b, out, None if partial else spec.bias),
            tiles=pack_tiles(spec),
        )
        start(arguments)

    return launch


def _first_tensor(operand: Any) -> torch.Tensor:
    return operand.tensors[0] if isinstance(operand, Bound) else stored(operand)


def _lines_packer(
    operand: Operand, k: int, transposed: bool, is_cut: bool = False
) -> Callable[[torch.Tensor], bytes]:
    """A function from the operand's tensor to a packed `Lines`."""
    width, (across, along) = load_width(operand, k, is_cut), (-1, -2) if transposed else (-2, -1)

    def pack(tensor: torch.Tensor) -> bytes:
        # A dimension of size 1 can have any stride, but even an empty copy needs an aligned address.
        stride, size = tensor.stride(across) if tensor.shape[across] > 1 else 0, tensor.itemsize
        step = 1 if width else tensor.stride(along)
        return _pack_lines(
            data=tensor.data_ptr(), stride=stride * size, element_stride=step * size, width=width
        )

    return pack
