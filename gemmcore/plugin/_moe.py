"""A MoE layer from a sort, two grouped GEMMs and a sum. Nothing waits for the host, or adds atomically."""

from collections.abc import Callable
from typing import Any

import torch

from gemmcore._problem.problem import Problem
from gemmcore._problem.rules import MAX_INVARIANT_M
from gemmcore._spec.prepared import PreparedValue
from gemmcore._spec.spec import GemmSpec, MoeSpec
from gemmcore.formats._registry import named
from gemmcore.plugin._kernel import Launch

Run = Callable[[GemmSpec], torch.Tensor]

STEP_ELEMENTS = 2**28
"""Tokens go in steps, so that no temporary has more elements than this."""
TOKEN_FIELDS = ("a", "expert_ids", "expert_weights")  # of a spec: those that have a row for each token
_INDEX_BYTES = 64  # for each id: the sort's keys, orders and work space


def by_grouped_gemms(run: Run, problem: Problem) -> Launch:
    """The launch of a MoE problem. Its `stages` go to `run`, such as `gemmcore.run`, with the spec's pin."""
    assert problem.moe
    prepared = {"b": problem.prepared, "down": problem.moe.prepared}

    @torch.no_grad()
    def launch(spec: Any, out: torch.Tensor) -> None:
        weights = {role: PreparedValue._holding(getattr(spec, role)) for role in prepared if prepared[role]}
        out.copy_(layer_sums(spec.replace(**weights), run))

    return by_token_steps(lambda _: launch, _tokens_at_once(problem), problem)


def by_token_steps(build: Callable[[Problem], Launch], step: int, problem: Problem) -> Launch:
    """The launch of a MoE problem that takes `step` tokens at a time, which bounds its scratch memory.

    `build` gets the problem of a whole step, and that of a shorter last one.
    """
    if problem.m <= step:
        return build(problem)
    launches = {m: build(problem.model_copy(update={"m": m})) for m in {step, problem.m % step or step}}

    def launch(spec: Any, out: torch.Tensor) -> None:
        for start in range(0, problem.m, step):
            own = {name: getattr(spec, name)[start : start + step] for name in TOKEN_FIELDS}
            launches[len(own["a"])](spec.replace(**own), out[start : start + step])

    return launch


def grouped_gemms_scratch(problem: Problem) -> int:
    """The bytes of the temporaries of `by_grouped_gemms`, without those of the GEMMs themselves."""
    assert problem.moe
    tokens, size = _tokens_at_once(problem), named(problem.a.format).dtype.itemsize
    for_each_id = (2 * problem.k + problem.stages[0].out_n) * size + _INDEX_BYTES
    return tokens * (problem.moe.top_k * for_each_id + 4 * problem.k * torch.float32.itemsize)


def layer_sums(spec: MoeSpec, run: Run) -> torch.Tensor:
    """The layer's result in fp32. Autograd and torch.compile can follow this."""
    ids, count = spec.expert_ids, spec.b.shape[0]
    is_here = (ids >= 0) & (ids < count)
    experts, order = torch.where(is_here, ids, count).flatten().sort(stable=True)
    every = torch.arange(count, device=ids.device, dtype=ids.dtype)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)

    def multiply(stage: int, rows: torch.Tensor, weight: Any, bias: Any, epilogue: Any) -> torch.Tensor:
        scale = spec.a_scale
        if isinstance(scale, torch.Tensor):
            scale = scale.flatten().expand(2)[stage]
        options: Any = {
            "quantize_a": spec.quantize_a,
            "batch_invariant": spec.batch_invariant,
            "kernel": spec.kernel,
        }
        return run(GemmSpec(rows, weight, bias, offsets=ends, epilogue=epilogue, a_scale=scale, **options))

    hidden = multiply(0, spec.a[order // ids.shape[1]], spec.b, spec.bias, spec.epilogue)
    results = multiply(1, hidden, spec.down, spec.down_bias, None)  # zeros for the ids that are not here
    places = order.argsort().view(ids.shape)
    weights = torch.where(is_here, spec.expert_weights.float(), 0)
    total = results.new_zeros(spec.a.shape, dtype=torch.float32)
    for slot in range(ids.shape[1]):
        total = total + results[places[:, slot]] * weights[:, slot, None]
    return total


def _tokens_at_once(problem: Problem) -> int:
    assert problem.moe
    if problem.a_scale == "tensor":  # which depends on every token
        return problem.m
    rows = min(MAX_INVARIANT_M, STEP_ELEMENTS // max(1, problem.n, problem.k))
    return min(problem.m, max(1, rows // problem.moe.top_k))
