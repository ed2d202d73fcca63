"""`gemmcore doctor`."""

import warnings

import torch
import typer

import gemmcore
from gemmcore import GemmWarning, Kernel, Target
from gemmcore._base.devices import device_name, present_devices
from gemmcore._base.errors import summarise
from gemmcore._problem.explanation import other_architectures
from gemmcore._problem.problem import plain_problem
from gemmcore._selection.choice import able_kernels, fault, why_not_here
from gemmcore._selection.registry import plugin_status, target_of
from gemmcore._selection.trust import standing
from gemmcore._selection.tuning import path_in_use, usable
from gemmcore.cli import options, toolchain
from gemmcore.cli.lookup import software
from gemmcore.cli.terminal import print_table, say
from gemmcore.jit import cache
from gemmcore.plugin._kernel import describe_verified
from gemmcore.testing import check_result, make_spec


def doctor(all_kernels: options.AllKernels = False) -> None:
    """Show the devices, kernels, software and plugins found here.

    It tries a small GEMM on each device, and fails if one goes wrong.
    """
    with warnings.catch_warnings(action="ignore", category=GemmWarning):  # the tables say it all
        devices = present_devices()
        trials = {device: _try(device) for device in devices}
        print_table(
            ("device", "name", "architecture", "a small bf16 GEMM"),
            [(str(each), device_name(each), target_of(each).arch, trials[each][1]) for each in devices],
        )
        for mismatch in toolchain.mismatches():
            say(f"Mismatch: {mismatch}\n")
        _print_kernels(list(dict.fromkeys(map(target_of, devices))), all_kernels)
        print_table(("software", ""), _software().items())
        plugins = plugin_status()
        print_table(("plugin", "state"), [(name, "broken" if plugins[name] else "ok") for name in plugins])
        for name in filter(plugins.get, plugins):
            say(f"Update or uninstall {name}:\n  {plugins[name]}")
    if not all(right for right, _ in trials.values()):
        raise typer.Exit(1)


def _try(device: torch.device) -> tuple[bool, str]:
    try:
        spec = make_spec(plain_problem(4, 64, 256), device, data="integers")
        check_result(gemmcore.run(spec), spec, exact=True)
    except Exception as error:
        return False, f"FAILED: {summarise(error)}"
    found = gemmcore.explain(spec)
    faults = {
        each.name: fault(each, found.problem, found.target)
        for each in able_kernels(found.problem, found.target)
    }
    failures = [f"{name}: {why}" for name, why in faults.items() if why]
    return not failures, "; ".join([f"right, by {found.kernel}", *failures])


def _print_kernels(targets: list[Target], all_kernels: bool) -> None:
    """Each kernel once, under the first of this machine's architectures that it runs on."""
    others = list(gemmcore.kernels().values())
    for target in targets:
        own = [kernel for kernel in others if kernel.support.runs_on(target)]
        others = [kernel for kernel in others if kernel not in own]
        if own:
            rows = [(each.name, str(each.priority), _state(each, target)) for each in own]
            print_table((f"kernel for {target.arch}", "priority", "state"), rows)
    if others and all_kernels:
        rows = [
            (each.name, each.support.describe()["architectures"], describe_verified(each.verified))
            for each in others
        ]
        print_table(("other kernel", "needs", "verified"), rows)
    elif others:
        say(f"{other_architectures(each.name for each in others)} {options.ALL_KERNELS_HINT}\n")


def _state(kernel: Kernel, target: Target) -> str:
    return why_not_here(kernel) or f"ready; {standing(kernel, target)}"


def _software() -> dict[str, str]:
    facts = software() | toolchain.versions()
    tuning = usable(path) if (path := path_in_use()) else None
    facts["kernel cache"] = str(cache.directory())
    facts["tuning file"] = f"ignored: {tuning}" if isinstance(tuning, str) else path or "none"
    return facts
