"""BiasEpilogue of csrc_cuda/epilogue.cuh, as arguments."""

import torch

LAYOUT = "Pqqi 0P Pqqi 0P"
FORMAT_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.int32: 3}


def matrix(tensor: torch.Tensor | None) -> tuple[int, ...]:
    """The result or the bias. A vector has no row stride: every row reads the same values."""
    if tensor is None:
        return 0, 0, 0, 0
    return tensor.data_ptr(), *(0, *tensor.stride())[-2:], FORMAT_CODES[tensor.dtype]


def batch_strides(tensor: torch.Tensor | None, dims: int) -> tuple[int, ...]:
    """In bytes, with zeros for the dimensions that it lacks."""
    if tensor is None:
        return (0,) * dims
    return ((0,) * dims + tuple(stride * tensor.itemsize for stride in tensor.stride()[:-2]))[-dims:]
