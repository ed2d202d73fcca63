"""The first-use check: a config that nobody has run on this architecture must get a small problem right.

Trust goes by the compiler that made the code. A kernel's `check_available` names this machine's. Code that
another compiler left in the disk cache (see `jit.cache.Code`) is always checked, with an outcome of its own.
"""

import functools
import inspect
import os
import re
import sys
from collections.abc import Hashable
from pathlib import Path

import torch

from gemmcore._base.caches import Cache
from gemmcore._base.errors import CompileError, summarise
from gemmcore._base.version import __version__
from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target
from gemmcore.jit import ahead, cache
from gemmcore.plugin._kernel import VERIFIED_WORDS, Kernel

REFERENCE = "torch.matmul"
"""What the others are compared with."""

PASSED = ""

_outcomes: Cache[Hashable, str | None] = Cache()
_toolchains: Cache[str, object] = Cache()
_makers: Cache[Hashable, tuple[str, ...]] = Cache()
_revisions: Cache[str, str | None] = Cache()


class Unchecked(str):
    """A pinned kernel's name that asks for no check: the conformance suite wants to see the faults itself."""


def is_trusted(kernel: Kernel, target: Target, problem: Problem | None = None) -> bool:
    """Whether the kernel has run on this architecture, as this machine's compiler makes it."""
    runs = [claim for claim in kernel.verified if claim.arch == target.arch and claim.how == "hardware"]
    if kernel.name == REFERENCE or any(not claim.toolchain for claim in runs):
        return True
    same = any(_toolchain(kernel) in (None, claim.toolchain) for claim in runs)
    return same and not (problem and _other_compilers(kernel, problem, target))


def standing(kernel: Kernel, target: Target, problem: Problem | None = None) -> str:
    """How far the kernel has been verified on this architecture, in words."""
    claimed = {claim.how for claim in kernel.verified if claim.arch == target.arch}
    words = next((words for how, words in VERIFIED_WORDS.items() if how in claimed), "not verified here")
    if is_trusted(kernel, target, problem):
        return words
    compiler = " with another compiler" if "hardware" in claimed else ""
    return f"{words}{compiler}, so each config checks itself at first use"


def variant(kernel: Kernel, problem: Problem, target: Target) -> str:
    """What one check speaks for."""
    functions = ((name, fusion.expression) for name, fusion in problem.fusions.items())
    try:
        return repr((problem.formats, kernel.config and kernel.config(problem, target), *functions))
    except Exception as error:
        raise CompileError(f"choosing a config of {kernel.name} raised {summarise(error)}") from error


def outcome(kernel: Kernel, problem: Problem, target: Target) -> str | None:
    """PASSED, or what went wrong, or None if the check is still to come."""
    # Nobody has run the machine code of a user's own function.
    if kernel.name == REFERENCE or (not problem.fusions and is_trusted(kernel, target, problem)):
        return PASSED
    try:
        key = _key(kernel, problem, target)
    except CompileError:
        return None  # the check will meet that too, and report it
    if key not in _outcomes:
        stored = cache.load(disk_key) if (disk_key := _disk_key(kernel, key)) else None
        _outcomes.put(key, None if stored is None else stored.decode())
    return _outcomes[key]


def remember(kernel: Kernel, problem: Problem, target: Target, found: str, *, durable: bool = True) -> None:
    """Keeps the outcome of a check for this process, and if `durable` for later ones."""
    key = _key(kernel, problem, target)
    _outcomes.put(key, found)
    if durable and (disk_key := _disk_key(kernel, key)):
        cache.store(disk_key, found.encode(), quietly=True)  # a read-only cache only repeats the check


def _key(kernel: Kernel, problem: Problem, target: Target) -> Hashable:
    return kernel.name, variant(kernel, problem, target), target, _other_compilers(kernel, problem, target)


def _other_compilers(kernel: Kernel, problem: Problem, target: Target) -> tuple[str, ...]:
    """Those besides this machine's whose cached code the kernel would run for this problem."""
    own = str(_toolchain(kernel))
    family = own.partition(" ")[0]  # a version follows the compiler's name
    others = tuple(sorted(each for each in cache.compilers() - {own} if each.partition(" ")[0] == family))
    if not (others and kernel.precompiles):
        return others  # a kernel that cannot be built without a device may use any of them
    if (key := (kernel.name, problem, target)) not in _makers:
        with ahead.collecting() as jobs:
            try:
                kernel.build(problem, target)
            except Exception:
                return others  # the real build will meet that too, and report it
            makers = {job.maker() for job in jobs.values() if isinstance(job, cache.Code)}
        _makers.put(key, tuple(each for each in others if each in makers))
    return _makers[key]


def _disk_key(kernel: Kernel, key: Hashable) -> str | None:
    if kernel.name not in _revisions:
        _revisions.put(kernel.name, _revision(kernel))
    revision = _revisions[kernel.name]
    return revision and f"first use {key!r} {revision}"


def _toolchain(kernel: Kernel) -> object:
    """None if it is not known here."""
    if kernel.name not in _toolchains:
        try:
            _toolchains.put(kernel.name, kernel.check_available and kernel.check_available())
        except Exception:
            _toolchains.put(kernel.name, None)
    return _toolchains.get(kernel.name)


def _revision(kernel: Kernel) -> str | None:
    """Changes when the kernel's code may have. None if files do not tell, as for a closure or a notebook."""
    bound = functools.partial(kernel.build)  # a partial of a partial is flattened
    build = bound.func
    if not inspect.isfunction(build) or "<" in build.__qualname__:
        return None
    package = sys.modules.get(build.__module__.partition(".")[0])
    files = [Path(build.__code__.co_filename)]
    for root in getattr(package, "__path__", []):
        for folder, _, names in os.walk(root, followlinks=True):
            files += [Path(folder, name) for name in names if not folder.endswith("__pycache__")]
    try:
        stamps = sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    except OSError:
        return None
    versions = _toolchain(kernel), __version__, torch.__version__
    described = repr((build.__qualname__, bound.args, bound.keywords, versions, stamps))
    return re.sub(r" at 0x\w+", "", described)  # a function among the arguments moves with each process
