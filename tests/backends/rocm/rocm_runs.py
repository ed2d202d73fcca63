"""The pairs of a kernel and an architecture over which the ROCm tests go."""

import gemmcore
from gemmcore import Target
from gemmcore.backends.rocm.archs import ARCHITECTURES, defines

FEW_CUS = 19
"""With so few, much smaller problems reach the same configs."""

RUNS = [
    (name, arch)
    for name, kernel in gemmcore.kernels().items()
    if name.startswith(("rocm.", "torch.hipblaslt"))
    for arch in kernel.support.archs
]
OWN_RUNS = [run for run in RUNS if run[0].startswith("rocm.")]

# The others compile the same source with the same constants as one of these.
DISTINCT_ARCHS = list({tuple(defines(arch)): arch for arch in ARCHITECTURES}.values())

# Each family of kernels once, and between them every kind of matrix instruction.
SAMPLE = [
    *(("rocm.gemv", "gfx90a"), ("rocm.skinny", "gfx950"), ("rocm.skinny_fp8", "gfx942")),
    *(("rocm.split_k_wmma", "gfx1151"), ("rocm.mxfp4", "gfx950"), ("rocm.tiled", "gfx1201")),
    *(("rocm.tiled_quant", "gfx90a"), ("rocm.moe", "gfx942"), ("torch.hipblaslt_quant", "gfx942")),
]


def distinct(runs):
    return [run for run in runs if run[1] in DISTINCT_ARCHS]


def small_chip(arch):
    return Target.preset(arch).replace(multiprocessors=FEW_CUS)
