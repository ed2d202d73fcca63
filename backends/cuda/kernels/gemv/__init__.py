"""The GEMV kernels: one token, on Hopper. csrc_cuda/gemv/gemv.cu says how they work."""

import math

import torch

from gemmcore import Dim, GemmSpec, Kernel, Launch, Problem, Support, Target
from gemmcore.backends.cuda.kernels import decode, recipes
from gemmcore.backends.cuda.kernels.family import Family
from gemmcore.backends.cuda.kernels.gemv.choice import choose_config, estimate_us
from gemmcore.backends.cuda.kernels.gemv.config import Config
from gemmcore.backends.cuda.kernels.scheme import gain
from gemmcore.backends.cuda.runtime import RUN_ON_HOPPER, launcher
from gemmcore.formats import stored
from gemmcore.plugin import folding_tokens


def build(problem: Problem, target: Target) -> Launch:
    return build_config(choose_config(problem, target), problem, target)


def build_config(config: Config, problem: Problem, target: Target) -> Launch:
    program, scheme = config.program(), config.scheme
    start = launcher(program, target, (math.ceil(problem.n / config.rows), 1), pdl=True)

    sizes = {"a_stride": 0, "n": problem.n, "k": problem.k}
    pack = program.arguments.packer(operands=sizes, early=config.early_loads(problem, target))
    pack_epilogue = config.epilogue.packer(problem, gain=gain(problem, config.decoded))
    b_stride, scaled = scheme.weights.contiguous_stride(problem.b, problem.k), scheme.scaled

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a, b = spec.a, stored(spec.b) if scaled else spec.b
        start(
            pack(
                operands__a=a.data_ptr(),
                operands__b=b.data_ptr(),
                operands__b_stride=b_stride or b.stride(0) * b.itemsize,
                epilogue=pack_epilogue(spec, out),
            )
        )

    return folding_tokens(launch)


FAMILY = Family(choose_config, estimate_us, build)
_DENSE = decode.HOPPER.support.replace(m=Dim(max=1))


def _kernel(name: str, summary: str, support: Support) -> Kernel:
    return FAMILY.kernel(name, support, 70, summary, (RUN_ON_HOPPER,))


def _weight_only(*weights: str, **limits: object) -> Support:
    return recipes.quantized(_DENSE, recipes.formats(weights), **{"batch_dims": 0} | limits)


KERNELS = (
    _kernel("cuda.gemv", "One token on Hopper: many small blocks, which start reading at once.", _DENSE),
    _kernel(
        "cuda.gemv_fp8",
        "cuda.gemv for FP8 and int8 weights with fp32 scales (W8A16).",
        _weight_only(
            "fp8_e4m3",
            "int8",
            b=recipes.ROWS,
            b_scales=("fp8_e4m3:*", *(f"int8:{each}" for each in recipes.FP32_SCALINGS)),
        ),
    ),
    _kernel(
        "cuda.gemv_mxfp4",
        "cuda.gemv for MXFP4 weights (W4A16).",
        _weight_only("mxfp4"),
    ),
    _kernel(
        "cuda.gemv_quant",
        "cuda.gemv for the other weights with scales in groups.",
        _weight_only("int4", "int8", "nvfp4", "mxfp8", b_scales=("int4:*", "int8:*_*", "nvfp4:*")),
    ),
)
