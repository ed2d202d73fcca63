"""Descriptors for the Tensor Memory Accelerator (TMA)."""

import ctypes
from collections.abc import Sequence

import torch

from gemmcore import LaunchError
from gemmcore.backends.cuda.runtime import driver

TENSOR_MAP_BYTES = 128
_ELEMENT_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}  # by bytes: TMA only moves them
_SWIZZLES = {32: "32B", 64: "64B", 128: "128B"}  # by the bytes in a row of the box


def tensor_map(
    address: int, element_bytes: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]
) -> bytes:
    """A TMA descriptor, swizzled if a row of the box has 32, 64 or 128 bytes. Past the edges lie zeros.

    Dimensions go innermost first. The strides are in bytes, and leave out the innermost.
    """
    cuda = driver.binding()
    if not driver.thread.__dict__:
        driver.adopt_thread(torch.cuda.current_device())
    swizzle = _SWIZZLES.get(box[0] * element_bytes, "NONE")
    encoded = driver.call(
        LaunchError,
        "cuTensorMapEncodeTiled",
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_ELEMENT_TYPES[element_bytes]}"),
        len(sizes),
        address,
        list(map(cuda.cuuint64_t, sizes)),
        list(map(cuda.cuuint64_t, strides)),
        list(map(cuda.cuuint32_t, box)),
        [cuda.cuuint32_t(1)] * len(sizes),  # every element
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
