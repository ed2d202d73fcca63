"""From the names that users type to kernels, formats and targets."""

import fnmatch
import platform

import torch

import gemmcore
from gemmcore import Kernel, SpecError, Target
from gemmcore._base.devices import resolve_device
from gemmcore._selection.registry import target_of
from gemmcore.formats import Format, named, registered


def matching_kernels(patterns: list[str] | None) -> list[Kernel]:
    known = gemmcore.kernels()
    for pattern in patterns or []:
        if not fnmatch.filter(known, pattern):
            raise SpecError(f"no kernel is named {pattern!r}; the registered kernels are {', '.join(known)}")
    return [
        known[name] for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or "*")
    ]


def parse_format(text: str) -> Format:
    """The format of that name, or of torch's name for its type: bf16, bfloat16, torch.bfloat16."""
    name = text.strip().lower().removeprefix("torch.")
    for each in registered().values():
        dtype = each.dtype_alias or each.dtype
        if str(dtype) == f"torch.{name}" and (each.plain or dtype.is_floating_point):  # not mere bytes
            return each
    return named(name)


def resolve_target(name: str | None) -> Target:
    return target_of(resolve_device()) if name is None else Target.preset(name)


def software() -> dict[str, str]:
    return {"gemmcore": gemmcore.__version__, "torch": torch.__version__, "python": platform.python_version()}
