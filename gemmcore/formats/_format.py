"""A number format as data."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_choice

Shape = tuple[int, ...]

MAX_PARTS = 4
DEFAULT_ROUNDING = "even"
ZERO, ORDER = "zero", "order"
"""The names of the parts that hold zero points, and the real column of each stored one."""
WHOLE_ROW = -1
"""The `group_size` that stands for K, as in GPTQ's configs."""

declared: dict[str, Format] = {}
"""Every format that this process has made. A plugin's `Support` names one before the plugin is registered."""


def check_name(what: str, name: object) -> None:
    """Names go into file names, keys of state dicts and generated source."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name)):
        raise SpecError(
            f"{what} is {name!r:.60}; use a lower-case letter, then up to 39 more, digits and '_'"
        )


@dataclass(frozen=True)
class Part:
    """A tensor that goes with a matrix's codes: its scales, its zero points, a global scale."""

    name: str
    """It is a keyword of `Quantized`, and a state dict holds it as `weight_<name>`."""
    dtype: torch.dtype
    rows: int | None
    """How many rows share one value; None for all of them."""
    k: int | None
    """How many values along K share one value; None for all of them."""
    _: KW_ONLY
    factor: bool = False
    """Whether it is an fp32 scale that the format's `decode` leaves out, as kernels apply it to the sums."""
    dtype_alias: torch.dtype | None = None
    """Another type of the same size in which users may give it."""

    def __post_init__(self) -> None:
        check_name("a part's name", self.name)
        for name, extent in (("rows", self.rows), ("k", self.k)):
            if extent is not None and not (type(extent) is int and extent > 0):
                raise SpecError(f"{name} of the part {self.name} is {extent!r}; it must be positive, or None")
        if self.factor and self.dtype != torch.float32:
            raise SpecError(f"the part {self.name} is {self.dtype}; a factor must be torch.float32")

    @property
    def is_scalar(self) -> bool:
        """Whether one value serves the whole tensor, every member of a batch included."""
        return self.rows is None and self.k is None

    def shape(self, matrix: Sequence[int]) -> Shape:
        """The part's shape for a matrix of that shape. The last group of rows, or along K, may be short."""
        if self.is_scalar:
            return ()
        extents = (*[1] * len(matrix), self.rows, self.k)[-len(matrix) :]
        return tuple([-(-size // each) if each else 1 for size, each in zip(matrix, extents, strict=True)])

    def for_each_row(self, values: torch.Tensor, matrix: Sequence[int]) -> torch.Tensor:
        """The part's values, repeated so that they broadcast along the rows of a matrix of that shape."""
        if self.is_scalar:
            return values.reshape(())
        if self.rows in (None, 1) or len(matrix) < 2:
            return values
        return values.repeat_interleave(self.rows, -2)[..., : matrix[-2], :]

    def for_each_value(self, values: torch.Tensor, matrix: Sequence[int]) -> torch.Tensor:
        """The part's values, repeated so that they broadcast to a matrix of that shape."""
        values = self.for_each_row(values, matrix)
        return values.repeat_interleave(self.k, -1)[..., : matrix[-1]] if self.k else values


@dataclass(frozen=True, eq=False)
class Format:
    """A way to store a matrix: its codes, the parts beside them, and the arithmetic between those and floats.

    Real value = `decode` × `headroom` × the parts that are factors. The three functions use torch's
    operations, work on any device, and take a `Quantized` of shape [..., N, K] or [K] with any strides.
    """

    name: str
    bits: int
    """The size of one code. Where an element of `dtype` holds several, they are neighbours along K."""
    dtype: torch.dtype
    """The type of the tensor that holds the codes."""
    _: KW_ONLY
    scalings: Mapping[str | None, tuple[Part, ...]] = field(default_factory=dict)
    """The parts, for each choice of `quantize(scale=)`.

    The first choice is the default; with no choice, its key is None. The first part is always "scale".
    """
    encode: Callable[[torch.Tensor, Any, str], object] | None = None
    """`encode(x, into, rounding)` fills the `Quantized` `into` from the floats `x`. It defines the bytes."""
    encode_scaled: Callable[[torch.Tensor, Any], object] | None = None
    """`encode_scaled(x, into)` does the same where the factor is filled in already, for static scales."""
    decode: Callable[[Any, torch.dtype], torch.Tensor] | None = None
    """`decode(matrix, dtype)` gives a new tensor of values, in fp32, fp64 or a type of `exact_in`."""
    sample: Callable[[Any, bool, torch.Generator], object] | None = None
    """`sample(into, exact, generator)` fills a `Quantized` with random test data.

    With `exact`, the real values are multiples of 1/4 of at most 32 in size, so that fp32 sums are exact.
    """
    k_multiple: int = 1
    """What K must be a multiple of."""
    exact_in: tuple[torch.dtype, ...] = ()
    """The 16-bit types that hold every result of `decode` exactly."""
    inexact_scalings: frozenset[str | None] = frozenset()
    """The scalings for which none does: integers times a float scale, which some kernels round."""
    headroom: int = 1
    """A power of two that `decode` divides by, where the largest real values would overflow fp32."""
    largest: float | None = None
    """The stored magnitude that the encoder gives a group's largest value, if it is always the same."""
    roundings: tuple[str, ...] = ()
    """The choices of `quantize(rounding=)`, if there are any. The default, "even", comes first."""
    plain: bool = False
    """Whether a bare tensor of `dtype`, with no parts, is a matrix in this format."""
    dtype_alias: torch.dtype | None = None
    """Another type of the same size in which users may give the codes."""
    short_names: tuple[str, ...] = ()
    """Other names that users may write."""
    summary: str = ""
    """A line for the generated docs."""

    def __post_init__(self) -> None:
        for name in (self.name, *self.short_names):
            check_name("a format's name", name)
        if problem := self._first_problem():
            raise SpecError(f"the format {self.name} {problem}")
        declared.update(dict.fromkeys((self.name, *self.short_names), self))

    def _first_problem(self) -> str | None:
        if not (type(self.bits) is int and self.bits > 0) or 8 * self.dtype.itemsize % self.bits:
            return f"has codes of {self.bits!r} bits, which must fill an element of {self.dtype}"
        if self.k_multiple < 1 or self.k_multiple % self.values_per_element:
            return (
                f"needs a k_multiple that is a multiple of {self.values_per_element}, the codes in an element"
            )
        if not self.plain and not self.scalings:
            return "needs scalings"
        if self.scalings and not all(map(callable, (self.encode, self.decode, self.sample))):
            return "needs the functions encode, decode and sample"
        if self.roundings[:1] not in ((), (DEFAULT_ROUNDING,)):
            return f"must list the rounding {DEFAULT_ROUNDING!r} first"
        extents = [[(each.name, each.rows, each.k) for each in parts] for parts in self.scalings.values()]
        for scaling, own in zip(self.scalings, extents, strict=True):
            if scaling is not None:
                check_name("a scaling's name", scaling)
            names = [name for name, _, _ in own]
            if names[:1] != ["scale"] or len({*names, "data", "format"}) != len(names) + 2:
                return f"has the parts {names}; the first must be 'scale', and each needs a name of its own"
            if len(names) > MAX_PARTS:
                return f"has {len(names)} parts; the limit is {MAX_PARTS}"
            if [(name, rows and 1, k) for name, rows, k in own] not in extents:
                return f"needs a scaling like {scaling!r} with rows=1, for rows that are cut out of a block"
        return None

    @property
    def values_per_element(self) -> int:
        """How many codes one element of `dtype` holds."""
        return 8 * self.dtype.itemsize // self.bits

    def is_quantized(self, scaling: str | None) -> bool:
        """Whether a matrix with this scaling is a `Quantized`, and not a bare tensor."""
        return scaling in self.scalings

    def parts(self, scaling: str | None) -> tuple[Part, ...]:
        """The parts of a matrix with this scaling. A bare tensor has none."""
        return self.scalings.get(scaling, ())

    def for_single_rows(self, scaling: str | None) -> str | None:
        """The scaling like this one in which no block of rows shares a value: "group" for "block"."""
        wanted = tuple(replace(part, rows=part.rows and 1) for part in self.parts(scaling))
        return next((each for each in (scaling, *self.scalings) if self.parts(each) == wanted), scaling)

    def data_shape(self, matrix: Sequence[int]) -> Shape:
        """The shape of the codes of a matrix of that shape."""
        return (*matrix[:-1], matrix[-1] // self.values_per_element)

    def nbytes(self, matrix: Sequence[int], scaling: str | None) -> int:
        """The size of a contiguous matrix of that shape, with its parts."""
        parts = sum(math.prod(each.shape(matrix)) * each.dtype.itemsize for each in self.parts(scaling))
        return math.prod(matrix) * self.bits // 8 + parts

    def scaling_for(
        self,
        scale: str | None,
        dtype: torch.dtype = torch.bfloat16,
        group_size: int | None = None,
        zero_point: bool = False,
    ) -> str | None:
        """The key of `scalings` that these options of `quantize` mean for floats of that type.

        Raises `SpecError` if there is none.
        """
        # A format with no choice has its scales in blocks along K, and answers to that word too.
        choices = ("block",) if None in self.scalings else tuple(self.scalings)
        if scale is not None and not (isinstance(scale, str) and scale in choices):
            raise SpecError(f"scale is {scale!r:.80}; it must be {self.scaling_words()} for {self.name}")
        check_choice("zero_point", zero_point, (False, True))
        default = next(iter(self.scalings))
        if group_size is None and not zero_point and (scale or default not in self.inexact_scalings):
            return scale if scale in self.scalings else default
        if scale is not None:
            raise SpecError(f"scale={scale!r} leaves no choice of group_size or zero_point")
        size = self.parts(default)[0].k or WHOLE_ROW if group_size is None else group_size
        return self._in_groups(size, dtype, zero_point)

    def _in_groups(self, size: int, dtype: torch.dtype, zero_point: bool) -> str | None:
        dtype = torch.float16 if dtype == torch.float16 else torch.bfloat16
        by_size = {
            parts[0].k or WHOLE_ROW: scaling
            for scaling, parts in self.scalings.items()
            if scaling in self.inexact_scalings
            and parts[0].dtype == dtype
            and [each.name for each in parts[1:]] == [ZERO] * zero_point
        }
        if not by_size:
            raise SpecError(
                f"{self.name} has no choice of group_size, and no zero points; int4 and int8 have"
            )
        check_choice("group_size", size, tuple(by_size), f" for {self.name}")
        return by_size[size]

    def scaling_words(self) -> str:
        """The choices of `quantize(scale=)`, short enough for a message."""
        own = [repr(each or "block") for each in self.scalings if each not in self.inexact_scalings]
        many = [each for each in self.scalings if each in self.inexact_scalings]
        return " or ".join([*own, f"one of {len(many)} from {many[0]!r} to {many[-1]!r}"] if many else own)

    def rounding_for(self, rounding: str | None) -> str:
        """The rule that `quantize(rounding=)` means. Raises `SpecError` if there is none."""
        why = f" for {self.name}" + ", which has no choice" * (not self.roundings)
        check_choice("rounding", rounding, (None, *self.roundings), why)
        return rounding or DEFAULT_ROUNDING

    def check_k(self, k: int, what: str = "K is") -> None:
        """Raise `SpecError` unless rows of that length can be stored."""
        if k % self.k_multiple:
            raise SpecError(f"{what} {k}; {self.name} needs a multiple of {self.k_multiple}")

    def __repr__(self) -> str:
        return f"<Format {self.name}>"
