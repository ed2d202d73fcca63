"""A GEMM without its tensors: what kernels, `explain` and stored files speak."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from gemmcore._base.frozen import Frozen
from gemmcore._functions.expression import Expression, Gating
from gemmcore._problem import rules
from gemmcore._problem.rules import MAX_INVARIANT_M as MAX_INVARIANT_M
from gemmcore._problem.rules import ScaleKind
from gemmcore.formats._format import DEFAULT_ROUNDING, ORDER
from gemmcore.formats._packing import STRIDED_LAYOUTS, packings, packings_for
from gemmcore.formats._registry import FormatRow, can_be_dense, named, quantized_named

Layout = str
"""How a matrix lies in memory: the first of these that applies, or the name of a prepared weight's packing.

packed:  contiguous, batch dimensions included
row:     each row contiguous, with any leading dimension and batch strides
column:  each column contiguous, likewise
strided: anything else, broadcasts included
vector:  for a bias or an epilogue: N contiguous values that every row shares; with groups, a contiguous
         [E, N] bias
"""
LAYOUTS: tuple[Layout, ...] = STRIDED_LAYOUTS
"""The layouts that are not packings."""
MATRIX_LAYOUTS: tuple[Layout, ...] = tuple(layout for layout in LAYOUTS if layout != "vector")
"""The layouts that a, b and the result can have without `prepare`."""

Alignment = Literal[1, 2, 4, 8, 16]
MAX_ALIGNMENT: Alignment = 16
"""The most bytes of alignment that a problem records, and that a kernel can ask for."""

MAX_SPLIT_K = 1024

Kind = Literal["gemm", "grouped", "moe"]
"""A GEMM or a batch of them; a grouped GEMM, with `offsets=`; or a whole layer of experts."""
KINDS: tuple[Kind, ...] = get_args(Kind)
"""The kinds of problem."""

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

    @property
    def is_ordered(self) -> bool:
        """Whether it has an "order" part (act-order), so that its columns are stored in another order."""
        return any(each.name == ORDER for each in named(self.format).parts(self.scale))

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


class Moe(Frozen):
    """What a layer of experts has besides its first GEMM: the routing, and the second weight."""

    top_k: Size
    down: Operand = Operand()
    """[E, H, I]."""
    down_bias: Operand | None = None
    prepared: bool = False
    """Whether `down` came through `prepare`."""
    ids: Literal["int32", "int64"] = "int32"
    weights: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The types of the ids and of the routing weights. Both are contiguous."""


class Problem(Frozen):
    """out[*batch, m, n] = a[*batch, m, k] @ b[*batch, n, k].T + bias; or a grouped GEMM, or a MoE layer."""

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
    groups: Size | None = None
    """`b` is [groups, n, k] and the bias [groups, n]; each takes a run of rows, whose end the spec has."""
    moe: Moe | None = None
    """It is a layer of `groups` experts: `a` is x, `b` gate_up, the epilogue the activation, `out` [m, k]."""

    @property
    def kind(self) -> Kind:
        """Whether it is a "gemm", a "grouped" one, or a "moe" layer."""
        return "moe" if self.moe else "gemm" if self.groups is None else "grouped"

    @property
    def gated(self) -> Gating | None:
        """Where gate and up lie in `b`, if the epilogue takes those two sums."""
        return self.epilogue.expression.gated if self.epilogue else None

    @property
    def out_n(self) -> int:
        """The columns of the result: N, or half of that if it is gated; for a MoE layer, K."""
        return self.k if self.moe else self.n // 2 if self.gated else self.n

    @property
    def stages(self) -> tuple[Self, ...]:
        """A MoE layer's two grouped GEMMs, with a row for each id. Any other problem is its only stage."""
        if not (moe := self.moe):
            return (self,)
        rows = Operand(format=self.a.format)
        first = self.model_copy(update={"m": self.m * moe.top_k, "a": rows, "out": rows, "moe": None})
        down = {"b": moe.down, "bias": moe.down_bias, "prepared": moe.prepared, "epilogue": None}
        return first, first.model_copy(update={"n": self.k, "k": first.out_n} | down)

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
        return 0 in (self.m, self.out_n, *self.batch)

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
        rules.check(self)
        return self

    def __str__(self) -> str:
        batch = f"batch {'×'.join(map(str, self.batch))}, " if self.batch else ""
        batch += f"{self.groups} groups, " * (self.kind == "grouped")
        operands = ", ".join(f"{name} {operand}" for name, operand in self.operands.items())
        if moe := self.moe:
            batch = f"top {moe.top_k} of {self.groups} experts, "
            operands += f", down {moe.down}" + f", down_bias {moe.down_bias}" * bool(moe.down_bias)
            operands += f", {moe.ids} ids, {moe.weights} routing weights"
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


def repackings(b: Operand, layouts: Iterable[Layout]) -> list[Layout]:
    """The packings, among a kernel's layouts, that this weight can have."""
    return list(packings_for(b.format, b.scale, layouts))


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
