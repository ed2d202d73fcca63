"""Cases about grouped GEMMs and MoE layers: routing that is ragged, wild, or new at a graph's replay."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from gemmcore import Problem, gated
from gemmcore._base.devices import is_accelerator, synchronize
from gemmcore._problem.problem import Fusion, Kind, repackings
from gemmcore._reference.buffers import Snapshot, bits
from gemmcore._reference.judging import ConformanceError, check_result
from gemmcore._spec.operands import named_tensors, routing
from gemmcore.formats import FLOATS
from gemmcore.testing import _routed
from gemmcore.testing._functions import with_epilogue
from gemmcore.testing._gated import gated_problem
from gemmcore.testing._invariance import TOKENS, is_thorough
from gemmcore.testing._streams import hold_the_stream, new_stream
from gemmcore.testing._subject import Skipped, Subject, repacked

REGIMES = (1, 2, 24, 700)
"""Rows or tokens for which kernels work in different ways: one, a few, tens and hundreds."""
INT32_MAX = 2**31 - 1


def _problems(subject: Subject, kind: Kind, groups: int = 6, top_k: int = 4) -> Iterator[Problem]:
    """One in each regime that the kernel takes."""
    ids = top_k if kind == "moe" else 1
    return iter(
        dict.fromkeys(_routed.usual(subject, kind, groups, m * ids, 144, 136, top_k) for m in REGIMES)
    )


def _check_with_dirty_scratch(subject: Subject, spec: Any, exact: bool = True) -> torch.Tensor:
    """The allocator's free blocks, from which scratch memory comes, hold NaN and wild indices."""
    blocks = [subject.empty("int8", 2**power).fill_(-1) for power in range(9, 23) for _ in range(4)]
    del blocks
    return subject.check(spec, exact=exact)


def _set(tensor: torch.Tensor, values: list[int]) -> None:
    """Repeats the last value if there are too few."""
    tensor.copy_(torch.tensor([*values, *values[-1:] * len(tensor)][: len(tensor)]))


def _same_bits(first: torch.Tensor, second: torch.Tensor, finding: str) -> None:
    if not torch.equal(bits(first), bits(second)):
        raise ConformanceError(finding)


def groups_of_known_sizes(subject: Subject) -> None:
    """Sizes that have broken other libraries; no rows; all in one group; and rows past the last end."""
    for sizes, spare in (
        ((162, 0, 2577, 446, 0, 83), 0),
        ((0, 0, 0), 5),
        ((0, 0, 0), 300),
        ((0, 0, 300, 0), 0),
        ((1,) * 40, 0),
        ((4, 4), 8),
        ((128, 127, 129, 1, 256), 200),
    ):
        spec = subject.spec(_routed.usual(subject, "grouped", len(sizes), sum(sizes) + spare, 136, 72))
        _set(spec.offsets, [min(end, spec.problem.m) for end in itertools.accumulate(sizes)])
        _check_with_dirty_scratch(subject, spec)


def wild_ends(subject: Subject) -> None:
    """They fall, pass M or are negative. Any result will do, but nothing else may be written, or hang."""
    for problem in filter(subject.admits, _problems(subject, "grouped", 4)):
        m, spec = problem.m, subject.spec(problem)
        for ends in (
            [m, m // 2, 0, m],
            [m + 1, 2 * m, 2**20],
            [-5, 3, -INT32_MAX - 1, INT32_MAX],
            [m, 0, m, 0],
            [-1],
        ):
            _set(spec.offsets, ends)
            snapshot = Snapshot(spec)
            subject.run(spec)
            snapshot.check()
        subject.check_problem(problem)


def nans_stay_in_their_groups(subject: Subject) -> None:
    """In a group's last row, in the rows past the end, and in the weight and bias of an empty group."""
    for m in (12, 300):
        spec = subject.spec(_routed.usual(subject, "grouped", 3, m, 144, 136))
        m = spec.problem.m
        _set(spec.offsets, [m // 3, m // 3, 2 * m // 3])
        if spec.problem.formats[0] in FLOATS:
            spec.a[m // 3 - 1 : m // 3], spec.a[2 * m // 3 :] = math.nan, math.nan
        for each in (spec.b, spec.bias):
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                each[1:2] = math.nan
        subject.check(spec)


def grouped_epilogues(subject: Subject) -> None:
    """With tensors of their own. Past the last end there are zeros, and not the function's values."""
    for problem in _problems(subject, "grouped"):
        if problem.out.format not in FLOATS:
            raise Skipped("the kernel's first formats have no float result")
        subject.check_problem(with_epilogue(problem))
        for gating in subject.support.gated:
            subject.check_problem(gated_problem(subject, problem, gating))


def ids_that_count_for_nothing(subject: Subject) -> None:
    """Whatever their weights and their tokens hold. A token with no others gets exactly zero."""
    for problem in _problems(subject, "moe"):
        assert problem.moe and problem.groups
        for ids in ("int32", "int64"):
            spec: Any = subject.spec(problem.replace(moe=problem.moe.replace(ids=ids)))
            wild = [-1, problem.groups, INT32_MAX, -INT32_MAX - 1] + [2**32, 1 - 2**32] * (ids == "int64")
            flat, last = spec.expert_ids.view(-1), problem.m - 1
            flat[1::2] = flat.new_tensor(wild)[torch.arange(len(flat) // 2) % len(wild)]
            spec.expert_weights.view(-1)[1::2] = math.nan
            _check_with_dirty_scratch(subject, spec)
            for tokens in (slice(last, None), slice(None)):
                spec.expert_ids[tokens] = -1
                spec.a[last] = 0 if problem.a_scale == "tensor" else math.nan
                if (_check_with_dirty_scratch(subject, spec)[tokens] != 0).any():
                    raise ConformanceError(f"a token with no expert is not zero, in {spec.problem}")


def repeated_ids(subject: Subject) -> None:
    """A token names one expert every time, and is NaN; then all tokens go to the last expert."""
    for problem in _problems(subject, "moe"):
        spec: Any = subject.spec(problem)
        spec.expert_ids[0] = 0
        subject.check(spec)
        spec.a[0] = math.nan
        subject.check(spec)
        spec.expert_ids.fill_(spec.b.shape[0] - 1)
        subject.check(spec.replace(a=spec.a.nan_to_num_(0)))


@functools.cache
def _clamped(interleaved: bool) -> Fusion:
    """gpt-oss's activation, with a lower limit, which test data reaches."""

    def function(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate = gate.clamp(max=3)
        return (up.clamp(-3, 3) + 1) * gate * torch.sigmoid(1.702 * gate)

    return Fusion(expression=gated(function, interleaved=interleaved).function.expression)


def a_clamped_gate(subject: Subject) -> None:
    if not subject.support.gated:
        raise Skipped("the kernel takes no gated activation")
    for problem in _problems(subject, "moe"):
        subject.check_problem(problem.replace(epilogue=_clamped("interleaved" in subject.support.gated)))


def weights_in_different_formats(subject: Subject) -> None:
    """gate_up and down need not be stored alike."""
    support = subject.support
    recipes = _routed.sampled_recipes(support, "moe")
    like = [each for each in recipes if (each.a, each.quantize_a) == (recipes[0].a, recipes[0].quantize_a)]
    if len(like) < 2:
        raise Skipped("the kernel takes only one kind of weight")
    for first, second, m in zip(like, like[1:], (2, 40, 600), strict=False):
        subject.check_problem(
            _routed.shaped(support, first.model_copy(update={"moe": second.moe}), 4, m, 256, 128)
        )


def many_tokens(subject: Subject) -> None:
    """37,500 tokens, top 8, H = 7168: the last rows of the experts' results lie past 2^31 elements."""
    if not subject.large:
        raise Skipped("large, and large cases were not asked for")
    spec: Any = subject.spec(_routed.usual(subject, "moe", 8, 37500 * 8, 64, 7168, 8))
    result = subject.run(spec)
    for tokens in (slice(None, 130), slice(-130, None)):
        check_result(result[tokens], _some(spec, tokens), exact=True)


def _some(spec: Any, rows: slice) -> Any:
    """The spec of some of the tokens, or some of the rows."""
    if spec.offsets is None:
        own = {name: each[rows].clone() for name, each in routing(spec).items()}
    else:
        own = {"offsets": spec.offsets.clamp(rows.start, rows.stop) - rows.start}
    return spec.replace(a=spec.a[rows], out=None, **own)


def random_values_twice(subject: Subject, kind: Kind) -> None:
    """Within the error bound, and the same bits on every run."""
    for recipe in _routed.sampled_recipes(subject.support, kind, 8):
        for m in (2, 300):
            spec = subject.spec(_routed.shaped(subject.support, recipe, 5, m, 144, 520, 3), "normal")
            first = subject.check(spec, exact=False).clone()
            for _ in range(2 * subject.admits(spec.problem)):
                _same_bits(first, subject.run(spec), f"two runs of {spec.problem} gave different bits")


def rows_alone(subject: Subject, kind: Kind) -> None:
    """With `batch_invariant`, a row has the same bits in any company."""
    thorough, support = is_thorough(subject), subject.support
    if not support.batch_invariant:
        return subject.check_problem(_routed.usual(subject, kind, 3, 9, 48, 64).replace(batch_invariant=True))
    for recipe in _routed.sampled_recipes(support, kind, 8 if thorough else 4):
        if recipe.a_scale == "tensor" or recipe.a.scale == "block":  # whose rows share scales
            continue
        rows, n, k = (1100, 528, 2048) if thorough else (19, 48, 272)
        problem = _routed.shaped(support, recipe, 5, rows * (3 if recipe.moe else 1), n, k, 3)
        plain = subject.spec(problem.replace(batch_invariant=True), "normal")
        for spec in (plain, *(repacked(plain, each) for each in repackings(problem.b, support.b.layouts))):
            if not subject.admits(spec.problem):
                continue
            check_result(whole := subject.run(spec), spec, exact=False)
            for count in (each for each in TOKENS if each < problem.m):
                some = slice(start := 7 * count % (problem.m - count), start + count)
                finding = f"rows {start} to {some.stop} of {spec.problem} have other bits alone"
                _same_bits(subject.run(_some(spec, some)), whole[some], finding)


def routing_that_arrives_late(subject: Subject, kind: Kind) -> None:
    """Earlier work on the stream writes it. Weights may be read before that only if it has no say."""
    for problem in filter(subject.admits, _problems(subject, kind)):
        problem = problem.replace(prepared=True, moe=problem.moe and problem.moe.replace(prepared=True))
        spec, fresh = subject.spec(problem), routing(subject.spec(problem, seed=1))
        subject.check(spec)
        with new_stream(subject):
            hold_the_stream()
            for name, tensor in routing(spec).items():
                torch.add(fresh[name], 0, out=tensor)
            result = subject.run(spec).clone()
        check_result(result, spec, exact=True)


def graph_replay(subject: Subject, kind: Kind) -> None:
    """A graph follows new routing, and keeps its scratch memory while other calls run."""
    for problem in filter(subject.admits, _problems(subject, kind)):
        spec = subject.spec(problem).replace(out=None)
        with new_stream(subject):
            subject.run(spec)
        graph = torch.cuda.CUDAGraph()
        with new_stream(subject), torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            result = subject.run(spec)
        subject.check_problem(_routed.usual(subject, kind, 9, 1500, 144, 136))
        for seed in (1, 2):
            fresh = named_tensors(subject.spec(problem, seed=seed))
            for name, tensor in named_tensors(spec).items():
                tensor.copy_(fresh[name])
            graph.replay()
            check_result(result, spec, exact=True)


def threads(subject: Subject, kind: Kind) -> None:
    """Calls on several streams at once share no scratch memory."""
    if not is_accelerator(subject.device):
        raise Skipped("needs a GPU with streams")
    problems = list(filter(subject.admits, _problems(subject, kind)))
    specs = [subject.spec(problem, seed=seed).replace(out=None) for problem in problems for seed in (0, 1)]
    wanted = [subject.check(spec) for spec in specs]
    synchronize(subject.device)

    def work(spec: Any) -> list[torch.Tensor]:
        with new_stream(subject):
            return [subject.run(spec) for _ in range(20)]

    with ThreadPoolExecutor(max(1, len(specs))) as pool:
        for first, results in zip(wanted, list(pool.map(work, specs)), strict=True):
            for result in results:
                _same_bits(first, result, "a call beside others differs from the same call alone")


_OWN_CASES = {
    "grouped": (groups_of_known_sizes, wild_ends, nans_stay_in_their_groups, grouped_epilogues),
    "moe": (
        ids_that_count_for_nothing,
        repeated_ids,
        a_clamped_gate,
        weights_in_different_formats,
        many_tokens,
    ),
}
_SHARED_CASES = (random_values_twice, rows_alone, routing_that_arrives_late, graph_replay, threads)


def cases(kind: Kind) -> dict[str, Callable[[Subject], object]]:
    own: dict[str, Callable[[Subject], object]] = {case.__name__: case for case in _OWN_CASES[kind]}
    return own | {case.__name__: functools.partial(case, kind=kind) for case in _SHARED_CASES}
