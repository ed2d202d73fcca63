"""`gemmcore bench`."""

import re
from pathlib import Path
from typing import Annotated

import torch
import typer

import gemmcore
from gemmcore import Problem, SpecError, UnsupportedError
from gemmcore._devices import made_current, resolve_device
from gemmcore._formats import DTYPES
from gemmcore._registry import target_of
from gemmcore.bench.compare import Row, compare
from gemmcore.bench.overhead import measure_overhead
from gemmcore.bench.report import Report
from gemmcore.bench.suites import SUITES
from gemmcore.cli import bench_output as output
from gemmcore.cli.common import (
    FORMAT_HELP,
    BFormatOption,
    DeviceOption,
    QuantizeOption,
    ScaleOption,
    device_name,
    matching_kernels,
    software,
    with_progress,
)
from gemmcore.cli.problems import problem_from_flags, read_problem
from gemmcore.testing import make_spec

SUITE_NAMES = (*SUITES, "overhead")
MAX_ELEMENTS = 2**31
"""In any one operand: checking a result takes several float64 copies of it."""


def bench(
    suite: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(SUITE_NAMES)}. Repeatable. Default: decode.")
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="Your own MxNxK, such as 16x4096x4096. Repeatable.")
    ] = None,
    format: Annotated[str, typer.Option("--format", "--dtype", help=f"For --shape. {FORMAT_HELP}")] = "bf16",
    problem: Annotated[
        list[typer.FileBinaryRead] | None, typer.Option(help="A file with a problem's JSON. Repeatable.")
    ] = None,
    kernel: Annotated[str | None, typer.Option(help="Only kernels of this name, such as 'cuda.*'.")] = None,
    device: DeviceOption = None,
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
    b_format: BFormatOption = None,
    scale: ScaleOption = None,
    quantize_a: QuantizeOption = None,
) -> None:
    """Time gemmcore beside torch, or Humming. Every result is checked before it is timed."""
    output.check_outputs(json, markdown, plot)
    names_formats = format != "bf16" or b_format or scale or quantize_a
    if load:
        if suite or shape or problem or kernel or device or json or names_formats:
            raise SpecError("--load measures nothing, so it goes only with --markdown and --plot")
        reports = [output.read_report(path) for path in load]
        output.show(reports)
        output.write(reports, markdown, plot)
        return
    where = resolve_device(device)
    own = [
        problem_from_flags(*_parse_shape(text), format, b_format=b_format, scale=scale, quantize_a=quantize_a)
        for text in shape or []
    ] + [read_problem(file) for file in problem or []]
    if names_formats and not shape:
        raise SpecError(
            "--format, --b-format, --scale and --quantize-a apply to --shape; "
            "the suites and problem files have their own formats"
        )
    names = suite or ([] if own else ["decode"])
    if unknown := set(names) - set(SUITE_NAMES):
        raise SpecError(f"suite is {unknown.pop()!r}; the suites are {', '.join(SUITE_NAMES)}")
    suites = {name: SUITES[name] for name in names if name in SUITES} | ({"own shapes": own} if own else {})
    for problems in suites.values():
        for each in problems:
            _check_problem(each)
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
            overhead=measure_overhead(where) if "overhead" in names else None,
        )
    if str(json) == "-":
        print(report.model_dump_json(indent=2))
    else:
        output.show([report])
        if json:
            json.write_text(report.model_dump_json(indent=2) + "\n", "utf-8")
    output.write([report], markdown, plot)


def _parse_shape(text: str) -> tuple[int, int, int]:
    sizes = re.fullmatch(r"\s*" + r"\s*[xX×*,]\s*".join([r"([0-9]{1,18})"] * 3) + r"\s*", text)
    if not sizes:
        raise SpecError(f"shape is {text!r}; write MxNxK, such as 16x4096x4096")
    return int(sizes[1]), int(sizes[2]), int(sizes[3])


def _check_problem(problem: Problem) -> None:
    m, n, k, count = problem.m, problem.n, problem.k, torch.Size(problem.batch).numel()
    if not m * n * k * count:
        raise SpecError(f"{problem} is empty: there is nothing to time")
    if count * max(m * k, n * k, m * n) > MAX_ELEMENTS:
        raise SpecError(f"{problem} is too large to benchmark: an operand has over {MAX_ELEMENTS} elements")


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
    spec = make_spec(problem.replace(prepared=False), device, guard_bytes=0)
    spec = spec.replace(kernel=_pin(problem, device, kernel))
    b = problem.b
    if (b.layout, b.alignment, b.is_quantized) == (
        "column",
        16,
        False,
    ) and not problem.n * spec.b.itemsize % 16:
        spec = spec.replace(b=spec.b.mT.contiguous().mT)  # as attention has it, with no gaps
    if problem.out.layout == "packed":  # a new result, as the peer has
        spec = spec.replace(out=None, out_dtype=DTYPES[problem.out.format])
    return compare(spec)
