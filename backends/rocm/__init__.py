"""AMD GPUs. This backend only describes them: their problems go to `torch.*` or to a plugin."""

import torch

from gemmcore import Target, hookimpl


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
