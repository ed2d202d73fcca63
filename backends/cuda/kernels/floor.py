"""A launch that only reads a tensor: the floor that benchmarks set beside a memory-bound GEMM."""

from collections.abc import Callable

import torch

from gemmcore import Target
from gemmcore.backends.cuda.runtime import Program, include, launcher
from gemmcore.jit import I64, POINTER, Struct

VECTOR_BYTES = 16
LOADS_IN_FLIGHT = 4  # by each thread, before it uses the first
ARGUMENTS = Struct(data=POINTER, vectors=I64, sink=POINTER)
PROGRAM = Program(
    include("floor/read.cu"), "Read<Config>", 512, ARGUMENTS, config={"kInFlight": LOADS_IN_FLIGHT}
)


def reader(like: torch.Tensor, target: Target) -> Callable[[torch.Tensor], None]:
    """A function that reads any contiguous, aligned tensor of this one's size."""
    vectors = like.nbytes // VECTOR_BYTES
    launch = launcher(PROGRAM, target, (max(1, -(-vectors // (LOADS_IN_FLIGHT * PROGRAM.threads))), 1))
    sink, pack = like.new_empty(1, dtype=torch.int32), ARGUMENTS.packer(vectors=vectors)
    return lambda tensor: launch(pack(data=tensor.data_ptr(), sink=sink.data_ptr()))
