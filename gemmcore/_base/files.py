"""Reads JSON as users save it, and replaces files only whole."""

import contextlib
import errno
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from gemmcore._base.errors import GemmError, SpecError

MAX_BYTES = 2**24


class WriteError(GemmError):
    """A file could not be written, and is as it was."""


def read_json(file: BinaryIO, max_bytes: int = MAX_BYTES) -> Any:
    """Parse JSON in any Unicode encoding. A repeated key is an error."""
    name, text = getattr(file, "name", "<stdin>"), file.read(max_bytes + 1)
    if len(text) > max_bytes:
        raise SpecError(f"{name} is over {max_bytes} bytes, more than such a file can need")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{name} is not valid JSON: {error}") from None


def check_writable(path: Path) -> None:
    """Raise `SpecError` unless the file can be written or made."""
    if not os.access(path if path.exists() else real_path(path).parent, os.W_OK):
        raise SpecError(f"cannot write {path}: its folder is missing or it is read-only")


def real_path(path: Path) -> Path:
    """The file that a path leads to through any links, whether or not it exists."""
    return Path(os.path.realpath(path))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a new file to write, which then takes the place of `path`. A failure leaves the old one whole.

    A link stays a link, and the file keeps its mode and owner. An `OSError` becomes a `WriteError`.
    """
    check_writable(path)
    real = real_path(path)
    renamable = (path.is_file() or not path.exists()) and os.access(real.parent, os.W_OK)
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=real.parent if renamable else None) as folder:
            (partial := Path(folder, "partial")).touch()
            usual = partial.stat()  # as the umask has it
            yield partial
            if not (renamable and _rename(partial, real, real.stat() if real.exists() else usual)):
                _overwrite(partial, path)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error


def write_texts(texts: Mapping[Path, str]) -> None:
    """Write UTF-8 files, replacing none until there has been room for all."""
    with contextlib.ExitStack() as stack:
        for path, text in texts.items():
            stack.enter_context(replacing(path)).write_text(text, "utf-8", newline="\n")


def _rename(partial: Path, real: Path, like: os.stat_result) -> bool:
    """Returns False where the file is a mount point, as one that is lent to a container is."""
    with partial.open("r+b") as file:
        os.fsync(file.fileno())  # some file systems report a full disk only now
    with contextlib.suppress(OSError):  # not every user or file system has owners and modes to give
        os.chown(partial, like.st_uid, like.st_gid)
    with contextlib.suppress(OSError):
        partial.chmod(stat.S_IMODE(like.st_mode))
    try:
        partial.replace(real)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True


def _overwrite(partial: Path, path: Path) -> None:
    """For a device, a pipe, or a file that cannot be renamed over, whose room is then reserved first."""
    with partial.open("rb") as source, path.open("r+b" if path.is_file() else "wb") as file:
        if path.is_file() and (size := partial.stat().st_size):
            os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
        shutil.copyfileobj(source, file)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} is given twice")
        fields[key] = value
    return fields
