"""Text for a terminal: lines that fit its width, with no character that it would take as a command."""

import re

WIDTH = 100

_PAUSE = re.compile(r"(?:[;.]|/\S+)(?= )")  # after a clause, a sentence or a path
_WORD_END = re.compile(r"\S(?= )")


def printable(text: str) -> str:
    r"""The text on one line, with each control character spelt out as Python would, such as `\x1b`."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def wrapped(text: str, width: int = WIDTH) -> list[str]:
    """The text as printable lines. A long one breaks between clauses if it can, and keeps its indent.

    A word that is longer than a line, such as a path, stays whole so that it can be copied.
    """
    lines = []
    for line in map(printable, text.expandtabs().split("\n")):
        indent = line[: min(len(line) - len(line.lstrip()), width // 2)]
        while len(line := line.rstrip()) > width and (end := _end_of_first_line(line, width)):
            lines.append(line[:end])
            line = indent + line[end:].lstrip()
        lines.append(line)
    return lines


def _end_of_first_line(line: str, width: int) -> int | None:
    for gap in (_PAUSE, _WORD_END):
        if ends := [found.end() for found in gap.finditer(line, 0, width + 1)]:
            return ends[-1]
    return found.end() if (found := _WORD_END.search(line)) else None
