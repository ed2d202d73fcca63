"""Markdown for generated pages."""

import re
from collections.abc import Iterable


def table(headers: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [headers, ["---"] * len(headers), *rows])


def text(words: str) -> str:
    """Markdown that shows exactly these words, on one line."""
    line = " ".join(words.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|#~$!]|^[-+=]|(?<![^\W_])_|_(?![^\W_])|(?<=^\d)[.)](?= |$)", r"\\\g<0>", line)
