"""Test routing: even, as benchmarks want it, or ragged, with empty groups and ids that count for nothing."""

import torch

from gemmcore._problem.problem import Problem

EMPTY_SHARE = 0.25
"""Of the experts in ragged routing, so many get no rows."""
PADDING_SHARE = 0.125
"""Of its rows or ids, so many belong to no expert."""


def fill_offsets(offsets: torch.Tensor, m: int, ragged: bool, generator: torch.Generator) -> torch.Tensor:
    rows = m - int(m * PADDING_SHARE * ragged)
    shares = _popularity(len(offsets), ragged, generator).cumsum(0)
    places = torch.rand(rows, generator=generator, device=offsets.device, dtype=shares.dtype) * shares[-1]
    return offsets.copy_(torch.searchsorted(places.sort().values, shares, right=True))


def fill_routing(
    ids: torch.Tensor, weights: torch.Tensor, problem: Problem, ragged: bool, generator: torch.Generator
) -> None:
    """A token's ids differ, if there are experts enough. Ragged routing has small, exact weights."""
    assert problem.groups
    count, shape = problem.groups, ids.shape

    def uniform(*size: int) -> torch.Tensor:
        return torch.rand(size, generator=generator, device=ids.device)

    favourites = (uniform(shape[0], count) * _popularity(count, ragged, generator)).argsort(descending=True)
    ids.copy_(favourites[:, torch.arange(shape[1], device=ids.device) % count])
    if not ragged:
        weights.copy_(uniform(*shape).softmax(-1))
        return
    weights.copy_((1 + (8 * uniform(*shape)).floor()) / 8 * (1 - 2 * (uniform(*shape) < 0.25).float()))
    is_padding = uniform(*shape) < PADDING_SHARE
    is_padding[:1, :1] = False  # so that even one id does some work
    ids.copy_(torch.where(is_padding, torch.where(uniform(*shape) < 0.5, -1, count), ids))


def _popularity(count: int, ragged: bool, generator: torch.Generator) -> torch.Tensor:
    draws = torch.rand(count, generator=generator, device=generator.device)
    return (draws / draws.max() - EMPTY_SHARE).clamp(min=0) ** 2 if ragged else torch.ones_like(draws)
