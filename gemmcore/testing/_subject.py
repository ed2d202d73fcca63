"""A kernel under test on one device, and the check that every case ends in."""

import math
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

import gemmcore
from gemmcore import GemmSpec, Kernel, Operand, Problem, Support, Target, UnsupportedError
from gemmcore._base.devices import is_accelerator
from gemmcore._dispatch import slow_paths
from gemmcore._problem.problem import repackings
from gemmcore._reference.buffers import GUARD_BYTES, Snapshot, poison
from gemmcore._reference.judging import ConformanceError, check_result
from gemmcore._reference.problems import nearest_problem, plain
from gemmcore._reference.specs import Data, make_spec
from gemmcore._selection.registry import target_of
from gemmcore._selection.trust import Unchecked
from gemmcore._spec.prepared import unwrap
from gemmcore._weights.prepare import prepare_as
from gemmcore.formats._quantized import Quantized
from gemmcore.formats._registry import FormatRow, named

MOST_PAIRS = 40


class Skipped(Exception):
    """A case cannot run here. It proves nothing."""


def cost(problem: Problem) -> int:
    """Roughly the time to make and check a problem, in elements: a multiply-add is far cheaper than one."""
    m, n, k = problem.m, problem.n, problem.k
    if problem.moe:
        return sum(map(cost, problem.stages))
    results = m * max(n, 64)  # a kernel works on whole tiles, and a simulator feels that
    return math.prod(problem.batch) * (m * k + (problem.groups or 1) * n * k + results + m * n * k // 64)


def spread(rows: Sequence[FormatRow]) -> list[FormatRow]:
    """The rows; or, for a kernel that takes nearly any pair of operands, those of the pairs that users meet.

    These are each format with itself, with bf16 on either side, and with the next in the list.
    """
    pairs = {row[:2] for row in rows}
    if len(pairs) <= MOST_PAIRS:
        return list(rows)
    names = list(dict.fromkeys(row[1] for row in rows))
    kept = set(zip(names[1:], names, strict=False))
    return [row for row in rows if row[0] == row[1] or "bf16" in row[:2] or row[:2] in kept]


@dataclass(frozen=True)
class Subject:
    kernel: Kernel
    device: torch.device
    large: bool = False
    guard_bands: bool = True
    computed: threading.Event = field(default_factory=threading.Event, init=False)
    """Set once the kernel itself has computed a result. A case in which it never does has not passed."""

    @cached_property
    def target(self) -> Target:
        return target_of(self.device)

    @property
    def support(self) -> Support:
        return self.kernel.support

    @cached_property
    def rows(self) -> list[FormatRow]:
        """The rows of formats on which to run a case that is costly."""
        return spread(self.support.formats)

    @property
    def budget(self) -> int:
        """The `cost` of the largest problem that a case picks of its own accord."""
        return 2**26 if is_accelerator(self.device) else 2**21

    def problem(self, m: int = 5, n: int = 37, k: int = 133, formats: FormatRow | None = None) -> Problem:
        """The nearest admitted problem, with a bias if the kernel takes one."""
        problem = nearest_problem(self.support, m, n, k, formats)
        bias = self.support.bias and plain(self.support.bias, problem.out.format, "vector")
        return problem.replace(bias=bias)

    def admits(self, problem: Problem) -> bool:
        return not self.support.refusals(problem, self.target)

    def spec(self, problem: Problem, data: Data = "integers", seed: int = 0) -> GemmSpec:
        """Pinned to the kernel, which therefore is the one that runs."""
        guard_bytes = GUARD_BYTES if self.guard_bands else 0
        problem = problem if problem.n * problem.k else unpacked(problem)  # `prepare` packs no empty weight
        spec = make_spec(problem, self.device, seed, data=data, guard_bytes=guard_bytes)
        return spec.replace(kernel=Unchecked(self.kernel.name), out_dtype=named(problem.out.format).dtype)

    def check(self, spec: GemmSpec, *, exact: bool = True) -> torch.Tensor:
        """The kernel gets the spec right. Or it refuses, and the kernel that takes over gets it right.

        The weight is tried in each repacked layout of the kernel's too.
        """
        b, in_place = (
            unwrap(spec.b),
            spec.epilogue and any(each is spec.out for each in spec.epilogue.tensors),
        )
        if in_place:
            before = spec.replace(epilogue=spec.epilogue and spec.epilogue.map(torch.clone))
            self.judge(result := self._guarded(spec), before, exact=exact)
            return result
        if type(b) in (Quantized, torch.Tensor) and b.shape.numel():
            for layout in repackings(spec.problem.b, self.support.b.layouts):
                self.judge(self._guarded(repacked(spec, layout)), spec, exact=exact)
                if spec.out is not None:
                    poison(spec.out, "out")
        result = self._guarded(spec)
        self.judge(result, spec, exact=exact)
        return result

    def judge(self, result: torch.Tensor, spec: GemmSpec, *, exact: bool = True) -> None:
        """`check_result`, with the allowances of the kernel that ran: this one, unless it refuses."""
        ran = spec if self.admits(spec.problem) else spec.replace(kernel=None)
        check_result(result, ran, exact=exact)

    def _guarded(self, spec: GemmSpec) -> torch.Tensor:
        snapshot = Snapshot(spec)
        if not self.admits(spec.problem):
            self.expect_error(UnsupportedError, spec)
            snapshot.check(out_written=False)
            spec = spec.replace(kernel=None)
        result = self.run(spec) if spec.kernel else _run_unwarned(spec)
        snapshot.check()
        return result

    def run(self, spec: GemmSpec) -> torch.Tensor:
        """`gemmcore.run`, noting whether the kernel under test did the work."""
        result = gemmcore.run(spec)
        if spec.kernel == self.kernel.name and result.numel():
            self.computed.set()
        return result

    def check_problem(self, problem: Problem, budgets: int = 16) -> None:
        if cost(problem) > (2**34 if self.large else budgets * self.budget):
            raise Skipped("too large" if self.large else "large, and large cases were not asked for")
        self.check(self.spec(problem), exact=True)

    def expect_error(self, error: type[Exception], spec: GemmSpec) -> None:
        try:
            gemmcore.run(spec)
        except error:
            return
        raise ConformanceError(f"expected {error.__name__} for {spec}")

    def empty(self, name: str, *shape: int) -> torch.Tensor:
        try:
            return torch.empty(shape, dtype=named(name).dtype, device=self.device)
        except RuntimeError as error:
            raise Skipped(f"not enough memory: {error}") from error


def _run_unwarned(spec: GemmSpec) -> torch.Tensor:
    """The suite poses problems that only the torch backend takes, on purpose."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", slow_paths.OPENING)
        return gemmcore.run(spec)


def repacked(spec: Any, layout: str) -> Any:
    """The spec with `b` in that packing, and a MoE layer's `down` too if it can have it."""
    roles = zip(("b", "down"), spec.problem.stages, strict=False)
    able = (role for role, stage in roles if repackings(stage.b, [layout]))
    return spec.replace(**{role: prepare_as(unwrap(getattr(spec, role)), layout) for role in able})


def unpacked(problem: Problem) -> Problem:
    """For a case that works on a plain weight, which `Subject.check` then packs."""
    return (
        problem.replace(prepared=False, b=problem.b.replace(layout="packed"))
        if problem.b.is_repacked
        else problem
    )


def with_operand(problem: Problem, role: str, **changes: Any) -> Problem:
    """The problem with one operand changed; a missing bias is added first."""
    operand = problem.operands.get(role) or Operand(format=problem.out.format, layout="vector")
    return problem.replace(**{role: operand.replace(**changes)})
