"""AMD GPUs: the kernels of csrc_hip/, compiled at first use.

The names in `__all__` are public: with them a plugin's HIP runs on the GPU and in the simulator alike.
"""

import torch

from gemmcore import Kernel, Problem, Target, hookimpl
from gemmcore.backends.rocm import packings
from gemmcore.backends.rocm.kernels import fp8, gemv, mxfp4, skinny, split_k, tiled
from gemmcore.backends.rocm.runtime.launch import check_available, launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.formats import Packing

__all__ = ["Program", "check_available", "launcher"]
Program.__module__ = __name__  # the path that pickles record


@hookimpl
def gemmcore_packings() -> tuple[Packing, ...]:
    return packings.PACKINGS


@hookimpl
def gemmcore_presets() -> dict[str, Target]:
    return {
        arch: Target(vendor="amd", arch=arch, multiprocessors=units, shared_memory=kib * 1024)
        for arch, units, kib in [
            ("gfx90a", 110, 64),
            ("gfx942", 304, 64),
            ("gfx950", 256, 160),
            ("gfx1100", 48, 64),
        ]
    }


@hookimpl
def gemmcore_kernels() -> list[Kernel]:
    return [
        gemv.KERNEL,
        skinny.KERNEL,
        split_k.KERNEL,
        fp8.E4M3,
        fp8.FNUZ,
        mxfp4.SPLIT,
        mxfp4.TILED,
        tiled.MFMA,
        tiled.WMMA,
        tiled.E4M3,
        tiled.FNUZ,
    ]


@hookimpl(trylast=True)
def gemmcore_select(problem: Problem, target: Target, candidates: list[Kernel]) -> Kernel | None:
    both = candidates[0] is mxfp4.SPLIT and mxfp4.TILED in candidates
    return mxfp4.TILED if both and mxfp4.fills_large_tiles(problem, target) else None


@hookimpl(trylast=True)
def gemmcore_target(device: torch.device) -> Target | None:
    if device.type != "cuda" or not torch.version.hip:  # ROCm builds of torch call their devices "cuda"
        return None
    properties = torch.cuda.get_device_properties(device)
    arch = properties.gcnArchName.partition(":")[0]  # drops features such as ":sramecc+:xnack-"
    return Target(
        vendor="amd",
        arch=arch,
        multiprocessors=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block,
    )
