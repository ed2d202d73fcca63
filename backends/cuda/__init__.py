"""NVIDIA GPUs: the kernels of csrc_cuda/, compiled at first use."""

from typing import Any

import torch

from gemmcore import Kernel, Problem, Target, hookimpl
from gemmcore.backends.cuda import choice, cublaslt, decode, hopper, tiled


@hookimpl
def gemmcore_kernels() -> list[Kernel]:
    return [
        decode.HOPPER,
        decode.AMPERE,
        hopper.FLOAT,
        hopper.INT8,
        tiled.AMPERE,
        tiled.TURING,
        cublaslt.CUBLASLT,
    ]


@hookimpl(trylast=True)
def gemmcore_select(problem: Problem, target: Target, candidates: list[Kernel]) -> Kernel | None:
    return choice.fastest(problem, target, candidates)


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
