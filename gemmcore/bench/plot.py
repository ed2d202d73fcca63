"""A picture of some reports: every row's speed-up, and the sweep of M if there is one."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from gemmcore.bench.report import Report, summary


@matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "gemmcore"})
def plot(reports: Sequence[Report], path: Path) -> None:
    suites = [(report.label(name), rows) for report in reports for name, rows in report.suites.items()]
    sweeps = [report.suites["sweep"] for report in reports if "sweep" in report.suites]
    figure = Figure((11 if sweeps else 6, max(4.5, 0.4 * len(suites))), layout="constrained")
    figure.suptitle(", ".join(dict.fromkeys(report.device for report in reports)))
    left, *right = figure.subplots(1, 1 + bool(sweeps), squeeze=False)[0]

    for place, (_, rows) in enumerate(suites):
        left.plot(
            [row.timings["plain"].speedup for row in rows], [place] * len(rows), ".", color="C0", alpha=0.6
        )
        left.plot((summary(rows, "plain") or [])[:1], [place], "|", color="C3", markersize=18)
    left.axvline(1, color="grey", linewidth=0.8)
    left.set(xlabel="speed-up over the peer: each shape, and the geometric mean")
    left.set_yticks(range(len(suites)), [label for label, _ in suites])
    left.invert_yaxis()

    for axes, rows in zip(right, sweeps, strict=False):
        tokens, timings = [row.problem.m for row in rows], [row.timings["plain"] for row in rows]
        axes.plot(tokens, [timing.peer_us for timing in timings], ".-", color="grey", label=rows[0].peer)
        axes.plot(tokens, [timing.ours_us for timing in timings], ".-", label="gemmcore")
        axes.set(
            xscale="log", xlabel=f"M, with N×K = {rows[0].problem.n}×{rows[0].problem.k}", ylabel="µs", ylim=0
        )
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend()
    figure.savefig(path)
