"""Batch dimensions that a kernel does not take itself."""

import torch

from gemmcore import GemmSpec, Launch


def member_by_member(launch: Launch) -> Launch:
    """Takes one more, with a launch for each index."""

    def launch_each(spec: GemmSpec, out: torch.Tensor) -> None:
        bias = spec.bias
        for index, part in enumerate(out):
            own_bias = bias if bias is None or bias.dim() == 1 else bias[index]
            epilogue = spec.epilogue and spec.epilogue[index]
            launch(GemmSpec(spec.a[index], spec.b[index], own_bias, epilogue=epilogue), part)

    return launch_each
