"""Bounded caches of what depends on the registered plugins. They hold no tensors."""

from typing import Any, TypeVar

from gemmcore._base.locks import fork_safe_lock

K = TypeVar("K")
V = TypeVar("V")

LOCK = fork_safe_lock()
"""Held while the plugins change and while a cache is filled, so that no stale entry gets in."""

CAPACITY = 4096

_all: list["Cache[Any, Any]"] = []


class Cache(dict[K, V]):
    """A dict, so that a hit costs one lookup and no lock. When it is full, the oldest entry goes."""

    def __init__(self) -> None:
        super().__init__()
        _all.append(self)

    def put(self, key: K, value: V) -> V:
        with LOCK:
            if len(self) >= CAPACITY:
                del self[next(iter(self))]
            self[key] = value
        return value


def clear_caches() -> None:
    with LOCK:
        for cache in _all:
            cache.clear()
