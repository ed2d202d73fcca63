"""A GEMM without its tensors: what kernels, `explain` and stored files speak."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from gemmcore._base.frozen import Frozen
from gemmcore._functions.expression import Expression
from gemmcore.formats._format import DEFAULT_ROUNDING
from gemmcore.formats._packing import STRIDED_LAYOUTS, packings, packings_for
from gemmcore.formats._plain import DENSE, FLOATS, FP16, INT32
from gemmcore.formats._registry import FormatRow, bias_formats, can_be_dense, named, quantized_named
from gemmcore.formats.int8 import INT8

Layout = str
"""How a matrix lies in memory: the first of these that applies, or the name of a prepared weight's packing.

packed:  contiguous, batch dimensions included
row:     each row contiguous, with any leading dimension and batch strides
column:  each column contiguous, likewise
strided: anything else, broadcasts included
vector:  for a bias or an epilogue: N contiguous values that every row shares
"""
LAYOUTS: tuple[Layout, ...] = STRIDED_LAYOUTS
"""The layouts that are not packings."""
MATRIX_LAYOUTS: tuple[Layout, ...] = tuple(layout for layout in LAYOUTS if layout != "vector")
"""The layouts that a, b and the result can have without `prepare`."""

Alignment = Literal[1, 2, 4, 8, 16]
MAX_ALIGNMENT: Alignment = 16
"""The most bytes of alignment that a problem records, and that a kernel can ask for."""

MAX_SPLIT_K = 1024
MAX_INVARIANT_M = 2**19  # which a kernel must reach to take such problems at all

ScaleKind = Literal["row", "group", "tensor", "static"]
"""How `quantize_a` scales `a`: per token, per 1 × 128, per tensor, or by a scale that the spec holds."""
SCALE_KINDS: tuple[ScaleKind, ...] = get_args(ScaleKind)

Size = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


class Operand(Frozen):
    """What a kernel needs to know of one tensor, besides its shape."""

    format: Annotated[str, AfterValidator(lambda name: named(name).name)] = "bf16"
    layout: Layout = "packed"
    alignment: Alignment = MAX_ALIGNMENT
    """Bytes that divide the address and, unless the layout is packed, the leading and batch strides."""
    scale: str | None = None
    """What shares a scale. None for a bare tensor, and for a format that has no choice, such as MXFP4."""

    @property
    def is_quantized(self) -> bool:
        """Whether it is a `Quantized`, and not a bare tensor."""
        return named(self.format).is_quantized(self.scale)

    @property
    def is_repacked(self) -> bool:
        """Whether its layout is a packing."""
        return self.layout not in LAYOUTS

    @model_validator(mode="after")
    def _check(self) -> Self:
        own = named(self.format)
        if self.scale not in own.scalings and not (own.plain and self.scale is None):
            choices = own.scaling_words() + " or None" * own.plain if any(own.scalings) else None
            raise ValueError(f"scale is {self.scale!s:.40}; for {self.format} it must be {choices}")
        if self.is_repacked and self.layout not in (known := dict.fromkeys(each.name for each in packings())):
            raise ValueError(f"layout is {self.layout!r:.40}; it must be {' or '.join([*LAYOUTS, *known])}")
        return self

    def __str__(self) -> str:
        words = [
            self.format,
            f"per {self.scale}" if self.scale else "",
            "" if self.layout == "packed" else self.layout,
        ]
        words.append("" if self.alignment == MAX_ALIGNMENT else f"{self.alignment}-byte aligned")
        return " ".join(filter(None, words))


class Fusion(Frozen):
    """An element-wise function, and the tensors that it is bound to."""

    expression: Expression
    tensors: tuple[Operand, ...] = ()


class Problem(Frozen):
    """out[*batch, m, n] = a[*batch, m, k] @ b[*batch, n, k].T + bias."""

    version: Literal[1] = 1
    """The version of this JSON format."""
    m: Size
    n: Size
    k: Size
    batch: tuple[Size, ...] = ()
    """The leading dimensions that fold neither into `m` nor into each other."""
    a: Operand = Operand()
    b: Operand = Operand()
    out: Operand = Operand()
    bias: Operand | None = None
    prepared: bool = False
    """`b` came through `prepare`: it is complete in memory and will not change."""
    fp16_sums: bool = False
    """The products may be summed in fp16."""
    split_k: Annotated[int, Field(ge=1, le=MAX_SPLIT_K, strict=True)] | None = None
    """K must be cut into this many parts, whose sums are added in order."""
    quantize_a: Annotated[str, AfterValidator(lambda name: quantized_named(name, "it").name)] | None = None
    """`a` holds floats, which are quantised to this first: by `rounding`, and scaled as `a_scale` says."""
    rounding: str = DEFAULT_ROUNDING
    epilogue: Fusion | None = None
    """Takes the sum, after the scales and the bias, and then its tensors."""
    fused_a: Fusion | None = None
    fused_b: Fusion | None = None
    """The operand is this function of some tensors. `a` or `b` then describes the first of them."""
    ready_rows: Annotated[int, Field(ge=1, lt=2**31, strict=True)] | None = None
    """`a` arrives in chunks of so many rows, each with a flag."""
    batch_invariant: Annotated[bool, Field(strict=True)] = False
    """The order of a sum may depend on N, K, the formats and `b`, but on nothing else."""
    a_scale: ScaleKind = "row"
    """How `quantize_a` scales. "row" is the format's default scaling; with "static" the spec has it."""

    @property
    def fusions(self) -> dict[str, Fusion]:
        """The functions that it has, by role: "a", "b" and "epilogue"."""
        roles = {"a": self.fused_a, "b": self.fused_b, "epilogue": self.epilogue}
        return {name: fusion for name, fusion in roles.items() if fusion is not None}

    @property
    def multiplied_a(self) -> Operand:
        """`a` once `quantize_a` has been applied.

        A static scale is repeated for each row, since a row with a NaN or an infinity gets NaN in its place.
        """
        if not self.quantize_a:
            return self.a
        asked = None if self.a_scale in ("row", "static") else self.a_scale
        scaling = named(self.quantize_a).scaling_for(asked, named(self.a.format).dtype)
        return Operand(format=self.quantize_a, scale=scaling)

    @property
    def formats(self) -> FormatRow:
        """The formats of what is multiplied, and of the result."""
        return self.quantize_a or self.a.format, self.b.format, self.out.format

    @property
    def is_empty(self) -> bool:
        """Whether the result has no elements."""
        return 0 in (self.m, self.n, *self.batch)

    @property
    def is_quantized(self) -> bool:
        """Whether either operand is quantised, by the time that it is multiplied."""
        return self.a.is_quantized or self.b.is_quantized or self.quantize_a is not None

    @property
    def operands(self) -> dict[str, Operand]:
        """The operands that it has, by role: "a", "b", "out" and "bias"."""
        roles = {"a": self.a, "b": self.b, "out": self.out, "bias": self.bias}
        return {name: operand for name, operand in roles.items() if operand is not None}

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_formats()
        self._check_options()
        self._check_fusions()
        self._check_layouts()
        return self

    def _check_formats(self) -> None:
        a, b, out = self.formats
        if self.quantize_a:
            _require("a", self.a.format, FLOATS, " for quantize_a")
        if self.is_quantized:
            for name, operand in (("a", self.a), ("b", self.b)):
                if not operand.is_quantized:
                    _require(name, operand.format, FLOATS, ", or a Quantized, as the other operand is one")
            for name in (a, b):
                named(name).check_k(self.k)
        else:
            _require("a", a, DENSE, ", or a Quantized")
            _require("b", b, (a,), f", as a is {a}")
        counts = a == INT8.name and not self.is_quantized
        _require("the result", out, (INT32.name, *FLOATS) if counts else FLOATS, f" for {a} operands")
        if self.bias is not None:
            _require("bias", self.bias.format, bias_formats(out), f" for a {out} result")

    def _check_options(self) -> None:
        choices = named(self.quantize_a).roundings if self.quantize_a else ()
        if self.rounding not in (DEFAULT_ROUNDING, *choices):
            why = f"it must be {' or '.join(choices)}" if choices else "only some quantize_a have a choice"
            raise ValueError(f"rounding is {self.rounding!r:.40}, but {why}")
        if self.a_scale not in (kinds := scale_kinds(self.quantize_a)):
            raise ValueError(
                f"a_scale is {self.a_scale}; quantize_a={self.quantize_a} takes only {' or '.join(kinds)}"
            )
        if self.a_scale == "tensor" and (self.batch_invariant or self.ready_rows):
            raise ValueError(
                "a_scale is tensor, which depends on every row: it takes no batch_invariant or ready="
            )
        if self.fp16_sums:
            for name, own in zip("ab", self.formats, strict=False):
                _require(name, own, (FP16.name,), " to be summed in fp16")
        if self.batch_invariant and (self.split_k or self.ready_rows):
            raise ValueError(
                "batch_invariant takes no split_k and no ready=: the kernel must choose the order"
            )
        if self.batch_invariant and self.m > MAX_INVARIANT_M:
            raise ValueError(f"M is {self.m}; batch_invariant takes at most {MAX_INVARIANT_M} rows in a call")

    def _check_layouts(self) -> None:
        for name, operand in self.operands.items():
            if operand.layout == "vector" and name != "bias":
                raise ValueError(f"{name} has the layout 'vector', which only a bias can have")
            if operand.is_repacked and not (
                name == "b" and self.prepared and repackings(operand, [operand.layout])
            ):
                raise ValueError(
                    f"{name} is {operand}; only a prepared b has that layout, and not in every format"
                )
            if operand.alignment < named(operand.format).dtype.itemsize:
                raise ValueError(f"{name} is aligned to {operand.alignment} bytes, less than one element")

    def _check_fusions(self) -> None:
        if self.epilogue:
            _require("the result", self.out.format, FLOATS, " for an epilogue; give out_dtype")
        if self.fused_b and self.prepared:
            raise ValueError("a fused b cannot be prepared")
        if self.ready_rows and self.batch:
            raise ValueError("ready= takes no batch: b must be one matrix, and a's rows evenly spaced")
        if self.ready_rows and self.split_k:
            raise ValueError("ready= takes no split_k, whose blocks might leave no room for the producer")
        for name, fusion in self.fusions.items():
            if len(fusion.tensors) != fusion.expression.inputs - (name == "epilogue"):
                raise ValueError(
                    f"{name} has {len(fusion.tensors)} tensors, which does not suit its function"
                )
            for each in fusion.tensors:
                _require(f"a tensor of {name}", each.format, FLOATS, "")
                if name != "epilogue":
                    _require(
                        f"a tensor of {name}", each.format, (self.operands[name].format,), f", as {name} is"
                    )
                if (
                    each.layout not in (LAYOUTS if name == "epilogue" else MATRIX_LAYOUTS)
                    or each.alignment < named(each.format).dtype.itemsize
                ):
                    raise ValueError(f"a tensor of {name} cannot be {each}")

    def __str__(self) -> str:
        batch = f"batch {'×'.join(map(str, self.batch))}, " if self.batch else ""
        operands = ", ".join(f"{name} {operand}" for name, operand in self.operands.items())
        options = ", prepared" * self.prepared + ", fp16 sums" * self.fp16_sums
        options += ", batch-invariant" * self.batch_invariant
        options += f", split_k {self.split_k}" if self.split_k else ""
        options += f", a quantised to {self.quantize_a}" if self.quantize_a else ""
        options += {"row": "", "static": " with a static scale"}.get(self.a_scale, f" per {self.a_scale}")
        options += f" by {self.rounding}" if self.rounding != DEFAULT_ROUNDING else ""
        for name, fusion in self.fusions.items():
            options += f", {name} {fusion.expression} of [{', '.join(map(str, fusion.tensors))}]"
        options += f", ready by {self.ready_rows} rows" if self.ready_rows else ""
        return f"{batch}M={self.m} N={self.n} K={self.k} ({operands}{options})"


def _require(name: str, found: str, allowed: tuple[str, ...], why: str) -> None:
    if found not in allowed:
        raise ValueError(f"{name} is {found} ({named(found).dtype}); it must be {' or '.join(allowed)}{why}")


def repackings(b: Operand, layouts: Iterable[Layout]) -> list[Layout]:
    """The packings, among a kernel's layouts, that this weight can have."""
    return list(packings_for(b.format, b.scale, layouts))


def scale_kinds(quantize_a: str | None) -> tuple[ScaleKind, ...]:
    """The choices of `a_scale` with that format."""
    if quantize_a is None:
        return ("row",)
    own = named(quantize_a)
    has = {"row": True, "static": own.encode_scaled is not None and "row" in own.scalings}
    return tuple(kind for kind in SCALE_KINDS if has.get(kind, kind in own.scalings))


def scaled(name: str, scale: str | None = None) -> Operand:
    """A contiguous, aligned operand with such scales, or else with the format's default ones."""
    scalings = named(name).scalings
    has_choice = scalings and None not in scalings
    return Operand(format=name, scale=scale or next(iter(scalings)) if has_choice else None)


def plain_problem(
    m: int, n: int, k: int, formats: FormatRow = ("bf16", "bf16", "bf16"), scale: str | None = None
) -> Problem:
    """A problem on contiguous, aligned matrices. They have scales if they must, or if `scale` is given."""
    dense = can_be_dense(formats) and not scale
    a, b = (Operand(format=name) if dense else scaled(name, scale) for name in formats[:2])
    return Problem(m=m, n=n, k=k, a=a, b=b, out=Operand(format=formats[2]))
