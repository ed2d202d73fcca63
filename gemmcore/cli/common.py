"""Options and output that several commands share."""

import fnmatch
import platform
from collections.abc import Iterable, Sequence
from typing import Annotated, TypeVar

import rich.box
import rich.progress
import torch
import typer
from rich.console import Console
from rich.table import Column, Table

import gemmcore
from gemmcore import Kernel, SpecError
from gemmcore._formats import DTYPES, OPERAND_FORMATS, Format

T = TypeVar("T")

DeviceOption = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1. Default: the best one present.")
]
KernelsOption = Annotated[
    list[str] | None,
    typer.Option("--kernel", help="Only kernels of this name, such as 'cuda.*'. Repeatable."),
]
BFormatOption = Annotated[str | None, typer.Option(help="The format of b, where it is not a's.")]
ScaleOption = Annotated[
    str | None,
    typer.Option(help="For FP8 (default: row) and int8: tensor, row, or block, which gives a one per group."),
]
QuantizeOption = Annotated[str | None, typer.Option(help="Quantise a to this format in the call.")]
FORMAT_HELP = f"The format of a and b: {', '.join(OPERAND_FORMATS)}."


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


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device} ({platform.machine()})"


def software() -> dict[str, str]:
    return {"gemmcore": gemmcore.__version__, "torch": torch.__version__, "python": platform.python_version()}
