"""Reads JSON as users save it, and replaces files only whole."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from gemmcore._base.errors import SpecError

MAX_BYTES = 2**24


def read_json(file: BinaryIO, max_bytes: int = MAX_BYTES) -> Any:
    name, text = getattr(file, "name", "<stdin>"), file.read(max_bytes + 1)
    if len(text) > max_bytes:
        raise SpecError(f"{name} is over {max_bytes} bytes, more than such a file can need")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{name} is not valid JSON: {error}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the other's place. A failure leaves the old one as it was."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield (partial := Path(folder, "partial"))
        partial.replace(path)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} is given twice")
        fields[key] = value
    return fields
