"""Finds clang and its linker, and runs them."""

import functools
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmcore import BackendUnavailableError, CompileError

SETTING = "GEMMCORE_CLANG"
ADVICE = f"Run `pip install ziglang==0.17.0`, or install gemmcore with its rocm extra, or set {SETTING}."
TIMEOUT_S = 300


@dataclass(frozen=True)
class Toolchain:
    clang: tuple[str, ...]
    linker: tuple[str, ...]
    version: str

    def compile(self, options: Sequence[str], source: bytes, what: str) -> bytes:
        return _run([*self.clang, *options], [source], what)

    def link(self, options: Sequence[str], objects: Sequence[bytes], what: str) -> bytes:
        return _run([*self.linker, "-shared", *options], objects, what)


def find() -> Toolchain:
    """The clang that the setting names, or else the pinned one, whose output the tests have inspected."""
    return _named(name) if (name := os.environ.get(SETTING)) else _pinned()


@functools.cache
def _pinned() -> Toolchain:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise BackendUnavailableError(f"The compiler for AMD GPUs is not installed. {ADVICE}")
    zig = str(Path(package.origin).with_name("zig"))
    return Toolchain((zig, "clang"), (zig, "ld.lld"), f"ziglang {importlib.metadata.version('ziglang')}")


@functools.cache
def _named(name: str) -> Toolchain:
    clang = os.path.expanduser(name)  # noqa: PTH111 (a bare name is to be looked up on PATH)
    try:
        version, linker = (
            subprocess.check_output([clang, option], text=True, timeout=TIMEOUT_S).partition("\n")[0]
            for option in ("--version", "-print-prog-name=ld.lld")
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise BackendUnavailableError(
            f"{SETTING} is {name!r}, which does not run as clang: {error}"
        ) from None
    if not shutil.which(linker):
        raise BackendUnavailableError(f"{SETTING} is {name!r}, which finds no ld.lld. Install LLD beside it.")
    return Toolchain((clang,), (linker,), version)


def _run(command: list[str], inputs: Sequence[bytes], what: str) -> bytes:
    """Each run has a folder of its own, so processes share nothing but the cache's finished entries."""
    with tempfile.TemporaryDirectory(prefix="gemmcore-") as folder:
        paths = [Path(folder, f"input{index}") for index in range(len(inputs))]
        for path, contents in zip(paths, inputs, strict=True):
            path.write_bytes(contents)
        output = Path(folder, "output")
        done = subprocess.run([*command, *paths, "-o", output], capture_output=True, timeout=TIMEOUT_S)
        if done.returncode:
            raise CompileError(f"could not build {what}:\n{done.stderr.decode(errors='replace')[:4000]}")
        return output.read_bytes()
