"""Compiles and checks what some specs need at every number of tokens."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from gemmcore._base.devices import made_current
from gemmcore._base.errors import SpecError
from gemmcore._dispatch.building import build_best
from gemmcore._dispatch.precompile import build_ahead, started
from gemmcore._dispatch.routes import execute
from gemmcore._problem.problem import Problem
from gemmcore._selection import trust
from gemmcore._selection.choice import winner
from gemmcore._selection.registry import kernel_named, target_of
from gemmcore._spec.spec import GemmSpec
from gemmcore.jit import ahead
from gemmcore.plugin._kernel import Kernel
from gemmcore.plugin._moe import TOKEN_FIELDS
from gemmcore.plugin._tokens import token_bucket, token_buckets

T = TypeVar("T")

MAX_TOKENS = 2**20


class Need(NamedTuple):
    """A problem that a template will become, and the kernel that is first in line for it."""

    template: GemmSpec
    problem: Problem
    kernel: Kernel


def warm_up(templates: Iterable[GemmSpec], max_tokens: int) -> None:
    """A template is a spec whose `a` is [2, K]: floats, and contiguous. Equal ones cost nothing more."""
    if type(max_tokens) is not int or not 1 <= max_tokens <= MAX_TOKENS:
        raise SpecError(f"max_tokens is {max_tokens!r:.40}; it must be an integer from 1 to {MAX_TOKENS}")
    _warm_up(templates, functools.partial(_token_counts, max_tokens))


def warm_up_at(templates: Iterable[GemmSpec], tokens: Sequence[int]) -> None:
    """The same for only these values of M."""
    _warm_up(templates, lambda top_k: tokens)


def _warm_up(templates: Iterable[GemmSpec], token_counts: Callable[[int], Sequence[int]]) -> None:
    distinct = {(each.problem, each.a.device): each for each in templates}
    needs = [
        need
        for (problem, _), template in _progress(list(distinct.items()), "choosing")
        for need in _needs(template, problem, token_counts(problem.moe.top_k if problem.moe else 1))
    ]
    jobs = _jobs(needs)
    for job in _progress(started({key: job for own in jobs for key, job in own.items()}), "compiling"):
        job.exception()  # building meets it again, and then falls back as a call would
    loaded: set[Hashable] = set()
    executed: set[Hashable] = set()
    for (template, problem, expected), programs in _progress(list(zip(needs, jobs, strict=True)), "checking"):
        device = template.a.device
        own = device, expected.name, frozenset(programs)
        if own in loaded and trust.outcome(expected, problem, target_of(device)) == trust.PASSED:
            continue
        kernel = build_best(problem, device, None, {}).kernel
        if programs and kernel is expected:
            loaded.add(own)
        if not kernel.precompiles and problem.kind == template.problem.kind:  # it may compile as it launches
            key = template, kernel.name, trust.variant(kernel, problem, target_of(device))
            if key not in executed:
                executed.add(key)
                execute(_with_tokens(template, problem.m))


def _needs(template: GemmSpec, problem: Problem, token_counts: Sequence[int]) -> Iterator[Need]:
    target = target_of(template.a.device)

    def need(each: Problem) -> Need:
        return Need(template, each, kernel_named(winner(each, target, here=True) or trust.REFERENCE))

    for tokens in token_counts:
        yield (whole := need(problem.model_copy(update={"m": tokens})))
        if problem.moe and whole.kernel.name == trust.REFERENCE:  # which runs two grouped GEMMs
            yield from map(need, whole.problem.stages)


def _token_counts(limit: int, top_k: int) -> list[int]:
    """One M for each pair of buckets: that of the tokens, and that of the rows which they send to experts."""
    edges = {*token_buckets(limit), *(rows // top_k for rows in token_buckets(limit * top_k))}
    counts = (min(each, limit) for each in sorted(edges) if each)
    return list({(token_bucket(m), token_bucket(m * top_k)): m for m in counts}.values())


def _jobs(needs: Sequence[Need]) -> list[ahead.Jobs]:
    """Those of each need. It has none if its kernel cannot tell."""
    checked: set[Hashable] = set()
    found = []
    for template, problem, kernel in needs:
        with ahead.collecting() as jobs:
            if kernel.precompiles and not problem.is_empty:
                device = template.a.device
                with made_current(device), contextlib.suppress(Exception):  # the real build reports it
                    is_due = trust.outcome(kernel, problem, target := target_of(device)) is None
                    build_ahead(kernel, problem, target, checked if is_due else None)
        found.append(jobs)
    return found


def _with_tokens(template: Any, tokens: int) -> GemmSpec:
    names = [name for name in TOKEN_FIELDS if hasattr(template, name)]
    zeros = {name: (own := getattr(template, name)).new_zeros(tokens, own.shape[-1]) for name in names}
    return template.replace(**zeros)  # type: ignore[no-any-return]


def _progress(items: Sequence[T], description: str) -> Iterable[T]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    is_seen = console.is_terminal or console.is_jupyter
    return track(items, description, console=console, transient=True, disable=not is_seen)
