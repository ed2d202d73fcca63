"""`quantize_a` as a launch of its own: csrc_hip/kernels/quantize_rows.hip."""

import torch

from gemmcore import GemmSpec, Launch, Problem, Quantized, Target
from gemmcore.backends.rocm.archs import CDNA
from gemmcore.backends.rocm.formats import FORMATS, SIXTEEN_BIT
from gemmcore.backends.rocm.kernels import common
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.formats import encoded
from gemmcore.jit import I32, I64, PLAIN, POINTER, Struct
from gemmcore.plugin import Quantizer

ARGUMENTS = Struct(a=POINTER, a_stride=I64, codes=POINTER, scales=POINTER, k=I32)
MAX_TOKENS = 2**32 // common.WAVE_SIZE - 1  # each has a wave, and a grid fewer than 2^32 threads


def quantizing(multiply: Launch, problem: Problem, target: Target) -> Launch:
    """Wraps a launch so that `quantize_a` is done first, and `multiply` gets a `Quantized` as `spec.a`.

    FP8 from aligned 16-bit rows takes one HIP launch, and anything else torch's operations. The bytes are
    those of `gemmcore.quantize` either way. Without `quantize_a` it returns `multiply` itself.
    """
    name = problem.quantize_a
    if name is None:
        return multiply
    scaling, quantizer = problem.multiplied_a.scale, _quantizer(problem, name, target)

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        assert isinstance(spec.a, torch.Tensor)
        a = encoded(spec.a, name, scaling, problem.rounding, quantizer)
        multiply(spec.replace(a=a, quantize_a=None, rounding=None), out)

    return launch


def program(source_format: str, format: str) -> Program:
    return common.program(
        "quantize_rows", common.WAVE_SIZE, ARGUMENTS, PLAIN, From=FORMATS[source_format], To=FORMATS[format]
    )


def _quantizer(problem: Problem, name: str, target: Target) -> Quantizer | None:
    """Our kernel, if it takes this problem."""
    a = problem.a
    known = target.arch in CDNA and a.format in SIXTEEN_BIT and name in FORMATS and FORMATS[name].encodes_rows
    in_vectors = a.alignment == common.VECTOR_BYTES and 2 * problem.k % common.VECTOR_BYTES == 0
    fits = not problem.batch and problem.m <= MAX_TOKENS and problem.k <= common.MAX_SIZE
    if not (known and a.layout in ("packed", "row") and in_vectors and fits):
        return None
    start, pack = launcher(program(a.format, name), target, [problem.m]), ARGUMENTS.packer(k=problem.k)

    def quantize(x: torch.Tensor, into: Quantized, rounding: str) -> None:
        codes, scales = into.data.data_ptr(), into.scale.data_ptr()
        start(pack(a=x.data_ptr(), a_stride=x.stride(0), codes=codes, scales=scales), x, into)

    return quantize
