"""A gemmcore plugin for ternary weights (W2A16): a format, a packing and a CUDA kernel."""

from gemmcore import Kernel, hookimpl
from gemmcore.formats import Format, Packing
from gemmcore_ternary.format import LANES, TERNARY
from gemmcore_ternary.kernel import KERNEL


@hookimpl
def gemmcore_formats() -> list[Format]:
    return [TERNARY]


@hookimpl
def gemmcore_packings() -> list[Packing]:
    return [LANES]


@hookimpl
def gemmcore_kernels() -> list[Kernel]:
    return [KERNEL]
