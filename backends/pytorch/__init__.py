"""The backend of last resort: every valid spec, on any device that torch has."""

from gemmcore import Kernel, hookimpl
from gemmcore.backends.pytorch import matmul


@hookimpl
def gemmcore_kernels() -> list[Kernel]:
    return [matmul.kernel()]
