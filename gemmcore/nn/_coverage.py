"""How much of a model runs on gemmcore, and why the rest does not."""

import collections
import logging
import re
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gemmcore._base.errors import GemmWarning
from gemmcore._base.text import printable
from gemmcore.nn._layer import Layer
from gemmcore.nn._survey import survey

LOGGER = logging.getLogger("gemmcore")
NOT_CHOSEN = "it was not chosen"
MAX_LINES = 12
EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)


class Left(NamedTuple):
    """A parameter that is not in one of gemmcore's layers."""

    weights: int
    reason: str


@dataclass(frozen=True)
class Coverage:
    """What `coverage` returns. It counts the values in a model's matrices, apart from its embeddings."""

    converted: int
    """How many are in gemmcore's layers."""
    left: dict[str, Left]
    """The others, by their parameters' names: how many `weights` each has, and the `reason`."""

    @property
    def total(self) -> int:
        """How many there are."""
        return self.converted + sum(each.weights for each in self.left.values())

    @property
    def share(self) -> float:
        """The part of them that is converted, from 0 to 1."""
        return self.converted / (self.total or 1)

    def __str__(self) -> str:
        alike: collections.Counter[tuple[str, str]] = collections.Counter()
        for name, (weights, reason) in self.left.items():
            alike[re.sub(r"(?<=\.)\d+(?=\.)", "*", name), reason] += weights
        lines = [f"gemmcore converted {self.share:.1%} of the {self.total:,} weights that are not embeddings"]
        lines += [
            f"  left {printable(name)} ({weights / (self.total or 1):.1%}): {reason}"
            for (name, reason), weights in alike.most_common(MAX_LINES)
        ]
        more = [f"  and {len(alike) - MAX_LINES} more, which gemmcore.nn.coverage(model).left lists"]
        return "\n".join(lines + more * (len(alike) > MAX_LINES))


def coverage(model: torch.nn.Module) -> Coverage:
    """How much of a model is in gemmcore's layers, and why each other matrix is not. Print it."""
    sites, reasons = survey(model)
    reasons |= {site.module: NOT_CHOSEN for site in sites}
    tables = (each for each in model.modules() if isinstance(each, EMBEDDINGS))
    seen = {id(parameter) for each in tables for parameter in each.parameters()}
    converted, left = 0, {}
    for prefix, module in sorted(model.named_modules(), key=lambda each: not isinstance(each[1], Layer)):
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if parameter.dim() < 2 or name.endswith("bias") or id(parameter) in seen:
                continue
            seen.add(id(parameter))
            if not isinstance(module, Layer):
                unknown = f"gemmcore has no layer for a {type(module).__name__}"
                left[name] = Left(parameter.numel(), reasons.get(module, unknown))
            elif name.rpartition(".")[2] in module._weight_names:
                converted += parameter.numel()
    return Coverage(converted, left)


def report(model: torch.nn.Module, reasons: dict[str, str]) -> None:
    """Say what a conversion has reached. `reasons` has further ones, by the names of modules."""
    found = coverage(model)
    for name, (weights, reason) in found.left.items():
        found.left[name] = Left(weights, reasons.get(name.rpartition(".")[0], reason))
    unasked = sum(weights for weights, reason in found.left.values() if reason != NOT_CHOSEN)
    if 2 * unasked > found.total:
        warnings.warn(str(found), GemmWarning, stacklevel=3)
    else:
        LOGGER.log(logging.WARNING if unasked else logging.INFO, "%s", found)
