"""NVIDIA GPUs: the kernels of csrc_cuda/, compiled at first use."""

import functools
from typing import Any

import torch

from gemmcore import BackendUnavailableError, Kernel, Problem, Target, hookimpl
from gemmcore.backends.cuda import archs, choice, packings
from gemmcore.backends.cuda.kernels import cublaslt, decode, gemv, hopper, quantized, quantizer, tiled
from gemmcore.backends.cuda.runtime.compiler import check_available
from gemmcore.formats import Packing
from gemmcore.plugin import Quantizer


@hookimpl
def gemmcore_packings() -> tuple[Packing, ...]:
    return packings.PACKINGS


@hookimpl
def gemmcore_presets() -> dict[str, Target]:
    return archs.presets()


@hookimpl
def gemmcore_kernels() -> list[Kernel]:
    return [
        gemv.FLOAT,
        gemv.FP8,
        gemv.MXFP4,
        decode.HOPPER,
        decode.AMPERE,
        hopper.FLOAT,
        hopper.INT8,
        tiled.AMPERE,
        tiled.TURING,
        quantized.DECODE,
        quantized.DECODE_AMPERE,
        quantized.HOPPER,
        quantized.TILED,
        cublaslt.CUBLASLT,
    ]


@hookimpl(trylast=True)
def gemmcore_select(problem: Problem, target: Target, candidates: list[Kernel]) -> Kernel | None:
    return choice.fastest(problem, target, candidates)


@hookimpl(trylast=True)
def gemmcore_quantizer(target: Target) -> Quantizer | None:
    if not tiled.TURING.support.runs_on(target):
        return None
    try:
        check_available()
    except BackendUnavailableError:
        return None
    return functools.partial(quantizer.quantize, target)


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
