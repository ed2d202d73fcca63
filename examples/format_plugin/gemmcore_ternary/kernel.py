"""The Python side of ternary.cu: what the kernel takes, and how it is launched."""

import math
from importlib import resources

import torch

from gemmcore import Access, Dim, GemmSpec, Kernel, Launch, Problem, Support, Target
from gemmcore.backends import cuda
from gemmcore.jit import I32, I64, POINTER, Functions, Struct
from gemmcore_ternary.format import GROUP, LANES, TERNARY, VECTOR_BYTES, WARP_ROWS

WARPS = 8
MAX_TOKENS = 64  # each reads the weights again, so with more the torch backend is quicker
ACTIVATION_TYPES = {"bf16": "Bf16", "fp16": "Fp16"}

WEIGHTS = Struct(
    codes=POINTER,
    scales=POINTER,
    warp_stride=I64,
    lane_stride=I64,
    group_stride=I64,
    scale_row_stride=I64,
    scale_group_stride=I64,
)


def build(problem: Problem, target: Target) -> Launch:
    epilogue = cuda.Epilogue(functions=Functions.of(problem))
    arguments = Struct(a=POINTER, a_stride=I64, b=WEIGHTS, epilogue=epilogue.struct, n=I32, groups=I32)
    program = cuda.Program(
        (resources.files("gemmcore_ternary") / "ternary.cu").read_text("utf-8"),
        "Ternary<Config>",
        threads=32 * WARPS,
        arguments=arguments,
        config={"kWarps": WARPS, "A": ACTIVATION_TYPES[problem.a.format], "Epilogue": epilogue.type},
        functions=epilogue.functions,
    )
    start = cuda.launcher(program, target, grid=(math.ceil(problem.n / WARP_ROWS), problem.m))
    pack, pack_weights = arguments.packer(n=problem.n, groups=problem.k // GROUP), WEIGHTS.packer()
    pack_epilogue, is_repacked = epilogue.packer(problem), problem.b.layout == LANES.name

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        codes, scales = spec.b.data, spec.b.scale
        weights = pack_weights(
            codes=codes.data_ptr(),
            scales=scales.data_ptr(),
            warp_stride=codes.stride(0) * (1 if is_repacked else WARP_ROWS),
            lane_stride=VECTOR_BYTES if is_repacked else codes.stride(0),
            group_stride=VECTOR_BYTES * (WARP_ROWS if is_repacked else 1),
            scale_row_stride=scales.stride(0),
            scale_group_stride=scales.stride(1),
        )
        start(
            pack(a=spec.a.data_ptr(), a_stride=spec.a.stride(0), b=weights, epilogue=pack_epilogue(spec, out))
        )

    return launch


KERNEL = Kernel(
    "example.ternary",
    Support(
        archs=("sm_80+",),
        formats=tuple((a, TERNARY.name, result) for a in ACTIVATION_TYPES for result in (a, "fp32")),
        m=Dim(max=MAX_TOKENS),
        n=Dim(max=2**30),
        k=Dim(max=2**30, multiple_of=GROUP),
        a=Access(layouts=("packed", "row")),
        b=Access(layouts=("packed", "row", LANES.name)),
        out=Access.any(),
        bias=Access.any(),
        epilogues=True,
    ),
    build,
    priority=100,
    summary="Ternary weights by a few tokens, with fp32 FMAs.",
    config=lambda problem, target: problem.a.format,
    check_available=cuda.check_available,
    precompiles=True,
)
