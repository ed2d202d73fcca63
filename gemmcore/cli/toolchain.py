"""The compilers that the extras install, and whether they suit this build of torch."""

import importlib.metadata
import re
from collections.abc import Iterator

import torch

# What `doctor` calls each, and the names of the packages that provide it.
COMPILERS = {
    "cupy": r"cupy(-.+)?",
    "nvrtc": r"nvidia-cuda-nvrtc(-cu\d+)?",
    "ziglang": r"ziglang",
    "triton": r"(pytorch-)?triton(-.+)?",
}


def installed(compiler: str) -> dict[str, str]:
    """The version of each installed package that provides it."""
    return {name: version for name, version in _packages().items() if re.fullmatch(COMPILERS[compiler], name)}


def versions() -> dict[str, str]:
    """For each compiler, the packages that provide it."""
    found = {each: ", ".join(map(" ".join, installed(each).items())) for each in COMPILERS}
    return {compiler: packages or "no package installed" for compiler, packages in found.items()}


def mismatches() -> Iterator[str]:
    """Each way in which CuPy or NVRTC does not suit torch's major version of CUDA, with the remedy."""
    cupys = installed("cupy")
    if len(cupys) > 1:
        yield f"{' and '.join(cupys)} overwrite each other's files. Uninstall them all, then install one."
    if not torch.version.cuda:
        return
    major = torch.version.cuda.partition(".")[0]
    majors = {
        "cupy": {name: match[1] for name in cupys if (match := re.fullmatch(r"cupy-cuda(\d+)x", name))},
        "nvrtc": {name: version.partition(".")[0] for name, version in installed("nvrtc").items()},
    }
    for found in majors.values():
        if found and major not in found.values():
            name, other = next(iter(found.items()))
            yield (
                f"torch is built for CUDA {major}, but {name} is for CUDA {other}. "
                f"Uninstall {name}, then install gemmcore's extra cuda{major}."
            )


def _packages() -> dict[str, str]:
    found = (each.metadata for each in importlib.metadata.distributions())
    return {re.sub(r"[-_.]+", "-", each["Name"]).lower(): each["Version"] for each in found if "Name" in each}
