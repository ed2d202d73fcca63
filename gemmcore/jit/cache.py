"""The disk cache of compiled kernels, and of the outcomes of their first-use checks.

An entry is a SHA-256 of its key and contents, then the contents, and appears by an atomic rename. So
processes need no lock, a killed one leaves nothing that counts, and a damaged entry is a miss. Its file is
`<SHA-256 of the key>.v1`, or for `Code` `<SHA-256 of the key>.<compiler>.v1`.
"""

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote_plus, unquote_plus

from gemmcore._base.errors import warn_once

_DIGEST_BYTES = hashlib.sha256().digest_size
_SUFFIX = ".v1"

_must_store: ContextVar[bool] = ContextVar("must_store", default=False)


def directory() -> Path:
    """The cache's folder: GEMMCORE_CACHE_DIR, or `gemmcore` in the user's cache."""
    if chosen := os.environ.get("GEMMCORE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111
    # Whoever has had to move CuPy's cache wants ours there too.
    parent = os.environ.get("CUPY_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(parent), "gemmcore")  # noqa: PTH111 (Path's raises for a user with no home)


def load(key: str, *, compiler: str = "") -> bytes | None:
    """The contents of an entry, or None if it is missing or damaged."""
    try:
        entry = _path(key, compiler).read_bytes()
    except OSError:
        return None
    digest, contents = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return contents if digest == _digest(compiler + key, contents) else None


def store(key: str, contents: bytes, *, compiler: str = "", quietly: bool = False) -> None:
    """Writes an entry. If that fails it warns once, unless `quietly`; within `filling` it raises."""
    path = _path(key, compiler)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_digest(compiler + key, contents) + contents)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if _must_store.get():
            raise
        if not quietly:
            warn_once(
                "disk cache",
                f"gemmcore cannot write to its kernel cache ({error}), so every process will compile again. "
                "Set GEMMCORE_CACHE_DIR to a writable folder, or fill it with `gemmcore precompile`.",
            )


def fetch(key: str, make: Callable[[], bytes], *, compiler: str = "") -> bytes:
    """The contents of an entry, which is made and stored first if it is missing."""
    if (contents := load(key, compiler=compiler)) is None:
        store(key, contents := make(), compiler=compiler)
    return contents


def filling(job: Callable[[], object]) -> object:
    """Runs a job whose purpose is to fill the cache: an entry that cannot be stored raises `OSError`."""
    token = _must_store.set(True)
    try:
        return job()
    finally:
        _must_store.reset(token)


@dataclass(frozen=True)
class Code:
    """Machine code that each compiler has an entry of its own for, though any one of them will serve.

    So a cache can be filled on one machine and used on another. A launcher offers this as its job to
    `ahead`, from which gemmcore learns whose code will run: another compiler's must pass the first-use check.
    """

    key: str = field(repr=False)
    """All that decides the code but the compiler: the source, the options and the architecture."""
    compiler: str
    """This machine's compiler, as the kernel's `check_available` returns it."""
    compile: Callable[[], bytes] = field(compare=False)

    def __call__(self) -> bytes:
        """The code of this machine's compiler, which is made and stored first if it is missing."""
        return fetch(self.key, self.compile, compiler=self.compiler)

    def recompile(self) -> bytes:
        """The code of this machine's compiler, made anew and stored."""
        store(self.key, contents := self.compile(), compiler=self.compiler)
        return contents

    def maker(self) -> str:
        """The compiler whose code this process gets: this machine's, unless only another has an entry."""
        others = compilers() - {self.compiler}
        return _maker(directory(), self.key, self.compiler, others) if others else self.compiler

    def cached(self) -> bytes | None:
        """The maker's code, if it is in the cache."""
        return load(self.key, compiler=self.maker())


def compilers() -> frozenset[str]:
    """The compilers that had `Code` in the cache when this process first looked."""
    return _compilers(directory())


# These two are remembered, so that no entry which appears later is run unchecked.
@functools.cache
def _compilers(folder: Path) -> frozenset[str]:
    try:
        stems = [path.stem for path in folder.iterdir() if path.suffix == _SUFFIX]
    except OSError:
        return frozenset()
    return frozenset(unquote_plus(stem.partition(".")[2]) for stem in stems if "." in stem)


@functools.cache
def _maker(folder: Path, key: str, own: str, others: frozenset[str]) -> str:
    return next((each for each in (own, *sorted(others)) if load(key, compiler=each) is not None), own)


def _path(key: str, compiler: str) -> Path:
    tag = compiler and f".{quote_plus(compiler)}"
    return directory() / f"{hashlib.sha256(key.encode()).hexdigest()}{tag}{_SUFFIX}"


def _digest(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()
