"""The hot path: one key, one lookup, one allocation, one launch. All else happens on a miss."""

import logging
from collections.abc import Hashable
from typing import Any, cast

import torch
from torch.autograd.graph import increment_version

from gemmcore._base.caches import LOCK, Cache
from gemmcore._base.devices import allocator, is_one_of_several
from gemmcore._base.errors import SpecError
from gemmcore._base.overlap import check_disjoint, extent
from gemmcore._dispatch.building import build_best, launch_failed
from gemmcore._functions.elementwise import Bound
from gemmcore._problem.problem import MAX_ALIGNMENT
from gemmcore._selection.registry import kernel_named
from gemmcore._spec.geometry import measure, named_tensors
from gemmcore._spec.prepared import packed, unwrap
from gemmcore._spec.ready import Ready, as_ready
from gemmcore._spec.spec import GemmSpec
from gemmcore._spec.views import View, role_of
from gemmcore.formats._names import DTYPES
from gemmcore.formats._packing import Repacked
from gemmcore.formats._quantized import Quantized, each_tensor
from gemmcore.plugin._kernel import Launch


class Route:
    """All that is the same for every call with one key."""

    __slots__ = ("allocate", "device_index", "dtype", "extents", "final", "kernel", "launch", "problem")

    def __init__(self, spec: GemmSpec) -> None:
        geometry = measure(spec)
        self.problem = geometry.problem
        self.dtype = DTYPES[self.problem.out.format]
        self.allocate = allocator(spec.a.device, geometry.result_shape, self.dtype)
        self.device_index = spec.a.device.index if is_one_of_several(spec.a.device) else None
        self.extents = {name: extent(tensor) for name, tensor in named_tensors(spec).items()}
        self.kernel, self.launch, self.final = build_best(self.problem, spec.a.device, spec.kernel)
        if geometry.views or self.problem.prepared or self.problem.ready_rows:
            self.launch = _on_views(self.launch, geometry.views)
        if geometry.packs_a:
            self.launch = _with_a_packed(self.launch)
        _log(self.problem, spec.a.device, self.kernel.name)


_routes: Cache[Hashable, Route] = Cache()
_tokens: Cache[Hashable, Hashable] = Cache()
_logged: Cache[Hashable, None] = Cache()

LOGGER = logging.getLogger("gemmcore")


def _log(*run: object) -> None:
    """Specs with other strides or addresses have routes of their own, but share a problem."""
    if LOGGER.isEnabledFor(logging.INFO) and run not in _logged:
        _logged.put(run, None)
        LOGGER.info("%s on %s runs %s", *run)


def signature(tensor: Any) -> tuple[object, ...]:
    """Everything about an operand that a route depends on."""
    if isinstance(tensor, Quantized):
        scale = tensor._scale
        kind = (tensor.layout, tensor._rows, tensor._k) if type(tensor) is Repacked else tensor._scaling
        return signature(tensor._data), scale.shape, scale.stride(), kind
    if type(tensor) is Bound:
        return tensor.function, *map(signature, tensor.tensors)
    alignment = tensor.data_ptr() % MAX_ALIGNMENT
    return (
        type(tensor),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        alignment,
        tensor.is_neg(),
    )


def bound_key(spec: GemmSpec) -> tuple[object, ...]:
    """The part of the key that a plan fixes."""
    b = spec.b
    options = (
        spec.out_dtype,
        spec.acc_dtype,
        spec.quantize_a,
        spec.rounding,
        spec.split_k,
        spec.batch_invariant,
        spec.kernel,
        type(spec.kernel),
        spec.epilogue is not None and signature(spec.epilogue),
        None if spec.ready is None else _ready_key(spec.ready),
    )
    return type(b), signature(unwrap(b)), spec.bias is not None and signature(spec.bias), options


def _ready_key(given: object) -> tuple[object, ...]:
    flags, *numbers = as_ready(given)
    return signature(flags), *numbers, *map(type, numbers)


def bound_token(spec: GemmSpec) -> Hashable:
    """Stands for `bound_key`, and is quicker to hash. Plans with equal keys share it, and so their routes."""
    key = bound_key(spec)
    return _tokens.get(key) or _tokens.put(key, object())


def route_for(spec: GemmSpec, bound: Hashable = None) -> Route:
    try:
        key = bound or bound_key(spec), signature(spec.a), spec.out is not None and signature(spec.out)
        route = _routes.get(key)
    except (AttributeError, RuntimeError, TypeError):
        check_spec(spec)
        raise
    if route is None:
        with LOCK:
            route = Route(spec)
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
    out = spec.out
    if out is None:
        out = route.allocate()
    else:
        _check_overlap(spec, out, route.extents)
        increment_version(out)  # or autograd would not notice that a saved tensor has changed
    try:
        route.launch(spec, out)
    except Exception as error:
        with LOCK:
            _routes.clear()
            launch_failed(route.kernel, route.problem, out.device, spec.kernel, error)
        return execute(spec, bound)
    return out


def _check_overlap(spec: GemmSpec, out: torch.Tensor, extents: dict[str, int]) -> None:
    start = out.data_ptr()
    operands: Any = ("a", spec.a), ("b", unwrap(spec.b)), ("bias", spec.bias)
    if len(extents) > 3 + (spec.bias is not None) or "a" not in extents or "b" not in extents:
        operands = (each for each in named_tensors(spec).items() if each[0] != "out")
    for name, operand in operands:
        if operand is not None and -extents[name] < operand.data_ptr() - start < extents["out"]:
            check_disjoint(out, name, operand)


def _with_a_packed(launch: Launch) -> Launch:
    return lambda spec, out: launch(spec.replace(a=each_tensor(packed, spec.a)), out)


def _on_views(launch: Launch, views: dict[str, View]) -> Launch:
    changed, out_view = set(map(role_of, views)), views.get("out")

    def launch_on_views(spec: GemmSpec, out: torch.Tensor) -> None:
        a, b, bias, epilogue = operands = cast(Any, (spec.a, unwrap(spec.b), spec.bias, spec.epilogue))
        if changed:
            a, b, bias, epilogue = (
                _viewed(role, operand, views) if role in changed else operand
                for role, operand in zip(("a", "b", "bias", "epilogue"), operands, strict=True)
            )
        plain = GemmSpec(a, b, bias, epilogue=epilogue, ready=spec.ready and Ready(*spec.ready))
        launch(plain, out.as_strided(*out_view) if out_view else out)

    return launch_on_views


def _viewed(role: str, operand: Any, views: dict[str, View]) -> Any:
    def view(name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_strided(*views[name]) if name in views else tensor

    if isinstance(operand, Quantized):
        return operand._rebuilt(view(role, operand.data), view(f"{role}.scale", operand.scale))
    if isinstance(operand, Bound):
        return operand.function.bind(*(view(f"{role}.{i}", each) for i, each in enumerate(operand.tensors)))
    return view(role, operand)
