"""From a program to a code object. Needs no GPU and no ROCm."""

import re
import struct
from typing import NamedTuple

from gemmcore import CompileError
from gemmcore.backends.rocm import archs
from gemmcore.backends.rocm.runtime import toolchain
from gemmcore.backends.rocm.runtime.program import Program
from gemmcore.jit import cache

# By way of assembly, which has the metadata as text; and the pinned clang cannot do it in one step.
OPTIONS = (
    *("-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib"),
    *("-mcode-object-version=5", "-std=c++20", "-O3", "-fuse-cuid=none", "-S"),
)
ASSEMBLER_OPTIONS = ("--target=amdgcn-amd-amdhsa", "-mcode-object-version=5", "-x", "assembler", "-c")


class Parameter(NamedTuple):
    offset: int
    size: int
    is_pointer: bool


def assembly(program: Program, arch: str) -> str:
    tools, source = toolchain.find(), program.with_prelude()
    options = [*OPTIONS, f"--offload-arch={arch}", *archs.defines(arch)]
    return cache.fetch(
        "\n".join([tools.version, *options, source]),
        lambda: tools.compile(options, source.encode(), f"{program.entry} for {arch}"),
    ).decode()


def code_object(program: Program, arch: str) -> bytes:
    """Raises `CompileError` unless the code takes its arguments as the program packs them."""
    tools, text, what = toolchain.find(), assembly(program, arch), f"{program.entry} for {arch}"
    _check_signature(program, metadata(text, program.entry))
    options = [*ASSEMBLER_OPTIONS, f"-mcpu={arch}"]
    return cache.fetch(
        "\n".join([tools.version, *options, text]),
        lambda: tools.link(["--no-undefined"], [tools.compile(options, text.encode(), what)], what),
    )


def metadata(text: str, entry: str) -> str:
    """One kernel's part of the YAML that the assembler puts into the code object, and the runtime reads."""
    for kernel in text.partition("\namdhsa.kernels:")[2].split("\n  - "):
        if re.search(rf"^    \.name: +{entry}$", kernel, re.MULTILINE):
            return kernel
    raise CompileError(f'the source has no extern "C" __global__ function {entry}')


def number(kernel_metadata: str, key: str) -> int:
    (found,) = re.findall(rf"\.{key}: +(\d+)", kernel_metadata)
    return int(found)


def _check_signature(program: Program, kernel_metadata: str) -> None:
    listed = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", kernel_metadata)
    taken = [
        Parameter(int(offset), int(size), kind == "global_buffer")
        for offset, size, kind in listed
        if not kind.startswith("hidden_")  # the runtime fills those in
    ]
    layouts = program.layouts
    if len(taken) != len(layouts):
        raise CompileError(f"{program.entry} takes {len(taken)} arguments, but {len(layouts)} are packed")
    for index, layout in enumerate(layouts):
        size = struct.calcsize(layout)
        packed = Parameter(struct.calcsize("".join(layouts[: index + 1])) - size, size, layout == "P")
        if packed != taken[index]:
            raise CompileError(
                f"argument {index} of {program.entry} is {taken[index]}, but is packed as {packed}"
            )
    if program.threads > (most := number(kernel_metadata, "max_flat_workgroup_size")):
        raise CompileError(
            f"{program.entry} is bounded to {most} threads, but is launched with {program.threads}"
        )
