"""Launches the kernels of csrc_cuda/quantize/, for `quantize` and `quantize_a`."""

import functools
import math
import struct
from collections.abc import Callable

import torch

from gemmcore import Problem, Quantized, Target
from gemmcore.backends.cuda.kernels import epilogue
from gemmcore.backends.cuda.runtime.compiler import Program
from gemmcore.backends.cuda.runtime.driver import can_overlap, launcher, zeros
from gemmcore.formats._codec import ROUNDING_CARRY
from gemmcore.formats._names import DTYPES, MX_BLOCK, SCALE_EXTENTS, Rounding, Scaling
from gemmcore.formats._quantized import Matrix, assembled

THREADS = 512
RUN = 8  # values that a thread takes at a time

ARGUMENTS = struct.Struct(f"{epilogue.MATRIX} q PPI 0P P q 5i 0P")
ENCODERS = {
    "mxfp4": "ToMxfp4",
    "mxfp4 as bf16": "ToMxfp4AsBf16",
    "fp8_e4m3": "ToE4m3",
    "fp8_e4m3fnuz": "ToE4m3Fnuz",
    "int8": "ToInt8",
}
EXPAND = Program("quantize/expand.cu", "Expand", 256, struct.Struct(f"Pq {epilogue.MATRIX} Pqq"))

Encode = Callable[[torch.Tensor, int, int, Rounding], None]
"""Takes the floats, and the addresses for the data and the scales."""


def program(encoder: str) -> Program:
    return Program("quantize/quantize.cu", f"Quantize<{ENCODERS[encoder]}, {THREADS}>", THREADS, ARGUMENTS)


def quantize(target: Target, x: torch.Tensor, into: Quantized, rounding: Rounding) -> None:
    rows = x.shape[-2] if into.scaling == "block" and x.dim() > 1 else x.shape[:-1].numel()
    x = x.reshape(-1, rows, x.shape[-1])
    make = _encoder if x.is_meta else _cached_encoder  # a meta tensor is only for compiling ahead
    encode = make(into.format, into.scaling, *x.shape, target, False, x.device)
    encode(x, into.data.data_ptr(), into.scale.data_ptr(), rounding)


def activations(problem: Problem, target: Target) -> Callable[[Matrix], Matrix] | None:
    """The launch that must come before a product's, if any. It gives `a` as that kernel's Scheme has it."""
    name, m, k = problem.quantize_a, problem.m, problem.k
    if name is None:
        return _expander(m, k, target) if problem.a.format == "mxfp4" else None
    kind = ("mxfp4 as bf16", None) if name == "mxfp4" else (name, "row")
    encode = _encoder(*kind, 1, m, k, target, can_overlap(target))

    def quantized(a: torch.Tensor) -> Matrix:
        if name == "mxfp4":
            values = a.new_empty(m, k, dtype=torch.bfloat16)
            encode(a, values.data_ptr(), 0, problem.rounding)
            return values
        data, scale = a.new_empty(m, k, dtype=DTYPES[name]), a.new_empty(m, 1, dtype=torch.float32)
        encode(a, data.data_ptr(), scale.data_ptr(), problem.rounding)
        return assembled(data, scale, name, "row")

    return quantized  # type: ignore[return-value]


def _encoder(
    encoder: str,
    scaling: Scaling | None,
    batch: int,
    rows: int,
    k: int,
    target: Target,
    overlap: bool,
    *device: object,
) -> Encode:
    """For the current device, which the last argument names for a cache."""
    region = [extent or size for extent, size in zip(SCALE_EXTENTS[scaling], (rows, k), strict=True)]
    regions = batch * math.ceil(rows / region[0]) * math.ceil(k / region[1])
    runs, whole_grid = region[0] * math.ceil(region[1] / RUN), scaling == "tensor"
    if whole_grid:
        team = THREADS * min(target.multiprocessors, math.ceil(runs / THREADS))
    else:
        team = THREADS if runs > 128 else min(32, 1 << (runs - 1).bit_length())
    grid = math.ceil(regions * team / THREADS), 1
    start = launcher(program(encoder), target, grid, overlap=overlap, cooperative=whole_grid)

    def encode(x: torch.Tensor, data: int, scales: int, rounding: Rounding) -> None:
        meeting = zeros(2, x.device) if whole_grid else None
        source = *epilogue.matrix(x), *epilogue.batch_strides(x, 1)
        to = data, scales, ROUNDING_CARRY[rounding], 0 if meeting is None else meeting.data_ptr()
        start(ARGUMENTS.pack(*source, *to, regions, rows, k, *region, team))

    return encode


_cached_encoder = functools.lru_cache(1024)(_encoder)


def _expander(m: int, k: int, target: Target) -> Callable[[Matrix], Matrix]:
    blocks = m * k // MX_BLOCK
    start = launcher(EXPAND, target, (math.ceil(blocks / EXPAND.threads), 1), overlap=can_overlap(target))

    def expanded(a: Quantized) -> Matrix:
        values = a.data.new_empty(m, k, dtype=torch.bfloat16)
        source = a.data.data_ptr(), a.data.stride(0), *epilogue.scale(a)
        start(EXPAND.arguments.pack(*source, values.data_ptr(), blocks, k // MX_BLOCK))
        return values

    return expanded  # type: ignore[return-value]
