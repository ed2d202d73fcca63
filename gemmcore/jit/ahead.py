"""Compiling ahead of time: a `build` runs as usual, but its launchers only note what they would load."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar

Jobs = dict[Hashable, Callable[[], object]]
"""For each program, what puts it into the disk cache."""

jobs: ContextVar[Jobs | None] = ContextVar("jobs", default=None)
"""Unless it is None, a launcher adds to it, touches no device, and returns `no_launch`."""


def no_launch(*arguments: object) -> None:
    pass


@contextlib.contextmanager
def collecting() -> Iterator[Jobs]:
    found: Jobs = {}
    token = jobs.set(found)
    try:
        yield found
    finally:
        jobs.reset(token)
