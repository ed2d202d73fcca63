"""Each recipe at each M, as a user meets it: `gemmcore.nn.Linear` beside `torch.nn.Linear` in bf16."""

import copy
import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from pydantic import PositiveFloat

import gemmcore
from gemmcore import GemmSpec
from gemmcore._base.frozen import Frozen
from gemmcore._dispatch.warm_up import warm_up_at
from gemmcore._problem.support import ALLOWANCES
from gemmcore.bench import models, timing
from gemmcore.nn._linear import Linear
from gemmcore.testing import check_result

SHAPES = models.shapes_of(models.REPORTED)
COLUMNS = {"1 to 16": (1, 4, 16), "64": (64,), "256": (256,), "1024 to 4096": (1024, 4096)}
"""The values of M that each column of the table stands for."""
TOKENS = tuple(m for each in COLUMNS.values() for m in each)
MOST_TOKENS_BETWEEN = 64
"""Beyond it, what precedes a call no longer matters."""
MANY_TOKENS = 1024
"""From here on a call is so long that a few make a measurement, and no cache holds its operands."""
FEW_CALLS, ROUNDS = 2, 3

RECIPES: dict[str, dict[str, Any]] = {
    "bf16": {},
    "FP8 weight-only": {"format": "fp8"},
    "block FP8 weight-only": {"format": "fp8", "scale": "block"},
    "int8 weight-only": {"format": "int8"},
    "MXFP8 weight-only": {"format": "mxfp8"},
    "FP8 W8A8": {"format": "fp8", "quantize_a": "fp8"},
    "int8 W8A8": {"format": "int8", "quantize_a": "int8"},
    "block FP8 W8A8": {"format": "fp8", "scale": "block", "quantize_a": "fp8", "a_scale": "group"},
    "MXFP4 weight-only": {"format": "mxfp4"},
    "NVFP4 weight-only": {"format": "nvfp4"},
    "int4 weight-only": {"format": "int4"},
}
"""`convert`'s arguments."""


class Cell(Frozen):
    """How many times as fast as the stock layer one recipe is, on one shape."""

    recipe: str
    m: int
    n: int
    k: int
    speedup: PositiveFloat
    speedup_between: PositiveFloat | None = None
    """With a small torch operation before each call, which is timed on both sides."""


def mean_and_least(
    cells: Sequence[Cell], tokens: Sequence[int], between: bool = False
) -> tuple[float, float] | None:
    """Of the speed-ups at those M, if any was measured. The mean is geometric."""
    found = [
        own
        for each in cells
        if each.m in tokens and (own := each.speedup_between if between else each.speedup)
    ]
    return (statistics.geometric_mean(found), min(found)) if found else None


@torch.no_grad()
def measure(n: int, k: int, device: torch.device) -> Iterator[Cell]:
    """Every recipe and M on one shape. A row of each result is checked first."""
    stock = torch.nn.Linear(k, n, bias=False, device=device, dtype=torch.bfloat16)
    x = torch.randn(max(TOKENS), k, device=device, dtype=torch.bfloat16)
    converted = {
        name: cast(Linear, gemmcore.nn.convert(copy.deepcopy(stock), **options))
        for name, options in RECIPES.items()
    }
    warm_up_at((spec for layer in converted.values() for spec in layer._templates(None)), TOKENS)
    for layer in converted.values():
        _check(layer, x)
    layers = [(None, stock), *converted.items()]
    copies = {name: _copies(layer) for name, layer in layers}
    for m in TOKENS:
        plain = _times(copies, x[:m], between=False)
        between = _times(copies, x[:m], between=True) if m <= MOST_TOKENS_BETWEEN else None
        for name in RECIPES:
            after_an_op = between[None] / between[name] if between else None
            yield Cell(
                recipe=name, m=m, n=n, k=k, speedup=plain[None] / plain[name], speedup_between=after_an_op
            )


def _check(layer: Linear, x: torch.Tensor) -> None:
    """Several kernels make the rows, so each has the allowances that its formats can have on a GPU."""
    (template,) = layer._templates(None)
    spec: GemmSpec = template.replace(a=x[[m - 1 for m in TOKENS]])
    rows = torch.stack([layer(x[:m])[-1] for m in TOKENS])
    check_result(rows, spec, allowances=ALLOWANCES)


def _copies(layer: torch.nn.Linear) -> list[torch.nn.Linear]:
    weight: Any = getattr(layer.weight, "codes", layer.weight)
    return [layer, *(copy.deepcopy(layer) for _ in range(timing.copies_of(weight.nbytes) - 1))]


def _times(
    copies: dict[str | None, list[torch.nn.Linear]], x: torch.Tensor, between: bool
) -> dict[str | None, float]:
    def call(layers: list[torch.nn.Linear], index: int) -> None:
        layers[index](x.mul_(1) if between else x)

    is_long = len(x) >= MANY_TOKENS
    return timing.times_in_turns(
        {
            name: (functools.partial(call, layers), min(FEW_CALLS, len(layers)) if is_long else len(layers))
            for name, layers in copies.items()
        },
        x.device,
        FEW_CALLS if is_long else timing.MIN_CALLS,
        ROUNDS,
    )
