"""Finds plugins and calls their hooks, so that a broken one costs only its own kernels."""

import importlib
import importlib.metadata
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import pluggy
import torch

from gemmcore._base.caches import LOCK, Cache, clear_caches
from gemmcore._base.errors import GemmWarning, SpecError, forget_warnings, summarise, warn_once
from gemmcore._problem.problem import Problem
from gemmcore._problem.target import Target
from gemmcore.plugin import _hookspecs
from gemmcore.plugin._kernel import Kernel, Quantizer

T = TypeVar("T")

BUILT_IN = (
    "gemmcore.backends.pytorch",
    "gemmcore.backends.cuda",
    "gemmcore.backends.rocm",
    "gemmcore._selection.tuning",
)

_manager: pluggy.PluginManager | None = None
_load_failures: dict[str, str] = {}
_hook_failures: Cache[str, str] = Cache()
_kernels: Cache[None, dict[str, Kernel]] = Cache()
_targets: Cache[torch.device, Target] = Cache()
_quantizers: Cache[torch.device, Quantizer | None] = Cache()


def register(plugin: object) -> None:
    """Add a module or object with `@hookimpl` functions. Installed packages use an entry point instead."""
    with LOCK:
        manager = _plugins()
        if not manager.is_registered(plugin):
            try:
                _add(manager, plugin, None)
            except (ValueError, pluggy.PluginValidationError) as error:
                raise SpecError(f"{plugin!r} is not a valid plugin: {error}") from error
        clear_caches()


def unregister(plugin: object) -> None:
    """Remove a plugin, if it is registered."""
    with LOCK:
        if _plugins().is_registered(plugin):
            _plugins().unregister(plugin)
        clear_caches()


def kernels() -> dict[str, Kernel]:
    """Every registered kernel by name, highest priority first."""
    with LOCK:
        if None not in _kernels:
            found: dict[str, Kernel] = {}

            def collect(offered: Any) -> None:
                own: dict[str, Kernel] = {}
                for kernel in offered:
                    if _expect(Kernel, kernel).name in found | own:
                        raise SpecError(f"the kernel name {kernel.name} is taken")
                    own[kernel.name] = kernel
                found.update(own)

            # In order of registration, so that a name stays with whoever had it first.
            list(_call("gemmcore_kernels", collect, newest_first=False))
            _kernels.put(None, dict(sorted(found.items(), key=lambda item: (-item[1].priority, item[0]))))
        return dict(_kernels[None])


def kernel_named(name: str) -> Kernel:
    known = kernels()
    if not isinstance(name, str) or name not in known:
        raise SpecError(f"kernel is {name!r}; the registered kernels are {', '.join(known)}")
    return known[name]


def target_of(device: torch.device) -> Target:
    with LOCK:
        if device not in _targets:
            answers = _call("gemmcore_target", lambda answer: _expect(Target, answer), device=device)
            _targets.put(device, next(answers, Target(vendor=device.type, arch=device.type)))
        return _targets[device]


def quantizer_for(device: torch.device) -> Quantizer | None:
    with LOCK:
        if device not in _quantizers:
            _quantizers.put(device, quantizer_of(target_of(device)))
        return _quantizers[device]


def quantizer_of(target: Target) -> Quantizer | None:
    return next(_call("gemmcore_quantizer", lambda answer: answer, target=target), None)


def selected_by_plugin(problem: Problem, target: Target, candidates: list[Kernel]) -> Kernel | None:
    by_name = {kernel.name: kernel for kernel in candidates}

    def look_up(answer: Any) -> Kernel:
        name = answer.name if isinstance(answer, Kernel) else answer
        if name not in by_name:
            raise SpecError(f"it chose {name!r}, which is not a candidate for {problem}")
        return by_name[name]

    arguments = {"problem": problem, "target": target, "candidates": list(candidates)}
    return next(_call("gemmcore_select", look_up, newest_first=True, **arguments), None)


def plugin_status() -> dict[str, str | None]:
    """Every plugin's name, with what went wrong in it so far, if anything."""
    kernels()
    return {name: None for name, _ in _plugins().list_name_plugin()} | _load_failures | _hook_failures


def reset() -> None:
    """Return to the state at import."""
    global _manager
    with LOCK:
        _manager = None
        _load_failures.clear()
        clear_caches()
        forget_warnings()


def _plugins() -> pluggy.PluginManager:
    global _manager
    with LOCK:
        if _manager is None:
            _manager = pluggy.PluginManager("gemmcore")
            _manager.add_hookspecs(_hookspecs)
            for module in BUILT_IN:
                _add(_manager, importlib.import_module(module), module)
            for entry in importlib.metadata.entry_points(group="gemmcore"):
                try:
                    plugin = entry.load()
                    if not _manager.is_registered(plugin):
                        _add(_manager, plugin, entry.name)
                except Exception as error:
                    _load_failures[f"{entry.name} ({entry.value})"] = f"loading it failed: {summarise(error)}"
            clear_caches()  # a plugin may have called gemmcore while it was imported
            for name, failure in _load_failures.items():
                _warn(name, failure)
        return _manager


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


def _call(
    hook: str, accept: Callable[[Any], T], *, newest_first: bool = True, **arguments: Any
) -> Iterator[T]:
    """Each plugin's answer, through `accept`. pluggy's own loop would lose them all to one exception."""
    impls = getattr(_plugins().hook, hook).get_hookimpls()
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


def _expect(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise SpecError(f"it returned {value!r}, not a {kind.__name__}")
    return value


def _warn(plugin: str, failure: str) -> None:
    warn_once(
        f"plugin {plugin}",
        f"Passing over the gemmcore plugin {plugin}: {failure}. "
        "Update or uninstall it; `gemmcore doctor` lists the plugins.",
    )
