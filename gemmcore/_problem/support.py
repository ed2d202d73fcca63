"""What a kernel computes correctly, as data.

One description drives dispatch, refusal messages, the supported-shapes pages and the conformance cases.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from gemmcore._base.frozen import Frozen
from gemmcore._functions.expression import Gating
from gemmcore._problem.clauses import Access, Dim, either
from gemmcore._problem.problem import Kind, Problem
from gemmcore._problem.rules import MAX_INVARIANT_M, ScaleKind
from gemmcore._problem.scalings import check_entry, listed
from gemmcore._problem.target import Target, arch_matches, as_target
from gemmcore.formats._plain import FLOATS
from gemmcore.formats._registry import FormatRow, bias_formats, can_be_dense, declared_format, is_valid_row

ALLOWANCES = {
    "fp8_accumulation": "FP8 tensor cores that keep fewer bits of a sum than fp32 has",
    "rounded_weights": "integer weights with group scales, rounded once to the activations' 16-bit type",
    "wmma_accumulation": "RDNA3's WMMA, which is not exact on small integers and flushes bf16 subnormals",
}
"""The ways in which the contract lets a kernel be less exact, if it declares them; see docs/contract.md."""

_KIND_WORDS = {"gemm": "a plain GEMM", "grouped": "a grouped GEMM", "moe": "a MoE layer"}

FormatName = Annotated[str, AfterValidator(lambda name: declared_format(name).name)]


class Support(Frozen):
    """The problems that a kernel gets right. Every default is the narrowest: it must ask for each feature."""

    archs: tuple[str, ...] = Field(min_length=1)
    """Exact names ("sm_90", "cpu"), "sm_80+" for that and every later one, or "*" for any device."""
    formats: tuple[tuple[FormatName, FormatName, FormatName], ...] = Field(min_length=1)
    """Rows of (a, b, result). With `quantize_a`, a's format is the one that it is quantised to."""
    m: Dim = Dim()
    n: Dim = Dim()
    k: Dim = Dim()
    batch_dims: int | None = Field(default=0, ge=0)
    """The most batch dimensions; None for any number."""
    a: Access = Access()
    b: Access = Access()
    out: Access = Access()
    bias: Access | None = None
    """None takes no bias. True stands for an aligned vector."""
    bias_formats: tuple[FormatName, ...] = ()
    """The formats of bias taken besides the result's own."""
    fp16_sums: bool = False
    """Whether it takes problems that allow those. It may still sum in fp32."""
    split_k: Dim | None = None
    """The counts that can be forced on it; None for none."""
    a_scales: tuple[str, ...] = ()
    b_scales: tuple[str, ...] = ()
    """The scalings that it takes, for formats with a choice. Parts may have any strides.

    An entry is "format:pattern", as in "int4:*" or "int8:group*_zero". A bare name stands for that scaling of
    FP8 and of a plugin's format, and for int8's "row" and "tensor".
    """
    quantizes: tuple[FormatName, ...] = ()
    """The formats of `a` that it takes with `quantize_a`, by every rounding rule."""
    a_scale_kinds: tuple[ScaleKind, ...] = ("row",)
    """The values of `Problem.a_scale` that it takes. `a_scales` must have the scaling that each one gives."""
    epilogues: bool = False
    fused_operands: bool = False
    """Whether it takes any element-wise function there, with tensors of any strides."""
    ready: bool = False
    """Whether it waits for the flags of `ready=`."""
    batch_invariant: bool = False
    """Whether it can keep to one order of the sum. It must then take whatever a change of M can bring."""
    allowances: tuple[str, ...] = ()
    """The allowances that it needs, from `gemmcore.plugin.ALLOWANCES`. It is judged with no other."""
    gated: tuple[Gating, ...] = ()
    """The ways in which it takes any gated epilogue: "halves", "interleaved". N is the rows of `b`."""
    kinds: tuple[Kind, ...] = Field(default=("gemm",), min_length=1)
    """The kinds of problem that it takes: "gemm", "grouped" and "moe".

    For a MoE layer `m`, `a` and `out` speak of the tokens, and the other clauses of both its `stages`.
    """
    groups: Dim = Dim()
    top_k: Dim = Dim()
    """The numbers of groups or experts, and of experts for each token."""
    only_quantizes: tuple[FormatName, ...] = ()
    """The formats that it takes for `a` only by `quantize_a`, and not as a `Quantized`."""
    weight_only: tuple[str, ...] = ()
    """Those of `b_scales` that it takes only where `a` stays in floats."""

    @field_validator("bias", mode="before")
    @classmethod
    def _bias_from_flag(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return Access(layouts=("vector",)) if value else None
        return value

    @field_validator("formats")
    @classmethod
    def _check_formats(cls, rows: tuple[FormatRow, ...]) -> tuple[FormatRow, ...]:
        for row in rows:
            if not is_valid_row(*map(declared_format, row)):
                raise ValueError(f"no spec has the formats {describe_formats(row)}")
        return rows

    @field_validator("allowances")
    @classmethod
    def _check_allowances(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := set(names) - ALLOWANCES.keys():
            raise ValueError(
                f"there is no allowance {min(unknown)!r:.40}; the contract has {either(ALLOWANCES)}"
            )
        return names

    @model_validator(mode="after")
    def _check_scales(self) -> Self:
        for entry in (*self.a_scales, *self.b_scales, *self.weight_only):
            check_entry(entry)
        for row in self.formats:
            for role, name in zip("ab", row, strict=False):
                own = declared_format(name)
                if any(own.scalings) and not can_be_dense(row) and not self.scalings(role, name):
                    raise ValueError(
                        f"{describe_formats(row)} needs {role}_scales, such as '{name}:*'; "
                        f"its scalings are {own.scaling_words()}"
                    )
        return self

    @model_validator(mode="after")
    def _check_invariance(self) -> Self:
        """Or another M could get another kernel."""
        takes_any_view = (
            self.batch_dims is None
            and {"packed", "row"} <= set(self.a.layouts)
            and self.out == Access.any()
            and self.bias in (None, Access.any())
        )
        takes_any_m = self.m.admits(1) and self.m.admits(MAX_INVARIANT_M)
        if self.batch_invariant and not (takes_any_m and (takes_any_view or "gemm" not in self.kinds)):
            raise ValueError(
                f"batch_invariant needs M from 1 to {MAX_INVARIANT_M}; and for a plain GEMM batch_dims=None, "
                "a packed or in rows, and Access.any() for out and for any bias"
            )
        return self

    def runs_on(self, target: Target | str) -> bool:
        """Whether the kernel is for that architecture."""
        return any(arch_matches(pattern, as_target(target).arch) for pattern in self.archs)

    def scalings(self, role: str, format: str) -> tuple[str, ...]:
        """The scalings of that format which it takes for "a" or "b", in the format's order."""
        return listed(getattr(self, f"{role}_scales"), declared_format(format))

    def refusals(self, problem: Problem, target: Target | str) -> tuple[str, ...]:
        """Every reason why the problem is not admitted; empty if it is."""
        return tuple(self._refusals(problem, as_target(target)))

    def _refusals(self, problem: Problem, target: Target) -> Iterator[str]:
        if not self.runs_on(target):  # most end here, which is quicker than looking up all the words
            yield f"the architecture is {target.arch}; needs {_arch_words(self.archs)}"
        words = _words(self)
        if problem.kind not in self.kinds:
            yield f"this is {_KIND_WORDS[problem.kind]}; takes {words['kinds']}"
        if problem.groups and not self.groups.admits(problem.groups):
            yield f"E is {problem.groups}; needs {self.groups}"
        if problem.moe and not self.top_k.admits(problem.moe.top_k):
            yield f"top_k is {problem.moe.top_k}; needs {self.top_k}"
        yield from self._gemm_refusals(problem, words)
        if problem.moe:
            first = set(self._gemm_refusals(problem, words))
            second = problem.stages[1].model_copy(update={"m": problem.m})
            yield from (
                f"for down, {each}" for each in self._gemm_refusals(second, words) if each not in first
            )

    def _gemm_refusals(self, problem: Problem, words: dict[str, str]) -> Iterator[str]:
        if problem.formats not in self.formats:
            yield f"the formats are {describe_formats(problem.formats)}; needs {words['formats']}"
        for name, dim, size in (("M", self.m, problem.m), ("N", self.n, problem.n), ("K", self.k, problem.k)):
            if not dim.admits(size):
                yield f"{name} is {size}; needs {dim}"
        if self.batch_dims is not None and len(problem.batch) > self.batch_dims:
            yield f"the batch is {list(problem.batch)}; takes {words['batch']}"
        for name, operand in (("a", problem.multiplied_a), ("b", problem.b)):
            if operand.scale and operand.scale not in self.scalings(name, operand.format):
                scalings = self._scale_words(name, operand.format)
                yield f"{name} has a scale per {operand.scale}; takes {scalings}"
        if problem.a.format in self.only_quantizes:
            yield f"a is {problem.a.format} already; takes that only by quantize_a"
        if problem.formats[0] not in FLOATS and problem.b.scale in listed(
            self.weight_only, declared_format(problem.b.format)
        ):
            yield f"b has a scale per {problem.b.scale}; takes that only with a in floats"
        if problem.quantize_a and problem.a_scale not in self.a_scale_kinds:
            yield f"a_scale is {problem.a_scale}; takes {either(self.a_scale_kinds or ['none'])}"
        if problem.quantize_a and problem.a.format not in self.quantizes:
            yield f"quantize_a is asked for, from {problem.a.format}; takes {words['quantize_a']}"
        if problem.gated and problem.gated not in self.gated:
            yield f"takes no gated epilogue ({problem.gated})"
        if problem.epilogue and not problem.gated and not self.epilogues:
            yield "takes no epilogue"
        if (problem.fused_a or problem.fused_b) and not self.fused_operands:
            yield "takes no fused operands"
        if problem.ready_rows and not self.ready:
            yield "takes no ready="
        if problem.batch_invariant and not self.batch_invariant:
            yield "is not batch-invariant"
        if problem.fp16_sums and not self.fp16_sums:
            yield "fp16 sums are asked for; takes only the contract's"
        if problem.split_k and not (self.split_k and self.split_k.admits(problem.split_k)):
            yield f"split_k is {problem.split_k}; takes {words['split_k']}"
        for name, operand in problem.operands.items():
            access: Access | None = getattr(self, name)
            yield from access.refusals(name, operand) if access else [f"takes no {name}"]
        if problem.bias and self.bias:
            own = problem.out.format
            taken = [name for name in bias_formats(own) if name == own or name in self.bias_formats]
            if problem.bias.format not in taken:
                yield f"bias is {problem.bias.format}; needs {either(taken)}"

    def _scale_words(self, role: str, format: str) -> str:
        own = declared_format(format)
        return _scales(tuple(each for each in getattr(self, f"{role}_scales") if listed((each,), own)))

    def describe(self) -> dict[str, str]:
        """Each clause in words."""
        batch = {None: "any batch", 0: "no batch", 1: "one batch dimension"}
        bias_words = either(["the result's format", *self.bias_formats])
        return {
            "architectures": _arch_words(self.archs),
            "kinds": either(_KIND_WORDS[kind] for kind in self.kinds),
            "formats": "; ".join(_factored(self.formats)),
            "M": str(self.m),
            "N": str(self.n),
            "K": str(self.k),
            **({"E": str(self.groups)} if self.kinds != ("gemm",) else {}),
            **({"top_k": str(self.top_k)} if "moe" in self.kinds else {}),
            "batch": batch.get(self.batch_dims, f"up to {self.batch_dims} batch dimensions"),
            "a": str(self.a),
            "b": str(self.b),
            "out": str(self.out),
            "bias": f"{self.bias}; in {bias_words}" if self.bias else "no bias",
            "scales of a": _scales(self.a_scales),
            "scales of b": _scales(self.b_scales),
            "quantize_a": f"a in {either(self.quantizes)}" if self.quantizes else "no quantize_a",
            **({"only by quantize_a": either(self.only_quantizes)} if self.only_quantizes else {}),
            **({"only with a in floats": _scales(self.weight_only)} if self.weight_only else {}),
            "a_scale": either(self.a_scale_kinds) if self.quantizes and self.a_scale_kinds else "none",
            "split_k": str(self.split_k or "no forced count"),
            "fp16 sums": "on request" if self.fp16_sums else "no",
            "epilogues": "any" if self.epilogues else "none",
            "gated epilogues": either(self.gated or ["none"]),
            "fused operands": "any" if self.fused_operands else "none",
            "ready": "waits for its flags" if self.ready else "no",
            "batch-invariant": "on request" if self.batch_invariant else "no",
            "allowances": "; ".join(ALLOWANCES[name] for name in self.allowances) or "none",
        }


def describe_formats(row: FormatRow) -> str:
    return "{} × {} → {}".format(*row)


_words = functools.lru_cache(256)(Support.describe)


@functools.lru_cache(256)
def _arch_words(archs: tuple[str, ...]) -> str:
    return either("any" if arch == "*" else re.sub(r"\+$", " and later", arch) for arch in archs)


def _factored(rows: Iterable[FormatRow]) -> Iterator[str]:
    """Rows that differ in one place are said together."""
    sets: list[list[tuple[str, ...]]] = [[(name,) for name in row] for row in rows]
    for place in (2, 1, 0):
        merged: dict[Any, list[str]] = {}
        for row in sets:
            merged.setdefault((*row[:place], *row[place + 1 :]), []).extend(row[place])
        sets = [[*rest[:place], tuple(names), *rest[place:]] for rest, names in merged.items()]
    return ("{} × {} → {}".format(*map(either, row)) for row in sets)


def _scales(scales: tuple[str, ...]) -> str:
    names, patterns = ([each for each in scales if (":" in each) is wanted] for wanted in (False, True))
    return "; ".join([*([f"one per {either(names)}"] if names else []), *patterns]) or "none"
