"""Finds plugins and calls their hooks, so that a broken one costs only its own answers.

Every layer asks its own questions through `answers`. The hooks and the built-in plugins belong to higher
layers, so they are named here and loaded at the first question.
"""

import functools
import importlib
import importlib.metadata
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import pluggy

from gemmcore._base.caches import LOCK, Cache, clear_caches
from gemmcore._base.errors import GemmWarning, SpecError, forget_warnings, summarise, warn_once

T = TypeVar("T")

HOOKS, BACKENDS, TUNING = "gemmcore.plugin._hookspecs", "gemmcore.backends", "gemmcore._selection.tuning"

hookspec = pluggy.HookspecMarker("gemmcore")
hookimpl = pluggy.HookimplMarker("gemmcore")
"""Marks a plugin's function as its answer to the hook of the same name."""


class _Source(NamedTuple):
    """A plugin that is yet to be loaded."""

    name: str
    label: str
    load: Callable[[], object]


_manager: pluggy.PluginManager | None = None
_pending: list[_Source] = []
_load_failures: dict[str, str] = {}
_hook_failures: Cache[str, str] = Cache()


def register(plugin: object) -> None:
    """Add a module or object with `@hookimpl` functions. Installed packages use an entry point instead."""
    with LOCK:
        manager = loaded()
        if not manager.is_registered(plugin):
            try:
                _add(manager, plugin, None)
            except (ValueError, pluggy.PluginValidationError) as error:
                raise SpecError(f"{plugin!r} is not a valid plugin: {error}") from error
        clear_caches()


def unregister(plugin: object) -> None:
    """Remove a plugin, if it is registered."""
    with LOCK:
        if loaded().is_registered(plugin):
            loaded().unregister(plugin)
        clear_caches()


def answers(
    hook: str,
    accept: Callable[[Any], T],
    *,
    newest_first: bool = True,
    taking: str | None = None,
    **arguments: Any,
) -> Iterator[T]:
    """Each plugin's answer, through `accept`. pluggy's own loop would lose them all to one exception.

    With `taking`, only those are asked whose function takes the argument of that name.
    """
    impls = [
        each for each in getattr(loaded().hook, hook).get_hookimpls() if taking in (None, *each.argnames)
    ]
    for impl in reversed(impls) if newest_first else impls:
        try:
            answer = impl.function(*(arguments[name] for name in impl.argnames))
            if answer is not None:
                yield accept(answer)
        except GemmWarning:  # which the user has made an error
            raise
        except Exception as error:
            _warn(
                impl.plugin_name, _hook_failures.put(impl.plugin_name, f"{hook} failed: {summarise(error)}")
            )


def collected(
    hook: str, kind: type[T], name_of: Callable[[T], str], taken: dict[str, T] | None = None
) -> dict[str, T]:
    """All that the plugins offer, by name. A name stays with whoever had it first."""
    found = dict(taken or {})

    def collect(offered: Any) -> None:
        own: dict[str, T] = {}
        for each in offered:
            if (name := name_of(expect(kind, each))) in found or name in own:
                raise SpecError(f"the {kind.__name__.lower()} name {name} is taken")
            own[name] = each
        found.update(own)

    list(answers(hook, collect, newest_first=False))
    return found


def expect(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise SpecError(f"it returned {value!r}, not a {kind.__name__}")
    return value


def status() -> dict[str, str | None]:
    """Every plugin's name, with what went wrong in it so far, if anything."""
    return {name: None for name, _ in loaded().list_name_plugin()} | _load_failures | _hook_failures


def reset() -> None:
    """Return to the state at import."""
    global _manager
    with LOCK:
        _manager = None
        _load_failures.clear()
        clear_caches()
        forget_warnings()


def built_in() -> list[str]:
    """The modules of the plugins that come with gemmcore."""
    backends = pkgutil.iter_modules(importlib.import_module(BACKENDS).__path__, f"{BACKENDS}.")
    return [*(each.name for each in backends if each.ispkg), TUNING]


def loaded() -> pluggy.PluginManager:
    """The manager, with every plugin that can be loaded now."""
    global _manager
    with LOCK:
        if _manager is None:
            manager = pluggy.PluginManager("gemmcore")
            manager.add_hookspecs(importlib.import_module(HOOKS))
            _pending[:] = _sources()
            _manager = manager
        if _pending:
            _load_pending(_manager)
        return _manager


def _sources() -> Iterator[_Source]:
    for name in built_in():
        yield _Source(name, name, functools.partial(importlib.import_module, name))
    for entry in importlib.metadata.entry_points(group="gemmcore"):
        yield _Source(entry.name, f"{entry.name} ({entry.value})", entry.load)


def _load_pending(manager: pluggy.PluginManager) -> None:
    """A module that calls gemmcore while it is imported has no hooks yet, and waits for the next question."""
    unfinished, failures = [], {}
    while _pending:
        source = _pending.pop(0)
        try:
            plugin = source.load()
            if getattr(getattr(plugin, "__spec__", None), "_initializing", False):
                unfinished.append(source)
            elif not manager.is_registered(plugin):
                _add(manager, plugin, source.name)
                clear_caches()
        except Exception as error:
            failures[source.label] = f"loading it failed: {summarise(error)}"
    _pending.extend(unfinished)
    _load_failures.update(failures)
    for label, failure in failures.items():
        _warn(label, failure)


def _add(manager: pluggy.PluginManager, plugin: object, name: str | None) -> None:
    anonymous = f"{type(plugin).__name__} at {id(plugin):#x}"
    taken = manager.get_plugin(getattr(plugin, "__name__", ""))
    try:
        manager.register(plugin, name or (anonymous if taken else getattr(plugin, "__name__", anonymous)))
        manager.check_pending()
        hooks = manager.get_hookcallers(plugin) or []
        if not hooks:
            raise ValueError("it has no function marked with @gemmcore.hookimpl")
        if any(impl.wrapper or impl.hookwrapper for hook in hooks for impl in hook.get_hookimpls()):
            raise ValueError("gemmcore's hooks cannot be wrapped")
    except Exception:
        if manager.is_registered(plugin):
            manager.unregister(plugin)
        raise


def _warn(plugin: str, failure: str) -> None:
    warn_once(
        f"plugin {plugin}",
        f"Passing over the gemmcore plugin {plugin}: {failure}. "
        "Update or uninstall it; `gemmcore doctor` lists the plugins.",
    )
