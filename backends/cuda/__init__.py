"""NVIDIA GPUs: the kernels of csrc_cuda/, compiled at first use.

The names in `__all__` are public: with them a plugin compiles and launches CUDA kernels as these do.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gemmcore import BackendUnavailableError, Kernel, Problem, Target, hookimpl
from gemmcore.backends.cuda import archs, packings
from gemmcore.backends.cuda.kernels import (
    decode,
    floor,
    gemv,
    hopper,
    library,
    moe,
    quantizer,
    tiled,
    tiled_quant,
)
from gemmcore.backends.cuda.kernels.activations import activation_quantizer
from gemmcore.backends.cuda.kernels.epilogue import Epilogue
from gemmcore.backends.cuda.runtime import Program, check_available, launcher, tensor_map
from gemmcore.formats import Packing
from gemmcore.plugin import Quantizer, arch_matches

__all__ = ["Epilogue", "Program", "activation_quantizer", "check_available", "launcher", "tensor_map"]
Program.__module__ = Epilogue.__module__ = __name__  # the path that pickles record


@hookimpl
def gemmcore_packings() -> tuple[Packing, ...]:
    return packings.PACKINGS


@hookimpl
def gemmcore_presets() -> dict[str, Target]:
    return archs.presets()


@hookimpl
def gemmcore_kernels() -> list[Kernel]:
    return [
        *gemv.KERNELS,
        *decode.KERNELS,
        *hopper.KERNELS,
        *tiled.KERNELS,
        tiled_quant.KERNEL,
        *moe.KERNELS,
        *library.KERNELS,
    ]


@hookimpl(trylast=True)
def gemmcore_estimate(kernel: Kernel, problem: Problem, target: Target) -> float | None:
    is_library = kernel.name == "torch.matmul" and target.vendor == "nvidia"
    return library.estimate.torch_us(problem, target) if is_library else None


@hookimpl(trylast=True)
def gemmcore_floor(like: torch.Tensor, target: Target) -> Callable[[torch.Tensor], object] | None:
    return floor.reader(like, target) if _can_compile(target) else None


@hookimpl(trylast=True)
def gemmcore_quantizer(target: Target, format: str, scaling: str | None) -> Quantizer | None:
    has_encoder = quantizer.can_quantize(format, scaling)
    return functools.partial(quantizer.quantize, target) if has_encoder and _can_compile(target) else None


def _can_compile(target: Target) -> bool:
    try:
        check_available()
    except BackendUnavailableError:
        return False
    return arch_matches("sm_75+", target.arch)


@hookimpl(trylast=True)
def gemmcore_target(device: torch.device) -> Target | None:
    if device.type != "cuda" or torch.version.hip:
        return None
    properties: Any = torch.cuda.get_device_properties(device)
    return Target(
        vendor="nvidia",
        arch=f"sm_{properties.major}{properties.minor}",
        multiprocessors=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,
    )
