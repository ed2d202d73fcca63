"""`gemmcore report`."""

import contextlib
import platform
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from pydantic import Field

from gemmcore import GemmWarning, Kernel, SpecError, testing
from gemmcore._base.devices import device_name, made_current
from gemmcore._base.errors import summarise
from gemmcore._base.files import check_writable, read_json, write_texts
from gemmcore._base.frozen import Frozen
from gemmcore._base.validation import validated
from gemmcore._selection.choice import disabled_kernels, why_not_here
from gemmcore._selection.registry import target_of
from gemmcore.bench import recipes
from gemmcore.bench.compare import compare, timed_spec
from gemmcore.bench.report import Report
from gemmcore.bench.suites import LLAMA_3_8B, SUITES
from gemmcore.cli import conformance, options, toolchain
from gemmcore.cli.lookup import matching_kernels, software
from gemmcore.cli.terminal import say, with_progress

TIMED_SUITES = ("decode", "narrow", "batch", "large", "mxfp4", "gpumode")


class Conformance(Frozen):
    """How the suite went for one kernel."""

    counts: dict[str, int]
    failures: dict[str, str]


class MachineReport(Report):
    """A report of `gemmcore bench`, and what else a machine can tell of the kernels."""

    conformance: dict[str, Conformance]
    errors: dict[str, str] = Field(default_factory=dict)
    """What could not be tested or timed, and why."""
    warnings: list[str] = Field(default_factory=list)
    """Among them, the first-use checks that failed."""
    unfinished: str | None = None
    """What was running when the file was last written, if the command never got further."""


def report(
    file: Annotated[Path, typer.Argument(dir_okay=False)] = Path("gemmcore-report.json"),
    kernels: options.Kernels = None,
    device: options.Device = None,
    case: options.Cases = None,
    large: options.Large = False,
    timings: Annotated[bool, typer.Option(help="A simulated GPU is never timed.")] = True,
    simulate: options.Simulate = None,
) -> None:
    """Write the software, the timings and the suite's results to one file.

    A failure is noted, and the rest goes on. The file is kept up to date, so after a crash it says what was
    running. Nothing is sent anywhere. `gemmcore bench --load FILE` prints its timings.
    """
    _check_replaceable(file)
    with conformance.on_devices(device, simulate) as (where, *_), made_current(where):
        own = [each for each in matching_kernels(kernels) if each.support.runs_on(target_of(where))]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", GemmWarning)
            draft = _Draft(file, where, caught)
            if timings and not target_of(where).simulated:
                draft.time()
            for kernel in own:
                draft.test(kernel, case, large)
            done = draft.write(None)
    for what, error in done.errors.items():
        say(f"FAILED {what}\n  {error}")
    say(f"Wrote {file}.")
    results = done.conformance.values()
    if not any(each.counts.get("passed") or each.failures for each in results):
        say(conformance.NOTHING_TESTED)
        raise typer.Exit(1)
    if done.errors or any(each.failures for each in results):
        raise typer.Exit(1)


def _check_replaceable(path: Path) -> None:
    check_writable(path)
    if path.exists() and not path.is_file():
        raise SpecError(f"{path} is not a plain file, and a report is written many times over")
    if path.is_file() and path.stat().st_size:
        try:
            with path.open("rb") as file:
                validated(MachineReport, read_json(file))
        except SpecError:
            raise SpecError(
                f"{path} was not written by `gemmcore report`; move it, or name another"
            ) from None


def _software() -> dict[str, str]:
    runtimes = {"cuda": torch.version.cuda, "hip": torch.version.hip}
    present = {name: version for name, version in runtimes.items() if version}
    return software() | present | toolchain.versions() | {"system": platform.platform()}


class _Draft:
    """The report so far. It is written before each step, because a fault on a GPU can end the process."""

    def __init__(self, path: Path, device: torch.device, caught: list[warnings.WarningMessage]) -> None:
        self._path, self._device, self._caught = path, device, caught
        self._fields: dict[str, Any] = {
            "device": device_name(device),
            "target": target_of(device),
            "software": _software(),
            "disabled": sorted(disabled_kernels()),
            "suites": {},
            "recipes": [],
            "conformance": {},
            "errors": {},
        }

    def write(self, unfinished: str | None) -> MachineReport:
        messages = dict.fromkeys(str(each.message) for each in self._caught)
        found = MachineReport(**self._fields, warnings=list(messages), unfinished=unfinished)
        write_texts({self._path: found.model_dump_json(indent=2) + "\n"})
        return found

    def time(self) -> None:
        for name in TIMED_SUITES:
            for problem in with_progress(SUITES[name], name):
                with self._step(f"timing {problem}"):
                    row = compare(timed_spec(problem, self._device))
                    self._fields["suites"].setdefault(name, []).append(row)
        for n, k in with_progress(LLAMA_3_8B, "recipes"):
            with self._step(f"timing the recipes at N={n}, K={k}"):
                self._fields["recipes"].extend(recipes.measure(n, k, self._device))

    def test(self, kernel: Kernel, parts: list[str] | None, large: bool) -> None:
        if obstacle := why_not_here(kernel):
            if kernel.name not in self._fields["disabled"]:
                self._fields["errors"][f"testing {kernel.name}"] = obstacle
            return
        cases = conformance.chosen(testing.conformance_cases(kernel, self._device, large=large), parts)
        outcomes: list[testing.Outcome] = []
        for case in with_progress(cases, kernel.name):
            self.write(f"testing {kernel.name}, {case.name}")
            outcomes.append(case.run())
            failures = {each.case: each.detail for each in outcomes if each.status == "failed"}
            found = Conformance(counts=conformance.tally(outcomes), failures=failures)
            self._fields["conformance"][kernel.name] = found
        conformance.show(kernel, self._device, outcomes)

    @contextlib.contextmanager
    def _step(self, what: str) -> Iterator[None]:
        self.write(what)
        try:
            yield
        except Exception as error:
            self._fields["errors"][what] = summarise(error)
