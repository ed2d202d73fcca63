"""Matrix multiplication on any GPU, with one numerical contract.

The public interface is `__all__`: here, in `gemmcore.testing` and in `gemmcore.backends.rocm`.
"""

from gemmcore._calls import Plan, linear, matmul, plan, run
from gemmcore._errors import (
    BackendUnavailableError,
    CompileError,
    GemmError,
    GemmWarning,
    LaunchError,
    SpecError,
    UnsupportedError,
)
from gemmcore._explain import explain
from gemmcore._explanation import Explanation
from gemmcore._hookspecs import hookimpl
from gemmcore._kernel import Kernel, Launch, Verified
from gemmcore._prepared import Prepared, prepare
from gemmcore._problem import Operand, Problem
from gemmcore._registry import kernels, register, unregister
from gemmcore._spec import GemmSpec
from gemmcore._support import Access, Dim, Support
from gemmcore._target import Target

__version__ = "0.1.0"

__all__ = [
    "Access",
    "BackendUnavailableError",
    "CompileError",
    "Dim",
    "Explanation",
    "GemmError",
    "GemmSpec",
    "GemmWarning",
    "Kernel",
    "Launch",
    "LaunchError",
    "Operand",
    "Plan",
    "Prepared",
    "Problem",
    "SpecError",
    "Support",
    "Target",
    "UnsupportedError",
    "Verified",
    "explain",
    "hookimpl",
    "kernels",
    "linear",
    "matmul",
    "plan",
    "prepare",
    "register",
    "run",
    "unregister",
]
