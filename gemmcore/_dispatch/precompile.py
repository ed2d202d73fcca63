"""Compiles what some problems need before they are run, on all cores."""

import os
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor

from gemmcore._dispatch.trial import small_problem
from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target
from gemmcore._selection import trust
from gemmcore.jit import ahead
from gemmcore.plugin._kernel import Kernel


def build_ahead(kernel: Kernel, problem: Problem, target: Target, checked: set[Hashable] | None) -> None:
    """Within `ahead.collecting`, note a problem's programs, and those of its first-use check.

    `checked` holds the checks that have been noted. With None there is no need of one.
    """
    kernel.build(problem, target)
    if checked is not None and (key := (kernel.name, trust.variant(kernel, problem, target))) not in checked:
        checked.add(key)
        kernel.build(small_problem(kernel, problem, target), target)


def started(jobs: ahead.Jobs) -> list[Future[object]]:
    """Starts the jobs. The compilers let go of Python's lock, so threads use every core."""
    pool = ThreadPoolExecutor(os.cpu_count())
    futures = [pool.submit(each) for each in jobs.values()]
    pool.shutdown(wait=False)
    return futures
