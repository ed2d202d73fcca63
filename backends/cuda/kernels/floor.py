"""A launch that only reads a tensor, for benchmarks."""

import struct
from collections.abc import Callable

import torch

from gemmcore import Target
from gemmcore.backends.cuda.runtime.compiler import Program
from gemmcore.backends.cuda.runtime.driver import launcher

PROGRAM = Program("floor/read.cu", "Read", 512, struct.Struct("P q P"))
_VECTORS_PER_BLOCK = 4 * PROGRAM.threads


def reader(like: torch.Tensor, target: Target) -> Callable[[torch.Tensor], None]:
    """A function that reads any contiguous, aligned tensor of this one's size."""
    vectors = like.nbytes // 16
    launch = launcher(PROGRAM, target, (max(1, -(-vectors // _VECTORS_PER_BLOCK)), 1))
    sink = like.new_empty(1, dtype=torch.int32)
    return lambda tensor: launch(PROGRAM.arguments.pack(tensor.data_ptr(), vectors, sink.data_ptr()))
