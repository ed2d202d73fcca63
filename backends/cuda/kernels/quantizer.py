"""Launches csrc_cuda/quantize/quantize.cu and rows.cu, for `quantize` and `quantize_a`."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from gemmcore import Quantized, Target
from gemmcore.backends.cuda.kernels import epilogue
from gemmcore.backends.cuda.kernels.scheme import FORMATS, HALVES, device_format, has_part, rounding_carry
from gemmcore.backends.cuda.runtime import Program, include, launcher
from gemmcore.formats import named
from gemmcore.jit import BOOL, I32, I64, POINTER, U32, ConfigValue, Struct, ahead

THREADS, WARP_SIZE = 512, 32
VECTOR_BYTES = 16
RUN = 8  # values that a thread takes at a time
RESIDENT_BLOCKS = 3  # on an SM, where the whole grid shares a scale
MAX_WARP_RUNS = 128  # a region with more gets a block: that costs a barrier, and saves rounds of loads

HELD_RUNS = 4  # by each thread of the one-pass kernel: enough loads in flight to keep memory busy
HELD_THREADS = (128, 256, 512, 1024)
FEW_COPIES = 2  # for each SM: up to so many copies of rows, each gets a block
MAX_HELD_K = RUN * HELD_RUNS * HELD_THREADS[-1]
MAX_GROUPED_K = (2**16 - 1) * RUN * HELD_RUNS * HELD_THREADS[0]  # the pieces of a row are the grid's y

DESTINATION = Struct(data=POINTER, scales=POINTER, others=POINTER, static_scale=POINTER, rounding_carry=U32)
ARGUMENTS = Struct(
    x=epilogue.MATRIX,
    batch_stride=I64,
    to=DESTINATION,
    block_maxima=POINTER,
    regions=I64,
    rows=I32,
    k=I32,
    region_rows=I32,
    region_k=I32,
    team=I32,
    only_measures=BOOL,
)
ROWS_ARGUMENTS = Struct(
    x=POINTER, row_stride=I64, places=POINTER, to=DESTINATION, k=I32, copies=U32, blocks=U32
)

Encode = Callable[..., None]
"""Takes the floats, and the addresses of a `Destination`; in one pass, also that of the copies' places."""


class Job(NamedTuple):
    """All that a quantiser's launch depends on."""

    encoder: str
    """Its C++ policy."""
    shape: tuple[int, int, int]
    """The batch, the rows and K."""
    extents: tuple[int | None, int | None]
    """The rows and the values of K that share a scale; None for all."""
    rounding_carry: int = 0
    aligned: str | None = None
    """The floats' format, if it has 16 bits and they are one matrix of aligned rows."""
    is_packed: bool = False
    """Whether those rows follow each other with no gap."""
    copies: int = 0
    """Unless 0, each row is stored in so many places, which only the device knows."""

    @property
    def is_one_pass(self) -> bool:
        (_, _, k), (rows, group) = self.shape, self.extents
        longest = MAX_GROUPED_K if group else MAX_HELD_K
        return bool(self.aligned) and rows == 1 and k % RUN == 0 and k <= longest

    @property
    def can_be_one_row(self) -> bool:
        """Whole groups that follow each other need not know where rows end."""
        group = self.extents[1]
        has_whole_groups = group is not None and self.shape[2] % group == 0
        return (
            has_whole_groups and self.is_packed and not self.copies and math.prod(self.shape) <= MAX_GROUPED_K
        )


def program(encoder: str) -> Program:
    config: dict[str, ConfigValue] = {"Encoder": encoder, "kThreads": THREADS}
    return Program(include("quantize/quantize.cu"), "Quantize<Config>", THREADS, ARGUMENTS, config=config)


def rows_program(encoder: str, format: str, threads: int, group: int, scatters: bool = False) -> Program:
    config: dict[str, ConfigValue] = {
        "Input": FORMATS[format].type,
        "Encoder": encoder,
        "kThreads": threads,
        "kRuns": HELD_RUNS,
        "kGroup": group,
        "kScatters": scatters,
    }
    return Program(
        include("quantize/rows.cu"), "QuantizeRows<Config>", threads, ROWS_ARGUMENTS, config=config
    )


def can_quantize(format: str, scaling: str | None) -> bool:
    row = device_format(format, scaling)
    return bool(row and row.encoder) and not has_part(format, scaling, "order")


def quantize(target: Target, x: torch.Tensor, into: Quantized, rounding: str) -> object:
    """This backend's `Quantizer`."""
    row, own, extents = (
        device_format(into.format, into.scaling),
        named(into.format),
        extents_of(into.format, into.scaling),
    )
    assert row
    # Only where a scale spans some rows do the members of a batch matter.
    rows = x.shape[-2] if extents[0] not in (None, 1) and x.dim() > 1 else x.shape[:-1].numel()
    x = x.reshape(-1, rows, x.shape[-1])
    job = Job(row.encoder, (len(x), rows, x.shape[-1]), extents, rounding_carry(into.format, rounding))
    if into.scaling not in own.inexact_scalings:  # those need both extremes
        job = job._replace(aligned=_aligned_format(x))
    # A launcher that only notes its program for compiling ahead must not be kept.
    encode = _kept_encoder(job, target, x.device) if ahead.jobs.get() is None else encoder(job, target)
    encode(x, *(each.data_ptr() for each in into.tensors))
    return None


def _aligned_format(x: torch.Tensor) -> str | None:
    is_aligned = x.stride(-1) == 1 and (x.data_ptr() | x.stride(-2) * x.itemsize) % VECTOR_BYTES == 0
    return next((name for name in HALVES if is_aligned and named(name).dtype == x.dtype), None)


def extents_of(format: str, scaling: str | None) -> tuple[int | None, int | None]:
    """Of the region that one encoder serves: that of the global scale, if there is one."""
    parts = named(format).parts(scaling)
    part = next((each for each in parts if each.factor), parts[0])
    return part.rows, part.k


@functools.lru_cache(1024)
def _kept_encoder(job: Job, target: Target, device: torch.device) -> Encode:
    """A launcher belongs to the device that is current, so that is part of the key."""
    return encoder(job, target)


def encoder(job: Job, target: Target, pdl: bool = False) -> Encode:
    return (_in_one_pass if job.is_one_pass else _in_two_passes)(job, target, pdl)


def _in_one_pass(job: Job, target: Target, pdl: bool) -> Encode:
    assert job.aligned
    (batch, rows, k), group, sms = job.shape, job.extents[1] or 0, target.multiprocessors
    rows *= batch
    # With few rows the time is that of one thread's work, so each gets as few runs and copies as can be.
    needed = k / RUN if rows <= sms else 0 if group else k / RUN / HELD_RUNS
    threads = next((each for each in HELD_THREADS if each >= needed), HELD_THREADS[-1])
    blocks = job.copies if 0 < rows * job.copies <= FEW_COPIES * sms else 1  # for each row
    if rows > sms and job.can_be_one_row:  # which then fills every block
        rows, k = 1, rows * k
    program = rows_program(job.encoder, job.aligned, threads, group, job.copies > 0)
    start = launcher(program, target, (rows * blocks, math.ceil(k / (RUN * HELD_RUNS * threads))), pdl=pdl)
    pack = ROWS_ARGUMENTS.packer(
        to={"rounding_carry": job.rounding_carry}, k=k, copies=job.copies // blocks, blocks=blocks
    )

    def encode(
        x: torch.Tensor, data: int, scales: int = 0, others: int = 0, static: int = 0, places: int = 0
    ) -> None:
        start(
            pack(
                x=x.data_ptr(),
                row_stride=2 * x.stride(-2),
                places=places,
                to__data=data,
                to__scales=scales,
                to__others=others,
                to__static_scale=static,
            )
        )

    return encode


def _in_two_passes(job: Job, target: Target, pdl: bool) -> Encode:
    (batch, rows, k), is_one_region = job.shape, job.extents == (None, None)
    region_rows, region_k = job.extents[0] or rows, job.extents[1] or k
    regions = batch * math.ceil(rows / region_rows) * math.ceil(k / region_k)
    team = _team(region_rows * math.ceil(region_k / RUN), is_one_region, target)
    blocks = math.ceil(regions * team / THREADS)
    start = launcher(program(job.encoder), target, (blocks, 1), pdl=pdl)
    sizes = {"regions": regions, "rows": rows, "k": k, "region_rows": region_rows, "region_k": region_k}
    pack = ARGUMENTS.packer(team=team, **sizes)
    pack_destination = DESTINATION.packer(rounding_carry=job.rounding_carry)
    is_two_launches = is_one_region and blocks > 1

    def encode(x: torch.Tensor, data: int, scales: int = 0, others: int = 0, static: int = 0) -> None:
        maxima = x.new_empty(blocks, dtype=torch.int32) if is_two_launches else None
        for only_measures in (True, False) if is_two_launches else (False,):
            start(
                pack(
                    x=epilogue.matrix_bytes(x),
                    batch_stride=x.stride(0) * x.itemsize if batch > 1 else 0,
                    to=pack_destination(data=data, scales=scales, others=others, static_scale=static),
                    block_maxima=0 if maxima is None else maxima.data_ptr(),
                    only_measures=only_measures,
                )
            )

    return encode


def _team(runs: int, is_one_region: bool, target: Target) -> int:
    """The threads that take a region of so many runs."""
    if is_one_region:
        return THREADS * min(RESIDENT_BLOCKS * target.multiprocessors, math.ceil(runs / THREADS))
    return THREADS if runs > MAX_WARP_RUNS else min(WARP_SIZE, 1 << (runs - 1).bit_length())
