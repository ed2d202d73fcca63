"""A report's figures as tables of text."""

from collections.abc import Iterator
from typing import NamedTuple

from gemmcore import Problem
from gemmcore.bench import recipes
from gemmcore.bench.compare import Mode, Row
from gemmcore.bench.overhead import Overhead
from gemmcore.bench.report import Report, summary

MODES: dict[Mode, str] = {
    "plain": "speed-up",
    "prepared": "prepared",
    "plain_between": "op between",
    "prepared_between": "both",
}


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[str]]
    text_columns: int
    """The rest hold numbers."""
    note: str = ""


def tables(report: Report, *, narrow: bool = False) -> Iterator[Table]:
    """A table for each suite. `narrow` is for a terminal: the formats go in the title, not in a column."""
    for name, rows in report.suites.items():
        if not narrow:
            yield _suite(f"{report.label(name)} on {report.device}", rows)
            continue
        for formats in dict.fromkeys(_formats(row.problem) for row in rows):
            own = [row for row in rows if _formats(row.problem) == formats]
            table = _suite(f"{report.label(name)}, {formats}, on {report.device}", own)
            headers, *cells = ([row[0], *row[2:]] for row in [table.headers, *table.rows])
            yield table._replace(headers=headers, rows=cells, text_columns=table.text_columns - 1)
    if report.recipes:
        yield _recipes(report)
    if report.overhead:
        yield _overhead(report.overhead)


def _suite(title: str, rows: list[Row]) -> Table:
    modes = [mode for mode in MODES if any(mode in row.timings for row in rows)]
    cells = [
        [
            "×".join(map(str, (*row.problem.batch, row.problem.m, row.problem.n, row.problem.k))),
            _formats(row.problem),
            " / ".join(dict.fromkeys((row.kernel, row.prepared_kernel or row.kernel))),
            f"{row.floor_us:.1f}" if row.floor_us else "",
            f"{row.timings['plain'].peer_us:.1f}",
            f"{row.timings['plain'].ours_us:.1f}",
            *(f"{row.timings[mode].speedup:.2f}×" if mode in row.timings else "" for mode in modes),
        ]
        for row in rows
    ]
    summaries = [summary(rows, mode) for mode in modes]
    for index, label in enumerate(("geometric mean", "least")):
        cells.append([label, *[""] * 5, *(f"{found[index]:.3f}×" if found else "" for found in summaries)])
    peers = ", ".join(dict.fromkeys(row.peer for row in rows))
    headers = ["M×N×K", "format", "kernel", "floor µs", "peer µs", "ours µs", *map(MODES.__getitem__, modes)]
    fallbacks = sum(row.kernel.startswith("torch.") for row in rows)
    note = (
        f"{fallbacks} of {len(rows)} rows ran on torch.*: they time torch's kernels, and are losses of ours."
    )
    return Table(f"{title}, against {peers}", headers, cells, 3, note if fallbacks else "")


def _recipes(report: Report) -> Table:
    def text(found: tuple[float, float] | None) -> str:
        return f"{found[0]:.2f} ({found[1]:.2f})" if found else ""

    columns = [(f"M = {label}", tokens, False) for label, tokens in recipes.COLUMNS.items()]
    columns += [
        (f"{label}, op between", tokens, True)
        for label, tokens in recipes.COLUMNS.items()
        if max(tokens) <= recipes.MOST_TOKENS_BETWEEN
    ]
    rows = [
        [name, *(text(recipes.mean_and_least(cells, *column[1:])) for column in columns)]
        for name, cells in report.recipes_by_name().items()
    ]
    shapes = len({(each.n, each.k) for each in report.recipes})
    note = f"Speed-ups: the geometric mean over {shapes} layer shapes, and in brackets the least."
    note += f" Switched off: {', '.join(report.disabled)}." * bool(report.disabled)
    title = f"{report.recipes_title()}, against torch.nn.Linear in bf16"
    return Table(title, ["recipe", *(column[0] for column in columns)], rows, 1, note)


def _formats(problem: Problem) -> str:
    a = f"{problem.a.format}→{problem.quantize_a}" if problem.quantize_a else problem.a.format
    experts = f", top {problem.moe.top_k} of" if problem.moe else ","
    return " × ".join(dict.fromkeys((a, problem.b.format))) + f"{experts} {problem.groups} experts" * bool(
        problem.groups
    )


def _overhead(found: Overhead) -> Table:
    rows = [
        ["F.linear", f"{found.linear_us:.1f} µs", ""],
        ["run(GemmSpec(x, w))", f"{found.run_us:.1f} µs", f"{found.run_us / found.linear_us:.2f}"],
        ["a plan", f"{found.plan_us:.1f} µs", f"{found.plan_us / found.linear_us:.2f}"],
        ["first call, empty cache", f"{found.first_call_s:.3f} s", ""],
        ["first call, disk cache", f"{found.first_cached_call_s:.3f} s", ""],
    ]
    return Table(f"host time, {found.kernel}", ["call", "time", "of F.linear's"], rows, 1)
