"""Compiling ahead of time: a `build` runs as usual, but its launchers only note what they would load."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar

from gemmcore.jit import cache

Jobs = dict[Hashable, Callable[[], object]]
"""For each program, what puts it into the disk cache."""

jobs: ContextVar[Jobs | None] = ContextVar("jobs", default=None)
"""Unless it is None, a launcher adds to it, touches no device, and returns `no_launch`."""


def no_launch(*arguments: object) -> None:
    """Stands for a launch that was only noted."""


@contextlib.contextmanager
def collecting() -> Iterator[Jobs]:
    """Collects the jobs of the launchers made within. Run afterwards, one that cannot store raises."""
    found: Jobs = {}
    token = jobs.set(found)
    try:
        yield found
    finally:
        jobs.reset(token)
    found.update({program: functools.partial(cache.filling, job) for program, job in found.items()})
