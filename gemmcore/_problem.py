"""A multiplication without its tensors: what kernels, `explain` and stored files speak."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gemmcore._formats import DTYPES, OPERAND_FORMATS, Format, Formats, bias_formats, result_formats

Layout = Literal["packed", "row", "column", "strided", "vector"]
"""How a matrix lies in memory; the first that applies.

packed:  contiguous, batch dimensions included
row:     each row contiguous, with any leading dimension and batch strides
column:  each column contiguous, likewise
strided: anything else, broadcasts included
vector:  for a bias only: N contiguous values that every row shares
"""
LAYOUTS: tuple[Layout, ...] = get_args(Layout)
MATRIX_LAYOUTS: tuple[Layout, ...] = tuple(layout for layout in LAYOUTS if layout != "vector")

Alignment = Literal[1, 2, 4, 8, 16]
MAX_ALIGNMENT: Alignment = 16

MAX_SPLIT_K = 1024

Size = Annotated[int, Field(ge=0, lt=2**63, strict=True)]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{**dict(self), **changes})


class Operand(Frozen):
    format: Format = "bf16"
    layout: Layout = "packed"
    alignment: Alignment = MAX_ALIGNMENT
    """Bytes that divide the address and, unless the layout is packed, the leading and batch strides."""

    def __str__(self) -> str:
        words = [self.format, "" if self.layout == "packed" else self.layout]
        words.append("" if self.alignment == MAX_ALIGNMENT else f"{self.alignment}-byte aligned")
        return " ".join(filter(None, words))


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

    @property
    def formats(self) -> Formats:
        return self.a.format, self.b.format, self.out.format

    @property
    def operands(self) -> dict[str, Operand]:
        named = {"a": self.a, "b": self.b, "out": self.out, "bias": self.bias}
        return {name: operand for name, operand in named.items() if operand is not None}

    @model_validator(mode="after")
    def _check(self) -> Self:
        a, b, out = self.formats
        _require("a", a, OPERAND_FORMATS, "")
        _require("b", b, (a,), f", as a is {a}")
        _require("the result", out, result_formats(a), f" for {a} operands")
        if self.fp16_sums:
            _require("a", a, ("fp16",), " to be summed in fp16")
        if self.bias is not None:
            _require("bias", self.bias.format, bias_formats(out), f" for a {out} result")
        for name, operand in self.operands.items():
            if operand.layout == "vector" and name != "bias":
                raise ValueError(f"{name} has the layout 'vector', which only a bias can have")
            if operand.alignment < DTYPES[operand.format].itemsize:
                raise ValueError(f"{name} is aligned to {operand.alignment} bytes, less than one element")
        return self

    def __str__(self) -> str:
        batch = f"batch {'×'.join(map(str, self.batch))}, " if self.batch else ""
        operands = ", ".join(f"{name} {operand}" for name, operand in self.operands.items())
        options = ", prepared" * self.prepared + ", fp16 sums" * self.fp16_sums
        options += f", split_k {self.split_k}" if self.split_k else ""
        return f"{batch}M={self.m} N={self.n} K={self.k} ({operands}{options})"


def _require(name: str, found: Format, allowed: tuple[Format, ...], why: str) -> None:
    if found not in allowed:
        raise ValueError(f"{name} is {found} ({DTYPES[found]}); it must be {' or '.join(allowed)}{why}")


def plain_problem(m: int, n: int, k: int, formats: Formats = ("bf16", "bf16", "bf16")) -> Problem:
    """A problem on contiguous, aligned matrices."""
    a, b, out = (Operand(format=name) for name in formats)
    return Problem(m=m, n=n, k=k, a=a, b=b, out=out)
