"""The right answer, in float64."""

import torch

from gemmcore._reference.finishing import after_epilogue, bias_of
from gemmcore._reference.fusion import exactly
from gemmcore._reference.groups import by_groups
from gemmcore._reference.layers import Layer
from gemmcore._reference.values import Factors
from gemmcore._spec.spec import GemmSpec, MoeSpec


def oracle(spec: GemmSpec) -> torch.Tensor:
    """`a @ b.T + bias` in float64, and then the epilogue; not rounded to the result's type.

    In a MoE layer the activation's result is rounded to x's type, as the contract has it.
    """
    if isinstance(spec, MoeSpec):
        return Layer(spec, allowances=(), exact=False).expected().value
    if spec.offsets is not None:
        return by_groups(oracle, spec)
    return after_epilogue(spec, exactly(Factors(spec).product() + bias_of(spec))).value
