"""Launches csrc_cuda/tiled/sum_splits.cu: from sums in memory, through the epilogue, to the result."""

import math
from collections.abc import Callable

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.cuda.archs import architecture
from gemmcore.backends.cuda.kernels import costs, scheduler
from gemmcore.backends.cuda.kernels.epilogue import Epilogue, batch_strides
from gemmcore.backends.cuda.runtime import Program, include, launcher
from gemmcore.jit import I32, I64, POINTER, U32, ConfigValue, Functions, Struct

THREADS = 256
BATCH_DIMS = 2
SUM_BYTES = 4
START_US = 2.5
DTYPES = {"float": torch.float32, "int": torch.int32}

STRIDES = Struct(outer=I64, inner=I64)
BATCH = Struct(a=STRIDES, b=STRIDES, out=STRIDES, bias=STRIDES, inner_size=U32)
_pack_strides, _pack_batch = STRIDES.packer(), BATCH.packer()

Finish = Callable[[GemmSpec, torch.Tensor, torch.Tensor], None]
"""Takes the spec, the result and the sums."""


def program(sum_type: str, epilogue: Epilogue, grouped: bool = False) -> Program:
    arguments = Struct(
        partials=POINTER,
        results=I64,
        epilogue=epilogue.struct,
        batch=BATCH,
        groups=scheduler.GROUPS,
        m=I32,
        n=I32,
        splits=I32,
    )
    config: dict[str, ConfigValue] = {"Sum": sum_type, "Epilogue": epilogue.type, "kGrouped": grouped}
    return Program(
        include("tiled/sum_splits.cu"),
        "SumSplits<Config>",
        THREADS,
        arguments,
        config=config,
        functions=epilogue.functions,
    )


def time_us(work: costs.Work, splits: int, target: Target) -> float:
    """With the time to write the sums."""
    return START_US + 2 * SUM_BYTES * splits * work.batch * work.m * work.n / costs.rates(target).memory


def split_stride(problem: Problem) -> int:
    """The bytes from one split's sums to the next one's."""
    return SUM_BYTES * math.prod(problem.batch) * problem.m * problem.n


def after_splits(
    multiply: Launch,
    splits: int,
    sum_type: str,
    epilogue: Epilogue,
    gain: float,
    problem: Problem,
    target: Target,
) -> Launch:
    """A launch of both passes. Each split of `multiply` writes its sums behind those of the one before."""
    add_up = _finisher(splits, sum_type, epilogue, gain, problem, target)
    shape, dtype = (splits, *problem.batch, problem.m, problem.n), DTYPES[sum_type]

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        partials = out.new_empty(shape, dtype=dtype)
        multiply(spec, partials[0])
        add_up(spec, out, partials)

    return launch


def gate(problem: Problem, target: Target) -> Finish:
    """For fp32 sums that have their scales and their bias already."""
    epilogue = Epilogue(False, Functions(Functions.of(problem).epilogue))
    return _finisher(1, "float", epilogue, 1, problem.model_copy(update={"bias": None}), target)


def _finisher(
    splits: int, sum_type: str, epilogue: Epilogue, gain: float, problem: Problem, target: Target
) -> Finish:
    own, results = program(sum_type, epilogue, bool(problem.groups)), split_stride(problem) // SUM_BYTES
    start = launcher(own, target, (math.ceil(results / THREADS), 1), pdl=architecture(target).pdl)
    groups = {"count": problem.groups or 0, "tokens": problem.m}
    pack = own.arguments.packer(results=results, groups=groups, m=problem.m, n=problem.n, splits=splits)
    pack_epilogue, pack_batch = epilogue.packer(problem, gain=gain), batch_packer(problem)

    def launch(spec: GemmSpec, out: torch.Tensor, partials: torch.Tensor) -> None:
        start(
            pack(
                partials=partials.data_ptr(),
                epilogue=pack_epilogue(spec, out),
                batch=pack_batch(None, None, out, spec.bias),
                groups__ends=0 if spec.offsets is None else spec.offsets.data_ptr(),
            )
        )

    return launch


def batch_packer(problem: Problem) -> Callable[..., bytes]:
    """A function from a, b, the result and the bias to a packed `Batch`. Experts are members of one too."""
    inner_size = problem.groups or (1, *problem.batch)[-1]

    def pack(
        a: torch.Tensor | None, b: torch.Tensor | None, out: torch.Tensor | None, bias: torch.Tensor | None
    ) -> bytes:
        strides = (
            batch_strides(each, BATCH_DIMS)
            for each in (a, b, out, bias[:, None] if problem.groups and bias is not None else bias)
        )
        fields = (_pack_strides(outer=outer, inner=inner) for outer, inner in strides)
        return _pack_batch(**dict(zip(("a", "b", "out", "bias"), fields, strict=True)), inner_size=inner_size)

    unbatched = pack(None, None, None, None)
    return pack if problem.batch or problem.groups else lambda *tensors: unbatched
