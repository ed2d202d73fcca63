"""From the names that users type to kernels, formats and targets."""

import fnmatch
import platform

import torch

import gemmcore
from gemmcore import Kernel, SpecError, Target
from gemmcore._base.devices import resolve_device
from gemmcore._selection.registry import target_of
from gemmcore.formats._names import DTYPES, Format


def matching_kernels(patterns: list[str] | None) -> list[Kernel]:
    known = gemmcore.kernels()
    for pattern in patterns or []:
        if not fnmatch.filter(known, pattern):
            raise SpecError(f"no kernel is named {pattern!r}; the registered kernels are {', '.join(known)}")
    return [
        known[name] for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or "*")
    ]


def parse_format(text: str) -> Format:
    """Our name or torch's: bf16, bfloat16, torch.bfloat16."""
    for name, stored in DTYPES.items():
        dtype = torch.float4_e2m1fn_x2 if name == "mxfp4" else stored
        if text.strip().lower().removeprefix("torch.") in (name, str(dtype).removeprefix("torch.")):
            return name
    raise SpecError(f"format is {text!r}; it must be one of {', '.join(DTYPES)}")


def resolve_target(name: str | None) -> Target:
    return target_of(resolve_device()) if name is None else Target.preset(name)


def software() -> dict[str, str]:
    return {"gemmcore": gemmcore.__version__, "torch": torch.__version__, "python": platform.python_version()}
