"""The page of formats and packings, from the data that defines them."""

from collections.abc import Sequence

import torch

from gemmcore import Kernel, formats
from gemmcore.cli.markdown import table, text
from gemmcore.formats import Format, Packing, Part


def blocks(kernels: Sequence[Kernel]) -> list[str]:
    """The page's paragraphs and tables, with links to these kernels' pages."""
    known = formats.registered().values()
    scalings = [
        [_code(each.name), _code(scaling or "") or "the only one", "<br>".join(map(_part, parts))]
        for each in known
        for scaling, parts in each.scalings.items()
    ]
    packings = [_packing(each, kernels) for each in formats.packings()]
    return [
        "# Formats and packings",
        "A format says how a matrix's values are stored. A bare tensor has only its codes; a `Quantized` has "
        "parts beside them, such as scales.",
        table(
            ["format", "bits", "stored as", "K, a multiple of", "roundings", "summary"], map(_format, known)
        ),
        "## Scalings",
        "The choices of `quantize(scale=)`, the default first. Each part has one value for so many rows × "
        "values along K.",
        table(["format", "scaling", "parts"], scalings),
        "## Packings",
        "A packing is the order in which some kernels want a weight's bytes. `prepare` repacks the "
        "weight, and "
        "the packing's name is then the layout of `b`.",
        table(["packing", "format", "padded to N × K", "kernels", "summary"], packings),
    ]


def link(kernel: Kernel) -> str:
    return f"[`{kernel.name}`]({page_name(kernel)})"


def page_name(kernel: Kernel) -> str:
    return f"{kernel.name}.md"


def _format(own: Format) -> list[str]:
    names = " or ".join(map(_code, (own.name, *own.short_names)))
    roundings = text(", ".join(own.roundings))
    return [names, str(own.bits), _dtype(own.dtype), str(own.k_multiple), roundings, text(own.summary)]


def _part(part: Part) -> str:
    return f"{_code(part.name)}: {_dtype(part.dtype)} for {part.rows or 'all'} × {part.k or 'all'}"


def _packing(packing: Packing, kernels: Sequence[Kernel]) -> list[str]:
    users = (
        link(kernel)
        for kernel in kernels
        if packing.name in kernel.support.b.layouts
        and any(b == packing.format for _, b, _ in kernel.support.formats)
    )
    groups = "<br>".join(f"{_code(name)}: {rows} × {k}" for name, (rows, k) in packing.groups.items())
    return [_code(packing.name), _code(packing.format), groups, "<br>".join(users), text(packing.summary)]


def _code(name: str) -> str:
    """For the names that `Format` and `Packing` have checked: letters, digits and '_'."""
    return name and f"`{name}`"


def _dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
