"""Matrix multiplication on any GPU, with one numerical contract.

The public interface is `__all__`: here, in `gemmcore.nn`, `gemmcore.testing` and in `gemmcore.backends.rocm`.
"""

from gemmcore import _released, nn
from gemmcore._base.errors import (
    BackendUnavailableError,
    CompileError,
    GemmError,
    GemmWarning,
    LaunchError,
    SpecError,
    UnsupportedError,
)
from gemmcore._functions.elementwise import Bound, Elementwise, elementwise
from gemmcore._problem.explanation import Explanation
from gemmcore._problem.problem import Operand, Problem
from gemmcore._problem.support import Access, Dim, Support
from gemmcore._problem.target import Target
from gemmcore._selection.explain import explain
from gemmcore._selection.registry import kernels, register, unregister
from gemmcore._selection.tuning import load_tuning
from gemmcore._spec.prepared import Prepared, prepare
from gemmcore._spec.ready import Ready
from gemmcore._spec.spec import GemmSpec
from gemmcore._torch.calls import Plan, linear, matmul, plan, run
from gemmcore._weights.aiter import from_aiter, prepare_aiter, to_aiter
from gemmcore._weights.checkpoints.files import load_weight, save_weights
from gemmcore._weights.quantize import dequantize, quantize
from gemmcore.formats._quantized import Quantized
from gemmcore.plugin._hookspecs import hookimpl
from gemmcore.plugin._kernel import Kernel, Launch, Verified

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

_released.publish(__name__, "gemmcore.formats", "gemmcore.plugin")
_released.install()
