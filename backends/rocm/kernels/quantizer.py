"""`quantize_a` as a launch of its own: csrc_hip/kernels/quantize.hip."""

import enum
from collections.abc import Callable, Sequence

import torch

from gemmcore import GemmSpec, Launch, Operand, Problem, Target
from gemmcore.backends.rocm.archs import ARCHITECTURES
from gemmcore.backends.rocm.formats import FORMATS, SIXTEEN_BIT, DeviceFormat
from gemmcore.backends.rocm.kernels import common, operands
from gemmcore.backends.rocm.runtime.launch import launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.formats import assembled, named
from gemmcore.jit import I32, I64, PLAIN, POINTER, U32, Struct
from gemmcore.plugin import multiplied_a

ARGUMENTS = Struct(
    a=POINTER,
    a_stride=I64,
    **dict.fromkeys(("codes", "scales", "factors", "given", "maxima"), POINTER),
    m=I32,
    k=I32,
    kind=I32,
    rounding=U32,
)
MAX_TOKENS = 2**32 // common.THREADS - 1  # each has a workgroup, and a grid fewer than 2^32 threads
MAX_RESCANNED_TOKENS = 16  # up to here, every workgroup finds a whole tensor's largest value for itself

_OCP, _FNUZ = "fp8_e4m3", "fp8_e4m3fnuz"
_OCP_AS_FNUZ = FORMATS[_OCP]._replace(policy="E4m3AsFnuz")


class Kind(enum.IntEnum):
    """As in the kernel. The first four are the values of `a_scale`."""

    row, group, static, tensor, maxima, tensor_of_maxima = range(6)


def quantizing(multiply: Launch, problem: Problem, target: Target) -> Launch:
    """Wraps a launch so that `quantize_a` is done first, and `multiply` gets a `Quantized` as `spec.a`.

    Aligned 16-bit rows take one HIP launch, or two for one scale over more than 16 rows, and anything else
    torch's operations. The bytes are those of `gemmcore.quantize` either way. Without `quantize_a` it
    returns `multiply` itself.
    """
    return quantizing_to(problem.multiplied_a, multiply, problem, target)


def native_a(problem: Problem, target: Target) -> Operand:
    """`problem.multiplied_a`; or the same values in the architecture's dialect of FP8, if that is free."""
    is_converted = problem.quantize_a == _OCP and ARCHITECTURES[target.arch].fp8 == "fnuz"
    a = problem.multiplied_a
    return (
        a.replace(format=_FNUZ)
        if is_converted and problem.b.format == _OCP and _takes(problem, target)
        else a
    )


def quantizing_to(a: Operand, multiply: Launch, problem: Problem, target: Target) -> Launch:
    """`quantizing`, where `a` is `problem.multiplied_a` or `native_a`."""
    if problem.quantize_a is None:
        return multiply
    quantize = _quantizer(a, problem, target) if _takes(problem, target) else None

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        codes, scale, *others = (
            quantize(spec) if quantize else multiplied_a(spec.a, problem, spec.a_scale).tensors
        )
        own = assembled(codes, scale, a.format, a.scale, *others)  # even if the shapes fit a simpler scaling
        multiply(spec.replace(a=own, quantize_a=None, rounding=None, a_scale=None), out)

    return launch


def program(source_format: str, to: DeviceFormat, has_factor: bool) -> Program:
    config: dict[str, common.Member] = {"From": FORMATS[source_format], "To": to, "kHasFactor": has_factor}
    return common.program("quantize", common.THREADS, ARGUMENTS, PLAIN, kThreads=common.THREADS, **config)


def _takes(problem: Problem, target: Target) -> bool:
    name = problem.quantize_a
    known = target.arch in ARCHITECTURES and name in FORMATS and FORMATS[name].encodes
    is_matrix = not (problem.batch or problem.fused_a) and 0 < problem.m <= MAX_TOKENS and problem.k > 0
    return (
        known
        and is_matrix
        and problem.a.format in SIXTEEN_BIT
        and operands.is_in_vectors(problem.a, problem.k)
    )


def _quantizer(a: Operand, problem: Problem, target: Target) -> Callable[[GemmSpec], Sequence[torch.Tensor]]:
    """Its function gives the codes and the parts."""
    assert problem.quantize_a
    own, shape = named(a.format), (problem.m, problem.k)
    parts, to = own.parts(a.scale), FORMATS[a.format] if a.format == problem.quantize_a else _OCP_AS_FNUZ
    has_factor, has_bytes = parts[-1].factor, not parts[0].factor
    start = launcher(program(problem.a.format, to, has_factor), target, [problem.m])
    pack = ARGUMENTS.packer(m=problem.m, k=problem.k, rounding=to.roundings.get(problem.rounding, 0))
    rooms = [(own.data_shape(shape), own.dtype), *((each.shape(shape), each.dtype) for each in parts)]
    is_large = problem.a_scale == "tensor" and problem.m > MAX_RESCANNED_TOKENS
    kinds = (Kind.maxima, Kind.tensor_of_maxima) if is_large else (Kind[problem.a_scale],)

    def quantize(spec: GemmSpec) -> Sequence[torch.Tensor]:
        x, given = spec.a, spec.a_scale if problem.a_scale == "static" else None
        codes, scale, *_ = tensors = [x.new_empty(size, dtype=dtype) for size, dtype in rooms]
        maxima = x.new_empty(problem.m, dtype=torch.int32) if is_large else None
        for kind in kinds:
            packed = pack(
                a=x.data_ptr(),
                a_stride=x.stride(0),
                codes=codes.data_ptr(),
                scales=scale.data_ptr() if has_bytes else 0,
                factors=tensors[-1].data_ptr() if has_factor else 0,
                given=0 if given is None else given.data_ptr(),
                maxima=0 if maxima is None else maxima.data_ptr(),
                kind=kind,
            )
            start(packed, x, given, maxima, *tensors)
        return tensors

    return quantize
