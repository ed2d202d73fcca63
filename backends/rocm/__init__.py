"""AMD GPUs: the kernels of csrc_hip/, compiled at first use.

The names in `__all__` are public: with them a plugin's HIP runs on the GPU and in the simulator alike.
"""

import torch

from gemmcore import Kernel, Target, hookimpl
from gemmcore.backends.rocm import archs, packings
from gemmcore.backends.rocm.kernels import catalogue
from gemmcore.backends.rocm.kernels.epilogue import Epilogue
from gemmcore.backends.rocm.kernels.quantizer import quantizing
from gemmcore.backends.rocm.runtime.launch import check_available, launcher
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.formats import Packing

__all__ = ["Epilogue", "Program", "check_available", "launcher", "quantizing"]
Program.__module__ = Epilogue.__module__ = __name__  # the path that pickles record


@hookimpl
def gemmcore_kernels() -> list[Kernel]:
    return list(catalogue.kernels())


@hookimpl
def gemmcore_packings() -> tuple[Packing, ...]:
    return packings.PACKINGS


@hookimpl
def gemmcore_presets() -> dict[str, Target]:
    return archs.presets()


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
