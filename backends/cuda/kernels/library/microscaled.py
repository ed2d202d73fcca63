"""MXFP8 weights at the library's speed, although bf16 does not hold every one of their values.

It holds those of any real checkpoint, and `prepare` leaves a flag on the device that says so. The library
multiplies as if it were set. Then the tiled kernel starts, and either ends at once or writes the result anew.
"""

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.cuda.kernels import tiled_quant
from gemmcore.backends.cuda.kernels.library import decoded, estimate

IDLE_LAUNCH_US = 4


def estimate_us(problem: Problem, target: Target) -> float:
    return estimate.decoded_us(problem, target) + IDLE_LAUNCH_US


def build(problem: Problem, target: Target) -> Launch:
    usual, unusual = decoded.build(problem, target), tiled_quant.build_for_unusual_scales(problem, target)

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        usual(spec, out)
        unusual(spec, out)

    return launch
