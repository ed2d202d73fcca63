"""What several commands share."""

import fnmatch
import os
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import rich.box
import rich.progress
import torch
from rich.console import Console
from rich.table import Column, Table

import gemmcore
from gemmcore import Kernel, SpecError, Target
from gemmcore._base.devices import resolve_device
from gemmcore._selection.registry import target_of
from gemmcore.formats._names import DTYPES, Format

T = TypeVar("T")


def console(*, stderr: bool = False) -> Console:
    """Prints text as it is. A pipe has no width to fit."""
    output = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not output.is_terminal:
        output.width = 200
    return output


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], *, title: str = "", text_columns: int = 99
) -> None:
    """Columns after the first `text_columns` hold numbers."""
    columns = (
        Column(header, overflow="fold", justify="left" if index < text_columns else "right")
        for index, header in enumerate(headers)
    )
    table = Table(*columns, box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    if title:
        console().print(title, style="bold")
    console().print(table, "")


def with_progress(items: Sequence[T], description: str) -> Iterable[T]:
    output = console(stderr=True)
    return rich.progress.track(
        items, description, console=output, transient=True, disable=not output.is_terminal
    )


def matching_kernels(patterns: list[str] | None) -> list[Kernel]:
    known = gemmcore.kernels()
    for pattern in patterns or []:
        if not fnmatch.filter(known, pattern):
            raise SpecError(f"no kernel is named {pattern!r}; the registered kernels are {', '.join(known)}")
    return [
        known[name] for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or "*")
    ]


def parse_format(text: str) -> Format:
    """Our name or torch's: bf16, bfloat16, torch.bfloat16."""
    for name, stored in DTYPES.items():
        dtype = torch.float4_e2m1fn_x2 if name == "mxfp4" else stored
        if text.strip().lower().removeprefix("torch.") in (name, str(dtype).removeprefix("torch.")):
            return name
    raise SpecError(f"format is {text!r}; it must be one of {', '.join(DTYPES)}")


def resolve_target(name: str | None) -> Target:
    return target_of(resolve_device()) if name is None else Target.preset(name)


def check_writable(path: Path) -> None:
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SpecError(f"cannot write {path}: its folder is missing or it is read-only")


def software() -> dict[str, str]:
    return {"gemmcore": gemmcore.__version__, "torch": torch.__version__, "python": platform.python_version()}
