"""The hot path: one key, one lookup, one allocation, one launch. All else happens on a miss."""

import logging
from collections.abc import Hashable
from typing import Any

import torch
from torch.autograd.graph import increment_version

from gemmcore._base.caches import LOCK, Cache
from gemmcore._base.devices import allocator, is_accelerator, is_one_of_several
from gemmcore._base.errors import LaunchRefused, SpecError
from gemmcore._base.overlap import check_disjoint, extent
from gemmcore._base.validation import check_storage
from gemmcore._dispatch.adapters import adapted
from gemmcore._dispatch.building import build_best, launch_failed, may_fall_back
from gemmcore._dispatch.keys import bound_key, signature
from gemmcore._dispatch.slow_paths import warn_if_slow
from gemmcore._selection.registry import kernel_named
from gemmcore._spec.geometry import measure
from gemmcore._spec.operands import named_tensors
from gemmcore._spec.prepared import unwrap
from gemmcore._spec.spec import GemmSpec
from gemmcore.formats._registry import named

LOGGER = logging.getLogger("gemmcore")


class Route:
    """All that is the same for every call with one key."""

    __slots__ = (
        "allocate",
        "checks_storage",
        "device_index",
        "dtype",
        "extents",
        "final",
        "kernel",
        "launch",
        "problem",
        "refusals",
        "substitute",
    )

    def __init__(self, spec: GemmSpec, refusals: dict[str, str]) -> None:
        """`refusals` names the kernels whose launches the context has refused, with the reasons."""
        geometry, device = measure(spec), spec.a.device
        self.problem, self.refusals = geometry.problem, refusals
        self.dtype = named(self.problem.out.format).dtype
        self.allocate = allocator(device, geometry.result_shape, self.dtype)
        self.device_index = device.index if is_one_of_several(device) else None
        self.checks_storage = not is_accelerator(device)  # a GPU's calls can only afford to see it freed
        self.extents = {name: extent(tensor) for name, tensor in named_tensors(spec).items()}
        self.kernel, launch, self.final = build_best(self.problem, device, spec.kernel, refusals)
        self.launch = adapted(launch, self.kernel, geometry, spec)
        self.substitute: Route | None = None
        _log(self.problem, device, self.kernel.name)
        if spec.kernel is None:
            warn_if_slow(self.problem, device, self.kernel)


_routes: Cache[Hashable, Route] = Cache()
_logged: Cache[Hashable, None] = Cache()


def _log(*run: object) -> None:
    """Specs with other strides or addresses have routes of their own, but share a problem."""
    if LOGGER.isEnabledFor(logging.INFO) and run not in _logged:
        _logged.put(run, None)
        LOGGER.info("%s on %s runs %s", *run)


def route_for(spec: GemmSpec, bound: Hashable = None) -> Route:
    try:
        key = bound or bound_key(spec), signature(spec.a), spec.out is not None and signature(spec.out)
        route = _routes.get(key)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        check_spec(spec)
        raise
    if route is None:
        with LOCK:
            route = Route(spec, {})
            if route.final:
                _routes.put(key, route)
    return route


def check_spec(spec: GemmSpec) -> None:
    """Raise the `SpecError` that explains why a spec could not even be looked at."""
    if not isinstance(spec, GemmSpec):
        raise SpecError(f"spec is a {type(spec).__name__}; it must be a GemmSpec")
    measure(spec)
    if spec.kernel is not None:
        kernel_named(spec.kernel)


def execute(spec: GemmSpec, bound: Hashable = None) -> torch.Tensor:
    route = route_for(spec, bound)
    if route.device_index is not None and route.device_index != torch.accelerator.current_device_index():
        with torch.accelerator.device_index(route.device_index):
            return execute(spec, bound)
    if route.checks_storage:
        for name, tensor in named_tensors(spec).items():
            check_storage(name, tensor)
    out = spec.out
    if out is None:
        out = route.allocate()
    else:
        _check_overlap(spec, out, route.extents)
        increment_version(out)  # or autograd would not notice that a saved tensor has changed
    while True:
        try:
            route.launch(spec, out)
            return out
        except LaunchRefused as refusal:
            route = _substitute(route, spec, refusal)
        except Exception as error:
            with LOCK:
                _routes.clear()
                launch_failed(route.kernel, route.problem, spec, error)
            return execute(spec, bound)


def _substitute(route: Route, spec: GemmSpec, refusal: LaunchRefused) -> Route:
    """For this call only: the next one may be made in a context that has room."""
    if not may_fall_back(route.problem, spec.kernel):
        raise refusal
    if route.substitute is None or not route.substitute.final:
        route.substitute = Route(spec, route.refusals | {route.kernel.name: str(refusal)})
    return route.substitute


def _check_overlap(spec: GemmSpec, out: torch.Tensor, extents: dict[str, int]) -> None:
    start = out.data_ptr()
    operands: Any = ("a", spec.a), ("b", unwrap(spec.b)), ("bias", spec.bias)
    if len(extents) > 3 + (spec.bias is not None) or "a" not in extents or "b" not in extents:
        operands = (each for each in named_tensors(spec).items() if each[0] != "out")
    for name, operand in operands:
        if operand is not None and -extents[name] < operand.data_ptr() - start < extents["out"]:
            check_disjoint(out, name, operand)
