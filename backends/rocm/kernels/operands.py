"""The host's side of csrc_hip/operands: an operand's codes and scales as arguments, and the policies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gemmcore import GemmSpec, Launch, Operand, Problem, Target
from gemmcore.backends.rocm import formats
from gemmcore.backends.rocm.formats import Kind, Side
from gemmcore.backends.rocm.kernels.common import Member
from gemmcore.backends.rocm.kernels.epilogue import FLOAT_TYPES
from gemmcore.formats import each_tensor, named, stored
from gemmcore.jit import I32, I64, POINTER, Functions, Struct
from gemmcore.plugin import contiguous_copy

MAX_ROW_BYTES = 2**23
"""From one row to the next. A buffer load reaches 2³¹ bytes, and a wave's loads span up to 128 rows."""
MAX_K = MAX_ROW_BYTES // 2
WHOLE_ROW_SHIFT = 30

STRIDED = Struct(data=POINTER, member_stride=I64, row_stride=I64, k_stride=I64)
STORED = Struct(codes=STRIDED, scales=STRIDED, zeros=STRIDED, scale_type=I32, row_shift=I32, k_shift=I32)

_pack_strided, _NOTHING = STRIDED.packer(), bytes(STRIDED.size)


class Product(NamedTuple):
    """The policies of a decode kernel or a tiled one, whatever its tile."""

    a: Side
    b: Side
    kind: Kind
    scaled: bool
    grouped: bool
    functions: Functions
    scalings: tuple[str | None, str | None]
    """Set by the arguments, so they cost no compilation; but each pair is checked apart."""

    @classmethod
    def of(cls, problem: Problem, target: Target, integer_span: int = 32) -> "Product":
        a, b, kind = problem.a, problem.b, formats.kind_of(problem, target)
        sides = Side.of(a, integer_span), Side.of(b, integer_span)
        grouped, scalings = problem.kind == "grouped", (a.scale, b.scale)
        return cls(
            *sides, kind, formats.scales_results(problem, target), grouped, Functions.of(problem), scalings
        )

    def config(self) -> dict[str, Member]:
        tokens = "GroupedTokens" if self.grouped else "BatchedTokens"
        return {"A": self.a, "B": self.b, "Operand": self.kind, "kScaled": self.scaled, "Tokens": tokens}


def is_in_vectors(operand: Operand, k: int) -> bool:
    """Whether buffer loads can take its rows, 16 bytes at a time."""
    is_whole = k * named(operand.format).bits % 128 == 0 and k <= MAX_K
    return is_whole and operand.alignment == 16 and operand.layout in ("packed", "row", "shuffled")


def packer(operand: Operand) -> Callable[[Any], bytes]:
    """Packs a `Stored` from a tensor or a `Quantized` that is such an operand."""
    scale = formats.group_scale(operand)
    if scale is None:
        pack = STORED.packer(scales=_NOTHING, zeros=_NOTHING)
        return lambda matrix: pack(codes=_strided(stored(matrix)), scale_type=0, row_shift=0, k_shift=0)
    has_zeros = any(each.name == "zero" for each in named(operand.format).parts(operand.scale))
    pack = STORED.packer(
        scale_type=FLOAT_TYPES.get(scale.dtype, 0),
        row_shift=(scale.rows or 1).bit_length() - 1,
        k_shift=scale.k.bit_length() - 1 if scale.k else WHOLE_ROW_SHIFT,
    )
    return lambda matrix: pack(
        codes=_strided(matrix.data),
        scales=_strided(matrix.scale),
        zeros=_strided(matrix.parts["zero"]) if has_zeros else _NOTHING,
    )


def _strided(tensor: torch.Tensor) -> bytes:
    member, row, k = (each * tensor.itemsize for each in (0, 0, *tensor.stride())[-3:])
    return _pack_strided(data=tensor.data_ptr(), member_stride=member, row_stride=row, k_stride=k)


def within_reach(launch: Launch, problem: Problem) -> Launch:
    """Wraps a launch so that an operand whose rows are more than `MAX_ROW_BYTES` apart is copied first."""
    roles = [role for role in "ab" if problem.operands[role].layout == "row"]

    def launch_near(spec: GemmSpec, out: torch.Tensor) -> object:
        for role in roles:
            codes = stored(matrix := getattr(spec, role))
            if codes.stride(-2) * codes.itemsize > MAX_ROW_BYTES:
                spec = spec.replace(**{role: each_tensor(contiguous_copy, matrix)})
        return launch(spec, out)

    return launch_near if roles else launch
