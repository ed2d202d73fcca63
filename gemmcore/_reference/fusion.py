"""Element-wise functions in float64, with how far an evaluation in fp32 may lie from them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gemmcore._functions.expression import BINARY, FUNCTIONS, LARGEST, Expression

FUNCTION_ERROR = 2.0**-20
"""Of exp and its kin, as a share of (1 + |x|) · |f(x)|. For gelu, of |x|."""
_STEEPEST = {"neg": 1, "tanh": 1, "sigmoid": 0.25, "silu": 1.1, "gelu": 1.13, "gelu_tanh": 1.13}


class Estimate(NamedTuple):
    value: torch.Tensor
    error: torch.Tensor
    """Infinite where fp32 may or may not have overflowed, so that anything goes."""


def estimate(expression: Expression, inputs: Sequence[Estimate]) -> Estimate:
    """Arithmetic on values with no error has none: it is rounded here as it is there."""
    values = list(inputs)
    for step in expression.steps:
        if step.op == "constant":
            values.append(exactly(values[0].value.new_full((), step.value).float().double()))
            continue
        operands = [values[each] for each in step.of]
        value = FUNCTIONS[step.op](*(each.value for each in operands))
        error = _carried(step.op, value.abs(), *operands).nan_to_num(0, math.inf)
        error = error + (error > 0) * (2.0**-23 * value.abs() + 2.0**-149)
        if step.op not in (*BINARY, "neg"):
            x = operands[0].value.abs()
            share = x if step.op.startswith("gelu") else (1 + x) * value.abs()
            error = error + (FUNCTION_ERROR * share + (1 + x) * 2.0**-125).nan_to_num(0, 0)
        unknown = (value.abs() - LARGEST).abs() < error
        for each in operands:
            unknown = unknown | each.error.isinf()
        value = value.float().double()
        values.append(
            Estimate(value, torch.where(unknown, math.inf, torch.where(value.isfinite(), error, 0)))
        )
    return values[-1]


def exactly(value: torch.Tensor) -> Estimate:
    return Estimate(value, torch.zeros_like(value))


def _carried(op: str, size: torch.Tensor, x: Estimate, y: Estimate | None = None) -> torch.Tensor:
    if y is None:
        return size * x.error.expm1() if op == "exp" else _STEEPEST[op] * x.error
    if op == "mul":
        return x.value.abs() * y.error + y.value.abs() * x.error + x.error * y.error
    if op == "div":
        return (x.error + size * y.error) / (y.value.abs() - y.error).clamp(min=0)
    return x.error + y.error
