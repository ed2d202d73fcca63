"""A multiplication without its tensors: what kernels, `explain` and stored files speak."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from gemmcore._base.frozen import Frozen
from gemmcore._functions.expression import Expression
from gemmcore.formats._names import (
    DTYPES,
    FLOATS,
    MX_BLOCK,
    OPERAND_FORMATS,
    SCALINGS,
    Format,
    Formats,
    QuantizedFormat,
    Rounding,
    Scaling,
    bias_formats,
    can_be_dense,
)

Layout = Literal["packed", "row", "column", "strided", "vector", "fragments", "shuffled"]
"""How a matrix lies in memory; the first that applies.

packed:  contiguous, batch dimensions included
row:     each row contiguous, with any leading dimension and batch strides
column:  each column contiguous, likewise
strided: anything else, broadcasts included
vector:  for a bias or an epilogue: N contiguous values that every row shares

The rest are those to which `prepare` repacks weights; see docs/formats.md.
"""
LAYOUTS: tuple[Layout, ...] = get_args(Layout)[:5]
REPACKED: tuple[Layout, ...] = get_args(Layout)[5:]
MATRIX_LAYOUTS: tuple[Layout, ...] = tuple(layout for layout in LAYOUTS if layout != "vector")

Alignment = Literal[1, 2, 4, 8, 16]
MAX_ALIGNMENT: Alignment = 16

MAX_SPLIT_K = 1024
MAX_INVARIANT_M = 2**19  # which a kernel must reach to take such problems at all

Size = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


class Operand(Frozen):
    format: Format = "bf16"
    layout: Layout = "packed"
    alignment: Alignment = MAX_ALIGNMENT
    """Bytes that divide the address and, unless the layout is packed, the leading and batch strides."""
    scale: Scaling | None = None
    """What shares an fp32 scale. None for a plain tensor, and for MXFP4, whose scales are in its format."""

    @property
    def is_quantized(self) -> bool:
        return self.scale is not None or self.format == "mxfp4"

    @model_validator(mode="after")
    def _check(self) -> Self:
        allowed = [*SCALINGS.get(self.format, ()), *([] if self.format.startswith("fp8") else [None])]
        if self.scale not in allowed:
            raise ValueError(
                f"scale is {self.scale}; for {self.format} it must be {' or '.join(map(str, allowed))}"
            )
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
    quantize_a: QuantizedFormat | None = None
    """`a` holds floats, which are quantised to this first: by `rounding`, or with a scale per row."""
    rounding: Rounding = "even"
    epilogue: Fusion | None = None
    """Takes the sum, after the scales and the bias, and then its tensors."""
    fused_a: Fusion | None = None
    fused_b: Fusion | None = None
    """The operand is this function of some tensors. `a` or `b` then describes the first of them."""
    ready_rows: Annotated[int, Field(ge=1, lt=2**31, strict=True)] | None = None
    """`a` arrives in chunks of so many rows, each with a flag."""
    batch_invariant: Annotated[bool, Field(strict=True)] = False
    """The order of a sum may depend on N, K, the formats and `b`, but on nothing else."""

    @property
    def fusions(self) -> dict[str, Fusion]:
        named = {"a": self.fused_a, "b": self.fused_b, "epilogue": self.epilogue}
        return {name: fusion for name, fusion in named.items() if fusion is not None}

    @property
    def multiplied_a(self) -> Operand:
        """`a` once `quantize_a` has been applied."""
        return scaled(self.quantize_a) if self.quantize_a else self.a

    @property
    def formats(self) -> Formats:
        """Of what is multiplied, and of the result."""
        return self.quantize_a or self.a.format, self.b.format, self.out.format

    @property
    def is_empty(self) -> bool:
        """Whether the result is."""
        return 0 in (self.m, self.n, *self.batch)

    @property
    def is_quantized(self) -> bool:
        return self.a.is_quantized or self.b.is_quantized or self.quantize_a is not None

    @property
    def operands(self) -> dict[str, Operand]:
        named = {"a": self.a, "b": self.b, "out": self.out, "bias": self.bias}
        return {name: operand for name, operand in named.items() if operand is not None}

    @model_validator(mode="after")
    def _check(self) -> Self:
        a, b, out = self.formats
        _require("a", self.a.format, OPERAND_FORMATS, "")
        if self.quantize_a:
            _require("a", self.a.format, FLOATS, " for quantize_a")
        if self.rounding != "even" and self.quantize_a != "mxfp4":
            raise ValueError(f"rounding is {self.rounding!r}, but only quantize_a='mxfp4' has a choice")
        if self.is_quantized:
            for name, operand in (("a", self.a), ("b", self.b)):
                if not operand.is_quantized:
                    _require(name, operand.format, FLOATS, ", or a Quantized, as the other operand is one")
            if "mxfp4" in (a, b) and self.k % MX_BLOCK:
                raise ValueError(f"K is {self.k}; mxfp4 needs a multiple of {MX_BLOCK}")
        else:
            _require("b", b, (a,), f", as a is {a}")
        counts = a == "int8" and not self.is_quantized
        _require("the result", out, ("int32", *FLOATS) if counts else FLOATS, f" for {a} operands")
        if self.fp16_sums:
            _require("a", a, ("fp16",), " to be summed in fp16")
            _require("b", b, ("fp16",), " to be summed in fp16")
        if self.bias is not None:
            _require("bias", self.bias.format, bias_formats(out), f" for a {out} result")
        if self.batch_invariant and (self.split_k or self.ready_rows):
            raise ValueError(
                "batch_invariant takes no split_k and no ready=: the kernel must choose the order"
            )
        if self.batch_invariant and self.m > MAX_INVARIANT_M:
            raise ValueError(f"M is {self.m}; batch_invariant takes at most {MAX_INVARIANT_M} rows in a call")
        self._check_fusions()
        for name, operand in self.operands.items():
            if operand.layout == "vector" and name != "bias":
                raise ValueError(f"{name} has the layout 'vector', which only a bias can have")
            if operand.layout in REPACKED and not (name == "b" and self.prepared and _can_repack(operand)):
                raise ValueError(
                    f"{name} is {operand}; only a prepared b has that layout, and not in every format"
                )
            if operand.alignment < DTYPES[operand.format].itemsize:
                raise ValueError(f"{name} is aligned to {operand.alignment} bytes, less than one element")
        return self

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
                    or each.alignment < DTYPES[each.format].itemsize
                ):
                    raise ValueError(f"a tensor of {name} cannot be {each}")

    def __str__(self) -> str:
        batch = f"batch {'×'.join(map(str, self.batch))}, " if self.batch else ""
        operands = ", ".join(f"{name} {operand}" for name, operand in self.operands.items())
        options = ", prepared" * self.prepared + ", fp16 sums" * self.fp16_sums
        options += ", batch-invariant" * self.batch_invariant
        options += f", split_k {self.split_k}" if self.split_k else ""
        options += f", a quantised to {self.quantize_a}" if self.quantize_a else ""
        options += f" by {self.rounding}" if self.rounding != "even" else ""
        for name, fusion in self.fusions.items():
            options += f", {name} {fusion.expression} of [{', '.join(map(str, fusion.tensors))}]"
        options += f", ready by {self.ready_rows} rows" if self.ready_rows else ""
        return f"{batch}M={self.m} N={self.n} K={self.k} ({operands}{options})"


def _require(name: str, found: Format, allowed: tuple[Format, ...], why: str) -> None:
    if found not in allowed:
        raise ValueError(f"{name} is {found} ({DTYPES[found]}); it must be {' or '.join(allowed)}{why}")


def repackings(b: Operand, layouts: Iterable[Layout]) -> list[Layout]:
    """Those among a kernel's layouts to which this weight can be repacked."""
    return [each for each in layouts if each in REPACKED and _can_repack(b.replace(layout=each))]


def _can_repack(operand: Operand) -> bool:
    dense = operand.format in ("fp16", "bf16", "int8") and not operand.scale
    return operand.format == "mxfp4" or (dense and operand.layout == "shuffled")


def scaled(name: Format, scale: Scaling = "row") -> Operand:
    """A contiguous, aligned operand, with such scales if its format can have them."""
    return Operand(format=name, scale=scale if name in SCALINGS else None)


def plain_problem(
    m: int, n: int, k: int, formats: Formats = ("bf16", "bf16", "bf16"), scale: Scaling | None = None
) -> Problem:
    """A problem on contiguous, aligned matrices. They have scales if they must, or if `scale` is given."""
    dense = can_be_dense(formats) and not scale
    a, b = (Operand(format=name) if dense else scaled(name, scale or "row") for name in formats[:2])
    return Problem(m=m, n=n, k=k, a=a, b=b, out=Operand(format=formats[2]))
