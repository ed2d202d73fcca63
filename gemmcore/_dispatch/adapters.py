"""What stands between a user's spec and a kernel's `launch`, which is promised plain matrices."""

from typing import Any

import torch

from gemmcore._spec.geometry import Geometry
from gemmcore._spec.operands import changed
from gemmcore._spec.prepared import contiguous_copy, unwrap
from gemmcore._spec.ready import Ready
from gemmcore._spec.spec import GemmSpec
from gemmcore._spec.views import View, role_of
from gemmcore.plugin._batches import folds_tokens
from gemmcore.plugin._kernel import Kernel, Launch

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def adapted(launch: Launch, kernel: Kernel, geometry: Geometry, spec: GemmSpec) -> Launch:
    """For every spec with this one's key. Each step is there only where it is needed."""
    problem = geometry.problem
    if not kernel.precompiles:  # one that does reaches the device only through our launchers
        launch = _without_autocast(launch)
    if problem.ready_rows or spec.quantize_a != problem.quantize_a:
        launch = _in_usual_spelling(launch, problem.quantize_a)
    if geometry.views and not _needs_no_views(launch, geometry, spec):
        launch = _on_views(launch, geometry.views)
    if geometry.copies:
        launch = _on_copies(launch, geometry.copies)
    if problem.moe and (problem.prepared or problem.moe.prepared):
        return _both_unprepared(launch)
    return _unprepared(launch) if problem.prepared else launch


def _needs_no_views(launch: Launch, geometry: Geometry, spec: GemmSpec) -> bool:
    """A launch may say that it takes contiguous tokens of [..., K], with their fresh result."""
    problem = geometry.problem
    return (
        folds_tokens(launch)
        and geometry.views.keys() <= {"a", "out"}
        and isinstance(spec.a, torch.Tensor)
        and spec.a.dim() > 2
        and spec.out is None
        and problem.a.layout == "packed"
        and not problem.batch
    )


def _without_autocast(launch: Launch) -> Launch:
    """A kernel that is written with torch's operations would otherwise round its operands."""

    def launch_exactly(spec: GemmSpec, out: torch.Tensor) -> object:
        if not _is_any_autocast_enabled():
            return launch(spec, out)
        with torch._C._DisableAutocast():
            return launch(spec, out)

    return launch_exactly


def _in_usual_spelling(launch: Launch, quantize_a: str | None) -> Launch:
    return lambda spec, out: launch(
        spec.replace(quantize_a=quantize_a, ready=spec.ready and Ready(*spec.ready)), out
    )


def _unprepared(launch: Launch) -> Launch:
    return lambda spec, out: launch(spec.replace(b=spec.b._matrix), out)


def _both_unprepared(launch: Launch) -> Launch:
    def launch_on_matrices(spec: Any, out: torch.Tensor) -> object:
        return launch(spec.replace(b=unwrap(spec.b), down=unwrap(spec.down)), out)

    return launch_on_matrices


def _on_views(launch: Launch, views: dict[str, View]) -> Launch:
    roles, out_view = set(map(role_of, views)) - {"out"}, views.get("out")

    def view(name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_strided(*views[name]) if name in views else tensor

    def launch_on_views(spec: GemmSpec, out: torch.Tensor) -> None:
        own = spec.replace()
        for role in roles:
            setattr(own, role, changed(role, getattr(spec, role), view))
        if out_view:
            out = out.as_strided(*out_view)
            own.out = None if spec.out is None else out
        launch(own, out)

    return launch_on_views


def _on_copies(launch: Launch, copies: frozenset[str]) -> Launch:
    def copy(name: str, tensor: torch.Tensor) -> torch.Tensor:
        return contiguous_copy(tensor) if name in copies else tensor

    def launch_on_copies(spec: GemmSpec, out: torch.Tensor) -> None:
        own: Any = spec.replace(
            **{role: changed(role, getattr(spec, role), copy) for role in map(role_of, copies)}
        )
        launch(own, own.out if "out" in copies else out)
        if "out" in copies:
            out.copy_(own.out)

    return launch_on_copies
