"""A packing: the order in which one family of kernels wants a prepared weight's bytes."""

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from gemmcore._base import plugins
from gemmcore._base.caches import LOCK, Cache
from gemmcore._base.errors import SpecError
from gemmcore.formats._format import Part, check_name
from gemmcore.formats._registry import declared_format

# `prepare` repacks a weight only if padding makes it at most this much larger, or leaves it this small.
MAX_GROWTH, SMALL_BYTES = 1.05, 2**18

STRIDED_LAYOUTS = ("packed", "row", "column", "strided", "vector")
"""The layouts that shapes and strides can express. Any other is a packing's name."""

_declared: set[str] = set()


@dataclass(frozen=True, eq=False)
class Packing:
    """A rearrangement of a weight that a backend offers by name. A kernel asks for it as a layout of `b`.

    It works on groups of rows, so that any whole groups can be cut out and unpacked alone.
    """

    name: str
    """The layout's name. Packings of different formats or scalings may share one."""
    format: str
    groups: Mapping[str, tuple[int, int]]
    """For "data" and each part that it rearranges: the multiples to which N and K are padded, with zeros.

    The first is also the rows of a group. Other parts stay as they are. A part that a scaling lacks, such as
    zero points, is left out.
    """
    pack: Callable[..., Sequence[torch.Tensor]]
    """Takes those tensors, padded, contiguous and 2-D, and returns each as [groups, elements].

    One that it has moved into the data has no elements.
    """
    unpack: Callable[..., Sequence[torch.Tensor]]
    """Undoes `pack`, for any number of whole groups."""
    _: KW_ONLY
    scalings: tuple[str | None, ...] = (None,)
    """The scalings that it takes. None is that of a format with no choice, and of a bare tensor."""
    summary: str = ""
    """A line for the generated docs."""

    def __post_init__(self) -> None:
        check_name("a packing's name", self.name)
        if self.name in STRIDED_LAYOUTS:
            raise SpecError(f"a packing's name is {self.name!r}, which is a layout of plain tensors")
        own = declared_format(self.format)
        object.__setattr__(self, "format", own.name)
        for scaling in self.scalings:
            if not (own.is_quantized(scaling) or (own.plain and scaling is None)):
                raise SpecError(
                    f"the packing {self.name} takes the scaling {scaling!r}, which {own.name} lacks"
                )
            self._check_groups(scaling)
        known = dict.fromkeys(name for scaling in self.scalings for name in self.tensors(scaling))
        if "data" not in self.groups or not self.groups.keys() <= known.keys():
            raise SpecError(
                f"the packing {self.name} has groups for {list(self.groups)}; "
                f"it needs 'data', and may have any of {list(known)[1:]}"
            )
        _declared.add(self.name)

    def _check_groups(self, scaling: str | None) -> None:
        for name, (rows, k) in self.groups_of(scaling).items():
            part = self.tensors(scaling)[name]
            if part.rows is None or min(rows, k) < 1 or rows % part.rows or k % (part.k or 1):
                raise SpecError(
                    f"the packing {self.name} has groups of {rows} × {k} for {name}, "
                    f"which must be whole multiples of the {part.rows} × {part.k} that share a value"
                )

    def tensors(self, scaling: str | None) -> dict[str, Part]:
        """The codes, described as a part named "data", and then the format's parts."""
        own = declared_format(self.format)
        return {
            each.name: each
            for each in (Part("data", own.dtype, 1, own.values_per_element), *own.parts(scaling))
        }

    def groups_of(self, scaling: str | None) -> dict[str, tuple[int, int]]:
        """`groups`, for the tensors that a matrix with this scaling has."""
        tensors = self.tensors(scaling)
        return {name: group for name, group in self.groups.items() if name in tensors}

    def padded_shape(self, part: Part, n: int, k: int) -> tuple[int, ...]:
        """The shape of one tensor of an N × K weight, as `pack` is handed it."""
        rows, columns = self.groups.get(part.name, (1, 1))
        return part.shape((n + -n % rows, k + -k % columns))

    def suits(self, n: int, k: int, scaling: str | None = None) -> bool:
        """Whether padding leaves an N × K weight small enough for `prepare` to repack it."""
        sizes = (
            torch.Size(self.padded_shape(part, n, k)).numel() * part.dtype.itemsize
            for part in self.tensors(scaling).values()
        )
        return sum(sizes) <= max(
            MAX_GROWTH * declared_format(self.format).nbytes((n, k), scaling), SMALL_BYTES
        )


_registered: Cache[None, tuple[Packing, ...]] = Cache()


def packings() -> tuple[Packing, ...]:
    """Every packing that a plugin offers, the built-in backends' among them."""
    with LOCK:
        plugins.loaded()
        if None not in _registered:
            found = plugins.collected("gemmcore_packings", Packing, _title)
            _registered.put(None, tuple(found.values()))
        return _registered[None]


def _title(packing: Packing) -> str:
    scalings = ", ".join(filter(None, packing.scalings))
    return f"{packing.name} of {packing.format}" + (f" ({scalings})" if scalings else "")


def packings_for(
    format: str, scaling: str | None, layouts: Iterable[str] | None = None
) -> dict[str, Packing]:
    """The packings that such a weight can have: all, or those among these layouts, in their order."""
    found = {each.name: each for each in packings() if each.format == format and scaling in each.scalings}
    return found if layouts is None else {name: found[name] for name in layouts if name in found}


def packing_named(layout: str, format: str, scaling: str | None) -> Packing:
    if (found := packings_for(format, scaling).get(layout)) is None:
        raise SpecError(f"no plugin offers the packing {layout!r:.60} for {format}")
    return found


def is_declared(layout: str) -> bool:
    """Whether a packing of that name has been made. It loads no plugin, as the asker may be half imported."""
    if layout not in _declared:
        for name in plugins.built_in():
            importlib.import_module(name)
    return layout in _declared
