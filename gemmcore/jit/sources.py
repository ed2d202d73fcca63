"""Kernel sources as single translation units, so that the text alone can key a cache."""

import functools
import re
from importlib import resources

from gemmcore._base.errors import CompileError


@functools.cache
def read_source(package: str, name: str) -> str:
    """A source file of a package, with each `#include "file"` of that package inlined once."""
    return _inline_file(package, name, set()) + "\n"


@functools.lru_cache(256)
def inline_headers(text: str, prefix: str, package: str) -> str:
    """The text with each `#include <prefix/file>` replaced by that file of the package, inlined once."""
    return _inline(text, "source", rf"<{re.escape(prefix)}/(.+?)>", package, set()) + "\n"


def _inline_file(package: str, name: str, seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    try:
        text = (resources.files(package) / name).read_text("utf-8")
    except OSError as error:
        raise CompileError(f"{package} has no source file {name!r} ({error.strerror})") from None
    return _inline(text, name, r'"(.+?)"', package, seen)


def _inline(text: str, name: str, header: str, package: str, seen: set[str]) -> str:
    """`#line` directives keep the file and line of a compiler's message true."""
    lines, number = [f'#line 1 "{name}"'], 0
    for line in text.splitlines():
        number += 1
        if line.startswith("#"):
            if include := re.fullmatch(rf"#include {header}\s*(//.*)?", line):
                line = f'{_inline_file(package, include[1], seen)}\n#line {number + 1} "{name}"'
            elif moved := re.fullmatch(r'#line (\d+) "(.+)"', line):
                number, name = int(moved[1]) - 1, moved[2]
        lines.append("" if line == "#pragma once" else line)
    return "\n".join(lines)
