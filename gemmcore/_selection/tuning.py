"""Tuning files, and the built-in plugin that applies one."""

import json
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat

from gemmcore._base.caches import LOCK, Cache, clear_caches
from gemmcore._base.devices import device_name, present_devices
from gemmcore._base.errors import SpecError, summarise, warn_once
from gemmcore._base.files import read_json, real_path, write_texts
from gemmcore._base.frozen import Frozen
from gemmcore._base.plugins import hookimpl
from gemmcore._base.validation import validated
from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target
from gemmcore._selection.registry import target_of
from gemmcore.plugin._kernel import Kernel

SETTING = "GEMMCORE_TUNING"


class Entry(Frozen):
    """The fastest kernel for one problem."""

    problem: Problem
    kernel: str
    times_us: dict[str, PositiveFloat]
    """The time of every kernel that took the problem."""


class Tuning(Frozen):
    """A tuning file: what autotuning found on one GPU."""

    version: Literal[1]
    """The version of this JSON format."""
    device: str
    target: Target
    software: dict[str, str]
    entries: tuple[Entry, ...]

    def suits_this_machine(self) -> bool:
        return any(
            (device_name(each), target_of(each)) == (self.device, self.target) for each in present_devices()
        )


def read_tuning(path: Path) -> Tuning:
    return _read(path)[0]


def check_extendable(path: Path, like: Tuning) -> None:
    """Raise `SpecError` unless the file is missing, empty, or a tuning file of the same GPU."""
    _earlier(path, like)


def extend_tuning(path: Path, tuning: Tuning) -> None:
    """Add these entries to a file, in place of those for the same layer and M. All else in it stays.

    The file is read again under a lock, so that processes which tune at once keep each other's entries.
    """
    from filelock import FileLock

    real = real_path(path)
    with FileLock(real.with_name(f".{real.name}.lock")):
        earlier, fields = _earlier(path, tuning)
        new = tuning.model_dump(mode="json")
        pairs = zip((*earlier, *tuning.entries), (*fields.get("entries", ()), *new["entries"]), strict=True)
        merged = {(layer_of(entry.problem) or entry.problem, entry.problem.m): raw for entry, raw in pairs}
        text = json.dumps(fields | new | {"entries": list(merged.values())}, indent=1)
        write_texts({path: text + "\n"})


def _read(path: Path) -> tuple[Tuning, dict[str, Any]]:
    """The file, and its JSON with any keys that its user has added."""
    with path.expanduser().open("rb") as file:
        fields = read_json(file)
    prefix = f"{path} is not a tuning file of this gemmcore: "
    return validated(Tuning, fields, prefix, extra="ignore"), fields


def _earlier(path: Path, like: Tuning) -> tuple[tuple[Entry, ...], dict[str, Any]]:
    if not path.exists() or not path.stat().st_size:
        return (), {}
    found, fields = _read(path)
    if (found.device, found.target) != (like.device, like.target):
        raise SpecError(f"{path} is for {found.device}, and this is {like.device}")
    return found.entries, fields


def layer_of(problem: Problem) -> Hashable:
    """What an entry speaks for, at M near its own. None where a call is more than a layer's GEMM."""
    is_fused = problem.fused_a or problem.fused_b or (problem.epilogue and not (problem.gated or problem.moe))
    if problem.batch or is_fused or problem.ready_rows or problem.split_k or problem.batch_invariant:
        return None
    experts = problem.groups, problem.moe and (problem.moe.top_k, problem.moe.down)
    return (
        problem.n,
        problem.k,
        problem.a,
        problem.b,
        problem.quantize_a,
        problem.a_scale,
        problem.gated,
        experts,
    )


class Table:
    """A plugin that chooses kernels by a tuning file."""

    def __init__(self, tuning: Tuning) -> None:
        self._target = tuning.target
        self._entries: dict[Hashable, list[Entry]] = {}
        for entry in sorted(tuning.entries, key=lambda entry: entry.problem.m):
            self._entries.setdefault(layer_of(entry.problem), []).append(entry)
        self._entries.pop(None, None)

    @hookimpl
    def gemmcore_select(self, problem: Problem, target: Target, candidates: list[Kernel]) -> str | None:
        """An entry covers M from over half of its own. A kernel that it has not timed keeps its priority."""
        entries = self._entries.get(layer_of(problem), []) if target == self._target else []
        entry = next((each for each in entries if problem.m <= each.problem.m < 2 * problem.m), None)
        if entry is None or candidates[0].name not in entry.times_us:
            return None
        return entry.kernel if any(each.name == entry.kernel for each in candidates) else None


_chosen: str | None = None
_table: Cache[None, Table | None] = Cache()


def load_tuning(path: str | os.PathLike[str] | None) -> None:
    """Apply a file of `gemmcore tune`, in place of the one that GEMMCORE_TUNING names. None undoes that.

    One that is damaged, or from another GPU, is ignored with a warning.
    """
    global _chosen
    with LOCK:
        _chosen = None if path is None else os.fspath(path)
        clear_caches()
        _current()


def path_in_use() -> str | None:
    return _chosen or os.environ.get(SETTING) or None


def usable(path: str) -> Tuning | str:
    """The tuning file if it suits this machine, or else the reason why it does not."""
    try:
        tuning = read_tuning(Path(path))
    except (OSError, SpecError) as error:
        return summarise(error)
    return (
        tuning if tuning.suits_this_machine() else f"{path} is for {tuning.device}, which this machine lacks"
    )


def _current() -> Table | None:
    if None not in _table:
        found = usable(path) if (path := path_in_use()) else None
        _table.put(None, Table(found) if isinstance(found, Tuning) else None)
        if isinstance(found, str):
            warn_once(
                f"tuning {found}", f"gemmcore is ignoring its tuning file: {found}. Run `gemmcore tune` here."
            )
    return _table[None]


@hookimpl
def gemmcore_select(problem: Problem, target: Target, candidates: list[Kernel]) -> str | None:
    table = _current()
    return table.gemmcore_select(problem, target, candidates) if table else None
