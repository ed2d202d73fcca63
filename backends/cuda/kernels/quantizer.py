"""Launches the kernels of csrc_cuda/quantize/, for `quantize` and `quantize_a`."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gemmcore import Problem, Quantized, SpecError, Target
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels import epilogue
from gemmcore.backends.cuda.kernels.scheme import FORMATS, DeviceFormat
from gemmcore.backends.cuda.runtime import Program, include, launcher
from gemmcore.formats import Matrix, assembled, named
from gemmcore.formats.mxfp4 import ROUNDING_CARRY
from gemmcore.jit import BOOL, I32, I64, POINTER, U32, Struct, ahead

THREADS, EXPAND_THREADS, WARP_SIZE = 512, 256, 32
VECTOR_BYTES = 16
RUN = 8  # values that a thread takes at a time
MAX_WARP_RUNS = 128  # a region with more gets a block: that costs a barrier, and saves rounds of loads

ARGUMENTS = Struct(
    x=epilogue.MATRIX,
    batch_stride=I64,
    to=Struct(data=POINTER, scales=POINTER, rounding_carry=U32),
    block_maxima=POINTER,
    regions=I64,
    rows=I32,
    k=I32,
    region_rows=I32,
    region_k=I32,
    team=I32,
    only_measures=BOOL,
)
EXPAND_ARGUMENTS = Struct(
    data=POINTER, row_stride=I64, scale=epilogue.SCALE, out=POINTER, vectors=I64, row_vectors=I64
)

Encode = Callable[[torch.Tensor, int, int], None]
"""Takes the floats, and the addresses for the codes and the scales."""


class Job(NamedTuple):
    """All that a quantiser's launch depends on."""

    encoder: str
    """Its C++ policy."""
    shape: tuple[int, int, int]
    """The batch, the rows and K."""
    extents: tuple[int | None, int | None]
    """The rows and the values of K that share a scale; None for all."""
    rounding: str


def program(encoder: str) -> Program:
    config: dict[str, int | str] = {"Encoder": encoder, "kThreads": THREADS}
    return Program(include("quantize/quantize.cu"), "Quantize<Config>", THREADS, ARGUMENTS, config=config)


def expand_program(row: DeviceFormat) -> Program:
    config = {"Decoder": row.decoder.format(to=FORMATS[row.holder].type, fp8=False)}
    source = include("quantize/expand.cu")
    return Program(source, "Expand<Config>", EXPAND_THREADS, EXPAND_ARGUMENTS, config=config)


def quantize(target: Target, x: torch.Tensor, into: Quantized, rounding: str) -> object:
    """This backend's `Quantizer`."""
    extents = _extents(into.format, into.scaling)
    # Only where a scale spans some rows do the members of a batch matter.
    rows = x.shape[-2] if extents[0] not in (None, 1) and x.dim() > 1 else x.shape[:-1].numel()
    x = x.reshape(-1, rows, x.shape[-1])
    job = Job(FORMATS[into.format].encoder, (len(x), rows, x.shape[-1]), extents, rounding)
    # A launcher that only notes its program for compiling ahead must not be kept.
    encode = _kept_encoder(job, target, x.device) if ahead.jobs.get() is None else _encoder(job, target)
    encode(x, into.data.data_ptr(), into.scale.data_ptr())
    return None


def activation_quantizer(
    problem: Problem, target: Target, *, pdl: bool = False
) -> Callable[[Any], Quantized]:
    """Return a function that quantises `spec.a` as `problem.quantize_a` asks, in one launch.

    Call this in a kernel's `build`, and the function in its launch. The result is contiguous, with per-token
    scales unless its format has scales of its own. With `pdl` the launch overlaps the previous kernel and
    the next, which must then be one that calls `wait_for_previous_kernel` before it reads anything.
    """
    if (name := problem.quantize_a) is None:
        raise SpecError("the problem has no quantize_a, so there are no activations to quantise")
    row, scaling = FORMATS[name], problem.multiplied_a.scale
    job = _activation_job(problem, row.encoder)
    encode = _encoder(job, target, pdl)
    shape, k, dtype = (*problem.batch, problem.m), problem.k, named(name).dtype
    data_shape, scale_shape = (*shape, int(k * row.bytes)), (*shape, k // (row.group or k))
    scale_dtype, is_batched = torch.uint8 if row.group else torch.float32, bool(problem.batch)

    def quantized(a: torch.Tensor) -> Quantized:
        data, scale = a.new_empty(data_shape, dtype=dtype), a.new_empty(scale_shape, dtype=scale_dtype)
        encode(a.reshape(job.shape) if is_batched else a, data.data_ptr(), scale.data_ptr())
        return assembled(data, scale, name, scaling)

    return quantized


def activations(problem: Problem, target: Target) -> Callable[[Any], Matrix] | None:
    """The launch that must come before a GEMM's, if any. It gives `a` as that kernel's Scheme has it."""
    row, pdl = FORMATS[problem.formats[0]], architecture(target).pdl
    if not row.holder:
        return activation_quantizer(problem, target, pdl=pdl) if problem.quantize_a else None
    shape, dtype = (problem.m, problem.k), named(row.holder).dtype
    if not problem.quantize_a:
        return _expander(row, shape, dtype, target, pdl)
    encode = _encoder(_activation_job(problem, row.holder_encoder), target, pdl)

    def rounded(a: torch.Tensor) -> torch.Tensor:
        values = a.new_empty(shape, dtype=dtype)
        encode(a, values.data_ptr(), 0)
        return values

    return rounded


def _extents(format: str, scaling: str | None) -> tuple[int | None, int | None]:
    scale = named(format).parts(scaling)[0]
    return scale.rows, scale.k


def _activation_job(problem: Problem, encoder: str) -> Job:
    shape = math.prod(problem.batch), problem.m, problem.k
    return Job(encoder, shape, _extents(problem.formats[0], problem.multiplied_a.scale), problem.rounding)


@functools.lru_cache(1024)
def _kept_encoder(job: Job, target: Target, device: torch.device) -> Encode:
    """A launcher belongs to the device that is current, so that is part of the key."""
    return _encoder(job, target)


def _encoder(job: Job, target: Target, pdl: bool = False) -> Encode:
    (batch, rows, k), is_one_region = job.shape, job.extents == (None, None)
    region_rows, region_k = job.extents[0] or rows, job.extents[1] or k
    regions = batch * math.ceil(rows / region_rows) * math.ceil(k / region_k)
    team = _team(region_rows * math.ceil(region_k / RUN), is_one_region, target)
    blocks = math.ceil(regions * team / THREADS)
    start = launcher(program(job.encoder), target, (blocks, 1), pdl=pdl)
    sizes = {"regions": regions, "rows": rows, "k": k, "region_rows": region_rows, "region_k": region_k}
    pack = ARGUMENTS.packer(to={"rounding_carry": ROUNDING_CARRY[job.rounding]}, team=team, **sizes)

    def encode(x: torch.Tensor, data: int, scales: int, maxima: int = 0, only_measures: bool = False) -> None:
        start(
            pack(
                x=epilogue.matrix_bytes(x),
                batch_stride=x.stride(0) * x.itemsize if batch > 1 else 0,
                to__data=data,
                to__scales=scales,
                block_maxima=maxima,
                only_measures=only_measures,
            )
        )

    def measure_and_encode(x: torch.Tensor, data: int, scales: int) -> None:
        maxima = x.new_empty(blocks, dtype=torch.int32)
        for only_measures in (True, False):
            encode(x, data, scales, maxima.data_ptr(), only_measures)

    return measure_and_encode if is_one_region and blocks > 1 else encode


def _team(runs: int, is_one_region: bool, target: Target) -> int:
    """The threads that take a region of so many runs."""
    if is_one_region:
        return THREADS * min(target.multiprocessors, math.ceil(runs / THREADS))
    return THREADS if runs > MAX_WARP_RUNS else min(WARP_SIZE, 1 << (runs - 1).bit_length())


def _expander(
    row: DeviceFormat, shape: tuple[int, int], dtype: torch.dtype, target: Target, pdl: bool
) -> Callable[[Quantized], torch.Tensor]:
    row_vectors = int(shape[1] * row.bytes) // VECTOR_BYTES
    vectors = shape[0] * row_vectors
    start = launcher(expand_program(row), target, (math.ceil(vectors / EXPAND_THREADS), 1), pdl=pdl)
    pack = EXPAND_ARGUMENTS.packer(vectors=vectors, row_vectors=row_vectors)

    def expanded(a: Quantized) -> torch.Tensor:
        codes, scale = a.data, epilogue.scale_bytes(a)
        values = codes.new_empty(shape, dtype=dtype)
        start(pack(data=codes.data_ptr(), row_stride=codes.stride(0), scale=scale, out=values.data_ptr()))
        return values

    return expanded
