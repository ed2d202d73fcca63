"""Everything that the commands print goes through here, so that it fits 100 columns and stays text."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

import rich.box
import rich.markup
import rich.progress
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table

from gemmcore._base.text import WIDTH, printable, wrapped

T = TypeVar("T")

_GAP = 2  # between columns


def say(text: object = "", *, stderr: bool = False) -> None:
    """Print a message, broken into lines that fit."""
    print("\n".join(wrapped(str(text))), file=sys.stderr if stderr else sys.stdout, flush=True)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], *, title: str = "", text_columns: int = 99
) -> None:
    """Print a table, whose columns after the first `text_columns` hold numbers."""
    console = _console()
    headers, *cells = ([printable(cell) for cell in row] for row in [headers, *rows])
    widths = _widths(list(zip(headers, *cells, strict=True)), console.width)
    columns = (
        Column(header, width=width, overflow="fold", justify="left" if index < text_columns else "right")
        for index, (header, width) in enumerate(zip(headers, widths, strict=True))
    )
    table = Table(
        *columns, box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, _GAP - 1, 0, 0)
    )
    for row in cells:
        table.add_row(*row)
    if title:
        console.print(printable(title), style="bold")
    console.print(table, "")


def with_progress(items: Sequence[T], description: str) -> Iterable[T]:
    """The items, with a progress bar if there is a terminal to show one."""
    console, label = _console(stderr=True), rich.markup.escape(printable(description))
    return rich.progress.track(items, label, console=console, transient=True, disable=not console.is_terminal)


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    return console


def _widths(columns: list[tuple[str, ...]], room: int) -> list[int]:
    """Narrow the columns that can break between words first: rich would cut kernels' names and numbers."""
    widths = [min(room, max(1, *map(cell_len, column))) for column in columns]
    words = [max(map(cell_len, " ".join(column).split()), default=1) for column in columns]
    headers_only = [
        max([word, *map(cell_len, column[1:])]) for word, column in zip(words, columns, strict=True)
    ]
    for least in (headers_only, words, [1] * len(columns)):
        while sum(widths) + _GAP * (len(widths) - 1) > room:
            if not (wide := [index for index, width in enumerate(widths) if width > least[index]]):
                break
            widths[max(wide, key=widths.__getitem__)] -= 1
    return widths
