"""`gemmcore doctor`."""

import importlib.metadata
import warnings

import torch
import typer

import gemmcore
from gemmcore import GemmWarning, Kernel
from gemmcore._base.devices import device_name, present_devices
from gemmcore._base.errors import summarise
from gemmcore._problem.problem import plain_problem
from gemmcore._selection.choice import able_kernels, fault, why_not_here
from gemmcore._selection.registry import plugin_status, target_of
from gemmcore._selection.tuning import path_in_use, usable
from gemmcore.cli.common import print_table, software
from gemmcore.jit import cache
from gemmcore.plugin._kernel import describe_verified
from gemmcore.testing import check_result, make_spec

COMPILERS = ("cupy", "ziglang", "triton")


def doctor() -> None:
    """Show the software, devices, kernels and plugins found here, and try one product on each device."""
    installed = importlib.metadata.packages_distributions()
    compilers = {
        module: ", ".join(f"{name} {importlib.metadata.version(name)}" for name in installed.get(module, []))
        for module in COMPILERS
    }
    facts = software() | {name: found or "not installed" for name, found in compilers.items()}
    tuning = usable(path) if (path := path_in_use()) else None
    facts |= {"kernel cache": str(cache.directory())}
    facts |= {"tuning file": f"ignored: {tuning}" if isinstance(tuning, str) else path or "none"}
    print_table(("software", ""), facts.items())

    with warnings.catch_warnings(action="ignore", category=GemmWarning):  # the tables say it all
        devices = present_devices()
        trials = {device: _try(device) for device in devices}
        rows = [
            (str(device), device_name(device), target_of(device).arch, trials[device][1])
            for device in devices
        ]
        print_table(("device", "name", "architecture", "a small bf16 product"), rows)
        kernels = gemmcore.kernels().values()
        rows = [
            (each.name, str(each.priority), _standing(each, devices), describe_verified(each.verified))
            for each in kernels
        ]
        print_table(("kernel", "priority", "here", "verified"), rows)
        advice = "{}. Update or uninstall it."
        plugins = [
            (name, advice.format(failure) if failure else "ok") for name, failure in plugin_status().items()
        ]
        print_table(("plugin", "state"), plugins)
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


def _standing(kernel: Kernel, devices: list[torch.device]) -> str:
    suitable = [str(device) for device in devices if kernel.support.runs_on(target_of(device))]
    obstacles = [] if suitable else [f"needs {kernel.support.describe()['architectures']}"]
    obstacles += filter(None, [why_not_here(kernel)])
    return "; ".join(obstacles) or f"runs on {', '.join(suitable)}"
