"""Keeps pickles opening when modules move.

A pickle records each class and function by `__module__` and name. `publish` makes that the public module,
which never moves. Release 0.1.0 recorded private modules, so `install` answers for those.
"""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

# For each module that has the names today: the modules that pickles may record, and their names.
RECORDED = {
    "gemmcore": {
        "gemmcore._aiter": "from_aiter prepare_aiter to_aiter",
        "gemmcore._calls": "Plan linear matmul plan run",
        "gemmcore._checkpoints": "load_weight save_weights",
        "gemmcore._elementwise": "Bound Elementwise elementwise",
        "gemmcore._errors": "BackendUnavailableError CompileError GemmError GemmWarning LaunchError "
        "SpecError UnsupportedError",
        "gemmcore._explain": "explain",
        "gemmcore._explanation": "Explanation",
        "gemmcore._kernel": "Kernel Verified",
        "gemmcore._prepared": "Prepared prepare",
        "gemmcore._problem": "Operand Problem",
        "gemmcore._quantize": "dequantize quantize",
        "gemmcore._quantized": "Quantized",
        "gemmcore._ready": "Ready",
        "gemmcore._registry": "kernels register unregister",
        "gemmcore._spec": "GemmSpec",
        "gemmcore._support": "Access Dim Support",
        "gemmcore._target": "Target",
        "gemmcore._tuning": "load_tuning",
    },
    "gemmcore._functions.expression": {"gemmcore._expression": "Expression Step"},
    "gemmcore._problem.problem": {"gemmcore._problem": "Fusion"},
    "gemmcore.nn": {
        "gemmcore.nn._convert": "convert",
        "gemmcore.nn._linear": "Linear",
        "gemmcore.nn._weight": "QuantizedWeight",
    },
    "gemmcore.testing": {
        "gemmcore.testing._oracle": "ConformanceError check_result error_bound oracle",
        "gemmcore.testing._problems": "configs",
        "gemmcore.testing._simulation": "SimulatedLaunch Simulation Traffic simulate",
        "gemmcore.testing._specs": "make_spec",
        "gemmcore.testing._suite": "Case Outcome check_kernel conformance_cases",
    },
    "gemmcore.backends.rocm": {
        "gemmcore.backends.rocm.launch": "check_available launcher",
        "gemmcore.backends.rocm.program": "Program",
    },
}
HOMES = {
    (recorded, name): home
    for home, modules in RECORDED.items()
    for recorded, names in modules.items()
    for name in names.split()
}
RECORDED_MODULES = frozenset(recorded for recorded, _ in HOMES)


def publish(*packages: str) -> None:
    """Make each public package the `__module__` of those classes and functions in it that have no other."""
    for package in packages:
        namespace = vars(sys.modules[package])
        for name in namespace.get("__all__", ()):
            value: Any = namespace.get(name)
            is_named = (inspect.isclass(value) or inspect.isfunction(value)) and value.__qualname__ == name
            if is_named and _is_ours_to_publish(value.__module__, package):
                if inspect.isclass(value):
                    _evaluate_annotations(value)
                value.__module__ = package
    for recorded in RECORDED_MODULES & sys.modules.keys():
        _forward(sys.modules[recorded])


def install() -> None:
    """Answer for the recorded paths, both to `import` and to `torch.load(weights_only=True)`."""
    sys.meta_path.append(_Finder())  # last, so that it hides no module that exists
    torch.serialization.add_safe_globals([_SafeAlias(*path) for path in HOMES])


def _is_ours_to_publish(module: str, package: str) -> bool:
    return module.startswith(f"{package}.") or (module.startswith("gemmcore.") and "._" in module)


def _evaluate_annotations(cls: type) -> None:
    """`typing.get_type_hints` looks names up in a class's `__module__`, which is about to change."""
    with contextlib.suppress(NameError):
        if any(isinstance(each, str) for each in inspect.get_annotations(cls).values()):
            cls.__annotations__ = inspect.get_annotations(cls, eval_str=True)


def _moved(recorded: str, name: str) -> Any:
    if (recorded, name) not in HOMES:
        raise AttributeError(f"module {recorded!r} has no attribute {name!r}")
    return getattr(importlib.import_module(HOMES[recorded, name]), name)


def _forward(module: ModuleType) -> None:
    vars(module).setdefault("__getattr__", functools.partial(_moved, module.__name__))


class _Finder(MetaPathFinder, Loader):
    """Makes a recorded module that no longer exists, when a pickle asks for it."""

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in RECORDED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        _forward(module)


class _SafeAlias(tuple[Any, str]):
    """A (global, path) pair of torch's allow-list, which counts only while the user allows that global.

    torch matches a file's globals by path, so `add_safe_globals([Quantized])` alone would miss the recorded
    one, and a plain pair would allow our classes for everybody. torch unpacks each pair at each look-up.
    Read in any other way, this one allows `torch.Size`, as torch does anyway.
    """

    def __new__(cls, recorded: str, name: str) -> "_SafeAlias":
        return super().__new__(cls, (torch.Size, f"{recorded} {name}"))

    def __getnewargs__(self) -> tuple[str, ...]:
        return tuple(self[1].split())

    def __iter__(self) -> Iterator[Any]:
        recorded, name = self[1].split()
        value = getattr(sys.modules.get(HOMES[recorded, name]), name, None)
        is_allowed = value in torch.serialization.get_safe_globals()
        return iter((value, f"{recorded}.{name}")) if is_allowed else super().__iter__()
