"""`gemmcore precompile`."""

import contextlib
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import gemmcore
from gemmcore import BackendUnavailableError, Operand, Problem, SpecError, Target
from gemmcore._base.files import check_writable
from gemmcore._dispatch.precompile import build_ahead, started
from gemmcore._selection import trust
from gemmcore._selection.choice import why_unavailable
from gemmcore._selection.registry import kernel_named, quantizer_of
from gemmcore._selection.tuning import Table, read_tuning
from gemmcore._weights.prepare import as_prepared
from gemmcore.cli import options
from gemmcore.cli.lookup import resolve_target
from gemmcore.cli.problems import Formats, check_model_flags, model_problems, problem_from_shape
from gemmcore.cli.terminal import say, with_progress
from gemmcore.formats import FLOATS, named
from gemmcore.jit import ahead, cache


def precompile(
    config: options.Config = None,
    tp: options.Ranks = None,
    tokens: options.Tokens = None,
    max_tokens: Annotated[
        int, typer.Option(min=1, max=options.MAX_TOKENS, help="Without --tokens, cover M up to this.")
    ] = 8192,
    shape: options.Shapes = None,
    format: options.Format = None,
    b_format: options.BFormat = None,
    scale: options.Scale = None,
    quantize_a: options.QuantizeA = None,
    batch_invariant: options.BatchInvariant = False,
    target: options.Target = None,
    multiprocessors: Annotated[
        int | None,
        typer.Option(min=1, max=4096, help="The GPU's count of SMs or CUs, if it is not the preset's."),
    ] = None,
    tuning: Annotated[
        Path | None, typer.Option(dir_okay=False, help="A tuning file: compile for its GPU, and its choices.")
    ] = None,
    a_scale: options.AScale = None,
) -> None:
    """Compile a model's kernels ahead of time, with no GPU.

    It fills the JIT's cache, GEMMCORE_CACHE_DIR, for the model's layers, fused or not.
    """
    check_model_flags(config, tp, tokens)
    tuned = None if tuning is None else read_tuning(tuning)
    where = tuned.target if tuned and not target else resolve_target(target)
    where = where.replace(multiprocessors=multiprocessors or where.multiprocessors)
    if tuned and tuned.target != where:
        raise SpecError(f"{tuning} is for {tuned.device}; leave out --target and --multiprocessors")
    if where.vendor == "cpu" and not target:
        raise SpecError("this machine has no GPU; name the one to compile for, as in --target h100")
    formats = Formats(format, b_format, scale, quantize_a, a_scale)
    problems = [problem_from_shape(text, formats, batch_invariant=batch_invariant) for text in shape or []]
    problems += [as_prepared(each, where) for each in problems]
    if config is not None:
        layers = model_problems(
            config, tp or 1, (True, False), formats, where, batch_invariant=batch_invariant
        )
        # gemmcore.nn adds the ranks' results in fp32, and the bias after that.
        summed = [
            each.replace(out=Operand(format="fp32"), bias=None)
            for layer, each in layers.items()
            if layer.shares_k
        ]
        distinct = dict.fromkeys([*layers.values(), *summed])
        problems += [
            each.model_copy(update={"m": m}) for each in distinct for m in tokens or _edges(max_tokens)
        ]
    if not problems:
        raise SpecError("give a model's --config, or a --shape")
    cache.directory().mkdir(parents=True, exist_ok=True)
    check_writable(cache.directory())

    with contextlib.ExitStack() as stack:
        if tuned:
            gemmcore.register(table := Table(tuned))
            stack.callback(gemmcore.unregister, table)
        jobs = _jobs(problems, where)
    for job in with_progress(started(jobs), "compiling"):
        job.result()
    say(f"{cache.directory()} has the {len(jobs)} programs that these problems need on {where.arch}")


def _edges(most: int) -> Iterator[int]:
    """Every M where tiles are small, and beyond that both sides of their edges."""
    for m in range(1, most + 1):
        if m <= 128 or m % (16 if m <= 1024 else 64 if m <= 2**14 else 4096) < 2 or m == most:
            yield m


def _as_launched(problems: list[Problem], target: Target) -> Iterator[Problem]:
    """A MoE layer that no kernel takes whole runs as its two grouped GEMMs."""
    for problem in problems:
        is_composed = problem.moe and gemmcore.explain(problem, target).kernel == trust.REFERENCE
        yield from problem.stages if is_composed else [problem]


def _jobs(problems: list[Problem], target: Target) -> ahead.Jobs:
    checked: set[Hashable] = set()
    with ahead.collecting() as jobs:
        for problem in with_progress([*_as_launched(problems, target)], "choosing"):
            kernel = kernel_named(gemmcore.explain(problem, target).kernel or trust.REFERENCE)
            if not kernel.precompiles or problem.is_empty:
                continue
            if reason := why_unavailable(kernel):
                raise BackendUnavailableError(f"{kernel.name} cannot be compiled here: {reason}")
            build_ahead(kernel, problem, target, checked)
        stages = (each for problem in problems for each in problem.stages if each.b.is_quantized)
        weights: set[Any] = {(each.b.format, each.b.scale, each.a.format, each.n, each.k) for each in stages}
        for name, scaling, floats, n, k in weights:
            if quantizer := quantizer_of(target, name, scaling):  # with which `convert` makes them
                like = torch.empty(
                    n, k, device="meta", dtype=named(floats if floats in FLOATS else "bf16").dtype
                )
                quantizer(like, gemmcore.quantize(like, name, scale=scaling), "even")
    return jobs
