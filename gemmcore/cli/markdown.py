"""Markdown for generated pages."""

import re
from collections.abc import Iterable
from urllib.parse import quote

from gemmcore._base.text import printable


def table(headers: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headers, ["---"] * len(headers), *rows])


def text(words: str) -> str:
    """Markdown that shows exactly these words, on one line."""
    line = printable(" ".join(words.split())).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    line = re.sub(r"[\\`*\[\]|#~$!]|^[-+=]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", line)  # which would start a list


def address(path: str) -> str:
    """A link's destination for a relative path."""
    return f"<{quote(path, errors='surrogateescape')}>"
