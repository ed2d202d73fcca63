"""Compiled kernels, and the outcomes of their first-use checks, on disk.

An entry is a SHA-256 of its key and contents, then the contents, and appears by an atomic rename. So
processes need no lock, a killed one leaves nothing that counts, and a damaged entry is a miss.
"""

import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

from gemmcore._base.errors import warn_once

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("GEMMCORE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111
    # Whoever has had to move CuPy's cache wants ours there too.
    parent = os.environ.get("CUPY_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(parent), "gemmcore")  # noqa: PTH111 (Path's raises for a user with no home)


def load(key: str) -> bytes | None:
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    digest, contents = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return contents if digest == _digest(key, contents) else None


def store(key: str, contents: bytes, *, quietly: bool = False) -> None:
    path = _path(key)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_digest(key, contents) + contents)
        partial.replace(path)
    except OSError as error:
        if not quietly:
            warn_once(
                "disk cache",
                f"gemmcore cannot write to its kernel cache ({error}), so every process will compile again. "
                "Set GEMMCORE_CACHE_DIR to a writable folder, or fill it with `gemmcore precompile`.",
            )


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """The entry, made and stored first if it is missing."""
    if (contents := load(key)) is None:
        store(key, contents := make())
    return contents


def _path(key: str) -> Path:
    return directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.v1"


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()
