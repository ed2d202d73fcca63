"""Matrix multiplication on any GPU, with one numerical contract.

The public interface is `__all__`: here, in `gemmcore.nn`, `gemmcore.testing` and in `gemmcore.backends.rocm`.
"""

from gemmcore import nn
from gemmcore._aiter import from_aiter, prepare_aiter, to_aiter
from gemmcore._calls import Plan, linear, matmul, plan, run
from gemmcore._checkpoints import load_weight, save_weights
from gemmcore._elementwise import Bound, Elementwise, elementwise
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
from gemmcore._quantize import dequantize, quantize
from gemmcore._quantized import Quantized
from gemmcore._ready import Ready
from gemmcore._registry import kernels, register, unregister
from gemmcore._spec import GemmSpec
from gemmcore._support import Access, Dim, Support
from gemmcore._target import Target
from gemmcore._tuning import load_tuning

__version__ = "0.1.0"

__all__ = [
    "Access",
    "BackendUnavailableError",
    "Bound",
    "CompileError",
    "Dim",
    "Elementwise",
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
    "Quantized",
    "Ready",
    "SpecError",
    "Support",
    "Target",
    "UnsupportedError",
    "Verified",
    "dequantize",
    "elementwise",
    "explain",
    "from_aiter",
    "hookimpl",
    "kernels",
    "linear",
    "load_tuning",
    "load_weight",
    "matmul",
    "nn",
    "plan",
    "prepare",
    "prepare_aiter",
    "quantize",
    "register",
    "run",
    "save_weights",
    "to_aiter",
    "unregister",
]
