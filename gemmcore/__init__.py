"""Matrix multiplication on any GPU, with one numerical contract.

The public interface is `__all__`: here, and in `gemmcore.formats`, `.plugin`, `.jit`, `.nn`, `.testing`,
`.backends.cuda` and `.backends.rocm`.
"""

import importlib
from types import ModuleType

from gemmcore import _released, formats, nn, plugin
from gemmcore._base.errors import (
    BackendUnavailableError,
    CompileError,
    GemmError,
    GemmWarning,
    LaunchError,
    SpecError,
)
from gemmcore._base.plugins import hookimpl, register, unregister
from gemmcore._base.version import __version__ as __version__
from gemmcore._functions.elementwise import Bound, Elementwise, Gated, elementwise, gated
from gemmcore._problem.clauses import Access, Dim
from gemmcore._problem.explanation import Explanation
from gemmcore._problem.problem import Operand, Problem
from gemmcore._problem.support import Support
from gemmcore._problem.target import Target
from gemmcore._problem.unsupported import UnsupportedError
from gemmcore._selection.explain import explain
from gemmcore._selection.registry import kernels
from gemmcore._selection.tuning import load_tuning
from gemmcore._spec.ready import Ready
from gemmcore._spec.spec import GemmSpec, MoeSpec
from gemmcore._torch.calls import Plan, linear, matmul, moe, plan, run
from gemmcore._weights.aiter import from_aiter, prepare_aiter, to_aiter
from gemmcore._weights.checkpoints import load_weight, save_weights
from gemmcore._weights.joining import join, stack
from gemmcore._weights.prepare import Prepared, prepare
from gemmcore._weights.quantize import dequantize, quantize
from gemmcore.formats._quantized import Quantized
from gemmcore.plugin._kernel import Kernel, Launch, Verified

__all__ = [
    "Access",
    "BackendUnavailableError",
    "Bound",
    "CompileError",
    "Dim",
    "Elementwise",
    "Explanation",
    "Gated",
    "GemmError",
    "GemmSpec",
    "GemmWarning",
    "Kernel",
    "Launch",
    "LaunchError",
    "MoeSpec",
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
    "formats",
    "from_aiter",
    "gated",
    "hookimpl",
    "join",
    "kernels",
    "linear",
    "load_tuning",
    "load_weight",
    "matmul",
    "moe",
    "nn",
    "plan",
    "plugin",
    "prepare",
    "prepare_aiter",
    "quantize",
    "register",
    "run",
    "save_weights",
    "stack",
    "to_aiter",
    "unregister",
]


def __getattr__(name: str) -> ModuleType:
    """The public packages that most programs never need are imported at their first use."""
    if name not in ("backends", "jit", "testing"):
        raise AttributeError(f"module 'gemmcore' has no attribute {name!r}")
    return importlib.import_module(f"gemmcore.{name}")


_released.publish(__name__, "gemmcore.formats", "gemmcore.plugin")
_released.install()
