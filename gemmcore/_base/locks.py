"""Locks that survive a fork."""

import os
import threading
from typing import Any

FORK_PATIENCE_S = 5
"""How long a fork waits for another thread to finish what it is doing under a lock, such as compiling."""


def fork_safe_lock() -> "threading.RLock":
    """A re-entrant lock that a forked child can take, even if another thread of its parent held it."""
    lock: Any = threading.RLock()
    forking = threading.local()

    def before() -> None:
        forking.has_lock = lock.acquire(timeout=FORK_PATIENCE_S)

    def in_parent() -> None:
        if forking.has_lock:
            lock.release()

    def in_child() -> None:
        lock.release() if forking.has_lock else lock._at_fork_reinit()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)
    return lock  # type: ignore[no-any-return]
