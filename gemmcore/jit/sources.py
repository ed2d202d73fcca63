"""Kernel sources as single translation units."""

import functools
import re
from importlib import resources


@functools.cache
def read_source(package: str, name: str) -> str:
    """A source file with its includes inlined, each once, so that its text alone can key a cache."""
    seen: set[str] = set()

    def inline(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        lines = [f'#line 1 "{name}"']
        for number, line in enumerate((resources.files(package) / name).read_text("utf-8").splitlines(), 1):
            if include := re.fullmatch(r'#include "(.+)"', line):
                line = f'{inline(include[1])}\n#line {number + 1} "{name}"'
            lines.append("" if line == "#pragma once" else line)
        return "\n".join(lines)

    return inline(name) + "\n"
