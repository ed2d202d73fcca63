"""`gemmcore test`."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Annotated

import torch
import typer

from gemmcore import BackendUnavailableError, Kernel, SpecError, testing
from gemmcore._base.devices import present_devices, resolve_device
from gemmcore._selection.registry import plugin_status, target_of
from gemmcore.cli import options
from gemmcore.cli.lookup import matching_kernels
from gemmcore.cli.terminal import say, with_progress
from gemmcore.testing import Case, Outcome, conformance_cases

MAX_FAILURES_SHOWN = 20
NOTHING_TESTED = "nothing was tested: no kernel computed a result"


def test(
    kernels: options.Kernels = None,
    device: Annotated[str | None, typer.Option(help="Default: one of each kind present.")] = None,
    case: options.Cases = None,
    large: options.Large = False,
    guard_bands: Annotated[bool, typer.Option(help="Turn them off under a memory checker.")] = True,
    simulate: options.Simulate = None,
) -> None:
    """Run the conformance suite on this machine's kernels.

    It takes plugins' kernels too. A case is "refused" if it lies outside what the kernel takes. The command
    fails if a case fails, or if a kernel passes none; with --case, if no kernel passes any.
    """
    with on_devices(device, simulate) as devices:
        _test(kernels, devices, case, large, guard_bands)


@contextlib.contextmanager
def on_devices(device: str | None, simulate: str | None) -> Iterator[list[torch.device]]:
    """The devices that --device and --simulate ask for, the best first."""
    if simulate is not None and device not in (None, "cpu"):
        raise SpecError(f"--simulate runs on the CPU, but --device is {device}")
    with contextlib.nullcontext() if simulate is None else testing.simulate(simulate):
        device = "cpu" if simulate else device
        yield [resolve_device(device)] if device else _one_of_each_kind()


def _test(
    kernels: list[str] | None,
    devices: list[torch.device],
    parts: list[str] | None,
    large: bool,
    guard_bands: bool,
) -> None:
    totals: collections.Counter[str] = collections.Counter()
    for kernel in matching_kernels(kernels):
        suitable = [each for each in devices if kernel.support.runs_on(target_of(each))]
        if not suitable:
            say(f"{kernel.name}: not tested; it needs {kernel.support.describe()['architectures']}")
        for each in suitable:
            try:
                cases = conformance_cases(kernel, each, large=large, guard_bands=guard_bands)
            except BackendUnavailableError as error:
                say(f"{kernel.name}: not tested; {error}")
                totals["failed"] += bool(kernels)  # it was asked for by name
            else:
                outcomes = [case.run() for case in with_progress(chosen(cases, parts), kernel.name)]
                show(kernel, each, outcomes)
                totals += (counts := tally(outcomes))
                if not (parts or counts["passed"]):  # a few cases may all lie outside what it takes
                    say(f"  FAILED: {kernel.name} passed no case")
                    totals["failed"] += 1
    for name, failure in plugin_status().items():
        if failure:
            say(f"plugin {name}: not tested; {failure}")
    if not totals["passed"] + totals["failed"]:
        say(NOTHING_TESTED)
    if totals["failed"] or not totals["passed"]:
        raise typer.Exit(1)


def _one_of_each_kind() -> list[torch.device]:
    first = {target_of(device): device for device in reversed(present_devices())}
    return list(reversed(first.values()))


def chosen(cases: list[Case], parts: list[str] | None) -> list[Case]:
    return [case for case in cases if any(part in case.name for part in parts or [""])]


def tally(outcomes: list[Outcome]) -> collections.Counter[str]:
    return collections.Counter(outcome.status for outcome in outcomes)


def show(kernel: Kernel, device: torch.device, outcomes: list[Outcome]) -> None:
    counts = tally(outcomes)
    text = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "refused", "skipped"))
    target = target_of(device)
    say(f"{kernel.name} on {device} ({'simulated ' * target.simulated}{target.arch}): {text}")
    for outcome in [outcome for outcome in outcomes if outcome.status == "failed"][:MAX_FAILURES_SHOWN]:
        say(f"  FAILED {outcome.case}\n    {outcome.detail}")
    reasons = collections.Counter(outcome.detail for outcome in outcomes if outcome.status == "skipped")
    for reason, count in reasons.items():
        say(f"  skipped {count}: {reason}")
