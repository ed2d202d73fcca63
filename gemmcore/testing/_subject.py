"""A kernel under test on one device, and the check that every case ends in."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

import gemmcore
from gemmcore import Access, GemmSpec, Kernel, Operand, Problem, Support, Target, UnsupportedError
from gemmcore._devices import is_accelerator
from gemmcore._formats import DTYPES, Format, Formats
from gemmcore._guard import Unchecked
from gemmcore._registry import target_of
from gemmcore.testing._buffers import GUARD_BYTES, Snapshot
from gemmcore.testing._oracle import ConformanceError, check_result
from gemmcore.testing._specs import Data, make_spec


class Skipped(Exception):
    """A case cannot run here. It proves nothing."""


def cost(problem: Problem) -> int:
    """Roughly the time to make and check a problem, in elements: a multiply-add is far cheaper than one."""
    m, n, k = problem.m, problem.n, problem.k
    return math.prod(problem.batch) * (m * k + n * k + m * n + m * n * k // 64)


def plain(access: Access, name: Format, preferred: str = "packed") -> Operand:
    """The most ordinary operand that the access admits."""
    layouts = [layout for layout in access.layouts if layout != "vector" or preferred == "vector"]
    return Operand.model_validate(
        {"format": name, "layout": preferred if preferred in layouts else layouts[0]}
    )


def nearest_problem(support: Support, m: int, n: int, k: int, formats: Formats | None = None) -> Problem:
    """The admitted problem nearest to these sizes, with ordinary operands and no bias."""
    a, b, out = map(plain, (support.a, support.b, support.out), formats or support.formats[0])
    return Problem(m=support.m.nearest(m), n=support.n.nearest(n), k=support.k.nearest(k), a=a, b=b, out=out)


@dataclass(frozen=True)
class Subject:
    kernel: Kernel
    device: torch.device
    large: bool = False
    guard_bands: bool = True

    @cached_property
    def target(self) -> Target:
        return target_of(self.device)

    @property
    def support(self) -> Support:
        return self.kernel.support

    @property
    def budget(self) -> int:
        """The `cost` of the largest problem that a case picks of its own accord."""
        return 2**26 if is_accelerator(self.device) else 2**21

    def problem(self, m: int = 5, n: int = 37, k: int = 133, formats: Formats | None = None) -> Problem:
        """The nearest admitted problem, with a bias if the kernel takes one."""
        problem = nearest_problem(self.support, m, n, k, formats)
        bias = self.support.bias and plain(self.support.bias, problem.out.format, "vector")
        return problem.replace(bias=bias)

    def admits(self, problem: Problem) -> bool:
        return not self.support.refusals(problem, self.target)

    def spec(self, problem: Problem, data: Data = "integers", seed: int = 0) -> GemmSpec:
        """Pinned to the kernel, which therefore is the one that runs."""
        guard_bytes = GUARD_BYTES if self.guard_bands else 0
        spec = make_spec(problem, self.device, seed, data=data, guard_bytes=guard_bytes)
        return spec.replace(kernel=Unchecked(self.kernel.name))

    def check(self, spec: GemmSpec, *, exact: bool = True) -> torch.Tensor:
        """The kernel gets the spec right. Or it refuses, and the kernel that takes over gets it right."""
        snapshot = Snapshot(spec)
        if not self.admits(spec.problem):
            self.expect_error(UnsupportedError, spec)
            snapshot.check(out_written=False)
            spec = spec.replace(kernel=None)
        result = gemmcore.run(spec)
        snapshot.check()
        check_result(result, spec, exact=exact)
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

    def empty(self, name: Format, *shape: int) -> torch.Tensor:
        try:
            return torch.empty(shape, dtype=DTYPES[name], device=self.device)
        except RuntimeError as error:
            raise Skipped(f"not enough memory: {error}") from error


def with_operand(problem: Problem, role: str, **changes: Any) -> Problem:
    """The problem with one operand changed; a missing bias is added first."""
    operand = problem.operands.get(role) or Operand(format=problem.out.format, layout="vector")
    return problem.replace(**{role: operand.replace(**changes)})
