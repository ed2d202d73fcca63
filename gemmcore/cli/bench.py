"""`gemmcore bench`."""

from pathlib import Path
from typing import Annotated

import torch
import typer

import gemmcore
from gemmcore import Problem, SpecError, UnsupportedError
from gemmcore._base.devices import device_name, made_current, resolve_device
from gemmcore._base.validation import validated
from gemmcore._selection.choice import disabled_kernels
from gemmcore._selection.registry import target_of
from gemmcore.bench import recipes
from gemmcore.bench.compare import Row, check_timeable, compare, timed_spec
from gemmcore.bench.overhead import measure_overhead
from gemmcore.bench.report import Report
from gemmcore.bench.suites import SUITES
from gemmcore.cli import options
from gemmcore.cli.bench_output import Outputs, read_report
from gemmcore.cli.lookup import matching_kernels, software
from gemmcore.cli.problems import Formats, check_model_flags, model_problems, problem_from_shape, read_problem
from gemmcore.cli.terminal import with_progress

SUITE_NAMES = (*SUITES, "recipes", "overhead")
TOKENS = (1, 16)


def bench(
    suite: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(SUITE_NAMES)}. Repeatable. Default: decode.")
    ] = None,
    shape: options.Shapes = None,
    format: options.Format = None,
    problem: Annotated[
        list[typer.FileBinaryRead] | None, typer.Option(help="A file with a problem's JSON. Repeatable.")
    ] = None,
    kernel: Annotated[str | None, typer.Option(help="Only kernels of this name, such as 'cuda.*'.")] = None,
    device: options.Device = None,
    json: Annotated[
        Path | None,
        typer.Option(dir_okay=False, allow_dash=True, help="Write the results here; - prints only them."),
    ] = None,
    markdown: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the tables to this page.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw them, as .svg, .png or .pdf.")
    ] = None,
    load: Annotated[
        list[Path] | None,
        typer.Option(help="Measure nothing, and take a file from --json instead. Repeatable."),
    ] = None,
    b_format: options.BFormat = None,
    scale: options.Scale = None,
    quantize_a: options.QuantizeA = None,
    batch_invariant: options.BatchInvariant = False,
    config: options.Config = None,
    tp: options.Ranks = None,
    tokens: options.Tokens = None,
    unfused: options.Unfused = False,
    a_scale: options.AScale = None,
) -> None:
    """Time gemmcore beside torch, or Humming.

    Every result is checked before it is timed. A file is replaced only if this command wrote it.
    """
    outputs = Outputs(json, markdown, plot)
    outputs.check()
    check_model_flags(config, tp, tokens, unfused)
    formats = Formats(format, b_format, scale, quantize_a, a_scale)
    names_formats = format not in (None, "bf16") or b_format or scale or quantize_a or a_scale
    if load:
        if (
            suite
            or shape
            or problem
            or kernel
            or device
            or json
            or names_formats
            or config
            or batch_invariant
        ):
            raise SpecError("--load measures nothing, so it goes only with --markdown and --plot")
        return outputs.write([read_report(path) for path in load])
    where = resolve_device(device)
    own = [problem_from_shape(text, formats) for text in shape or []] + [
        read_problem(file) for file in problem or []
    ]
    if config is not None:
        layers = model_problems(config, tp or 1, [not unfused], formats, target_of(where))
        own += [each.replace(m=m) for each in dict.fromkeys(layers.values()) for m in tokens or TOKENS]
    if names_formats and not (shape or config):
        raise SpecError(
            "--format, --b-format, --scale and --quantize-a apply to --shape and --config; "
            "the suites and problem files have their own formats"
        )
    names = suite or ([] if own else ["decode"])
    if unknown := set(names) - set(SUITE_NAMES):
        raise SpecError(f"suite is {unknown.pop()!r}; the suites are {', '.join(SUITE_NAMES)}")
    suites = {name: SUITES[name] for name in names if name in SUITES} | ({"own shapes": own} if own else {})
    if "recipes" in names and (kernel or batch_invariant):
        raise SpecError("the suite recipes times the default dispatch, without --kernel or --batch-invariant")
    if batch_invariant:
        suites = {
            f"{name}, batch-invariant": [
                validated(Problem, dict(each) | {"batch_invariant": True}) for each in problems
            ]
            for name, problems in suites.items()
        }
    for problems in suites.values():
        for each in problems:
            check_timeable(each)
            _pin(each, where, kernel)

    with made_current(where):
        report = Report(
            device=device_name(where),
            target=target_of(where),
            software=software(),
            pinned=kernel,
            suites={
                name: [_measure(each, where, kernel) for each in with_progress(problems, name)]
                for name, problems in suites.items()
            },
            recipes=_recipes(where) if "recipes" in names else [],
            disabled=sorted(disabled_kernels()),
            overhead=measure_overhead(where) if "overhead" in names else None,
        )
    outputs.write([report])


def _recipes(device: torch.device) -> list[recipes.Cell]:
    return [
        cell for n, k in with_progress(recipes.SHAPES, "recipes") for cell in recipes.measure(n, k, device)
    ]


def _pin(problem: Problem, device: torch.device, pattern: str | None) -> str | None:
    """The kernel that would run if it matches, or else the first that matches and takes the problem."""
    if pattern is None:
        return None
    found = gemmcore.explain(problem, target_of(device))
    reasons = {
        each.name: each.support.refusals(problem, found.target) for each in matching_kernels([pattern])
    }
    admitted = [name for name in reasons if not reasons[name]]
    if not admitted:
        refusals = (f"{name} refuses {problem}: {'; '.join(reasons[name])}" for name in reasons)
        raise UnsupportedError("\n".join(refusals), found)
    return found.kernel if found.kernel in admitted else admitted[0]


def _measure(problem: Problem, device: torch.device, kernel: str | None) -> Row:
    return compare(timed_spec(problem, device).replace(kernel=_pin(problem, device, kernel)))
