"""`gemmcore bench`."""

import os
import re
from pathlib import Path
from typing import Annotated

import torch
import typer

import gemmcore
from gemmcore import Problem, SpecError, UnsupportedError
from gemmcore._devices import made_current, resolve_device
from gemmcore._formats import DTYPES
from gemmcore._registry import kernel_named, target_of
from gemmcore.bench.compare import Mode, Row, compare
from gemmcore.bench.overhead import Overhead, measure_overhead
from gemmcore.bench.report import Report, summary
from gemmcore.bench.suites import SUITES
from gemmcore.cli.common import FORMAT_HELP, DeviceOption, device_name, print_table, software, with_progress
from gemmcore.cli.problems import problem_from_flags, read_problem
from gemmcore.testing import make_spec

SUITE_NAMES = (*SUITES, "overhead")
MAX_ELEMENTS = 2**31
"""In any one operand: checking a result takes several float64 copies of it."""

MODES: dict[Mode, str] = {
    "plain": "speed-up",
    "prepared": "prepared",
    "plain_between": "op between",
    "prepared_between": "both",
}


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
    kernel: Annotated[str | None, typer.Option(help="Pin this kernel.")] = None,
    device: DeviceOption = None,
    json: Annotated[
        Path | None,
        typer.Option(dir_okay=False, allow_dash=True, help="Write the results here; - prints only them."),
    ] = None,
) -> None:
    """Time gemmcore beside torch. Every result is checked before it is timed."""
    where = resolve_device(device)
    own = [_parse_shape(text, format) for text in shape or []] + [
        read_problem(file) for file in problem or []
    ]
    if format != "bf16" and not shape:
        raise SpecError("--format applies to --shape; the suites and problem files have their own formats")
    names = suite or ([] if own else ["decode"])
    if unknown := set(names) - set(SUITE_NAMES):
        raise SpecError(f"suite is {unknown.pop()!r}; the suites are {', '.join(SUITE_NAMES)}")
    suites = {name: SUITES[name] for name in names if name in SUITES} | ({"own shapes": own} if own else {})
    for problems in suites.values():
        for each in problems:
            _check_problem(each, where, kernel)
    if json and not os.access(json if json.exists() else json.parent, os.W_OK) and str(json) != "-":
        raise SpecError(f"cannot write {json}: its folder is missing or it is read-only")

    with made_current(where):
        report = Report(
            device=device_name(where),
            target=target_of(where),
            software=software(),
            suites={
                name: [_measure(each, where, kernel) for each in with_progress(problems, name)]
                for name, problems in suites.items()
            },
            overhead=measure_overhead(where) if "overhead" in names else None,
        )
    if str(json) == "-":
        print(report.model_dump_json(indent=2))
        return
    for name, rows in report.suites.items():
        _print_rows(f"{name} on {report.device}", rows)
    if report.overhead:
        _print_overhead(report.overhead)
    if json:
        json.write_text(report.model_dump_json(indent=2) + "\n", "utf-8")


def _parse_shape(text: str, operand_format: str) -> Problem:
    sizes = re.fullmatch(r"\s*" + r"\s*[xX×*,]\s*".join([r"([0-9]{1,18})"] * 3) + r"\s*", text)
    if not sizes:
        raise SpecError(f"shape is {text!r}; write MxNxK, such as 16x4096x4096")
    return problem_from_flags(int(sizes[1]), int(sizes[2]), int(sizes[3]), operand_format)


def _check_problem(problem: Problem, device: torch.device, kernel: str | None) -> None:
    m, n, k, count = problem.m, problem.n, problem.k, torch.Size(problem.batch).numel()
    if not m * n * k * count:
        raise SpecError(f"{problem} is empty: there is nothing to time")
    if count * max(m * k, n * k, m * n) > MAX_ELEMENTS:
        raise SpecError(f"{problem} is too large to benchmark: an operand has over {MAX_ELEMENTS} elements")
    if kernel and (reasons := kernel_named(kernel).support.refusals(problem, target_of(device))):
        raise UnsupportedError(f"{kernel} refuses {problem}: {'; '.join(reasons)}", gemmcore.explain(problem))


def _measure(problem: Problem, device: torch.device, kernel: str | None) -> Row:
    spec = make_spec(problem.replace(prepared=False), device, guard_bytes=0).replace(kernel=kernel)
    if problem.out.layout == "packed":  # a new result, as the peer has
        spec = spec.replace(out=None, out_dtype=DTYPES[problem.out.format])
    return compare(spec)


def _print_rows(title: str, rows: list[Row]) -> None:
    modes = [mode for mode in MODES if any(mode in row.timings for row in rows)]
    table = [
        [
            "×".join(map(str, (*row.problem.batch, row.problem.m, row.problem.n, row.problem.k))),
            row.problem.a.format,
            row.kernel,
            f"{row.floor_us:.1f}" if row.floor_us else "",
            f"{row.timings['plain'].peer_us:.1f}",
            f"{row.timings['plain'].ours_us:.1f}",
            *(f"{row.timings[mode].speedup:.2f}×" if mode in row.timings else "" for mode in modes),
        ]
        for row in rows
    ]
    summaries = [summary(rows, mode) for mode in modes]
    for index, label in enumerate(("geometric mean", "least")):
        table.append([label, *[""] * 5, *(f"{found[index]:.3f}×" if found else "" for found in summaries)])
    peers = ", ".join(dict.fromkeys(row.peer for row in rows))
    headers = ["M×N×K", "format", "kernel", "floor µs", "torch µs", "ours µs", *map(MODES.__getitem__, modes)]
    print_table(headers, table, title=f"{title}, against {peers}", text_columns=3)
    if fallbacks := sum(row.kernel.startswith("torch.") for row in rows):
        print(f"{fallbacks} of {len(rows)} rows ran on torch.*: they time torch's kernels, not gemmcore's.\n")


def _print_overhead(found: Overhead) -> None:
    rows = [
        ("F.linear", f"{found.linear_us:.1f} µs", ""),
        ("run(GemmSpec(x, w))", f"{found.run_us:.1f} µs", f"{found.run_us / found.linear_us:.2f}"),
        ("a plan", f"{found.plan_us:.1f} µs", f"{found.plan_us / found.linear_us:.2f}"),
        ("first call, empty cache", f"{found.first_call_s:.3f} s", ""),
        ("first call, disk cache", f"{found.first_cached_call_s:.3f} s", ""),
    ]
    print_table(("call", "time", "of F.linear's"), rows, title=f"host time, {found.kernel}", text_columns=1)
