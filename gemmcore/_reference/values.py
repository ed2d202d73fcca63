"""A spec's operands in float64, by decoders that share no code with any backend.

Only the bytes that `quantize_a` means come from the library, whose tests compare them with torchao's. A
plugin's format is what its own `decode` says.
"""

import math
from collections.abc import Callable, Iterator

import torch

from gemmcore._functions.elementwise import Bound
from gemmcore._reference.fusion import estimate, exactly
from gemmcore._spec.prepared import unwrap
from gemmcore._spec.spec import GemmSpec
from gemmcore.formats import _codec
from gemmcore.formats._quantized import Matrix, Quantized, plain
from gemmcore.formats._registry import BUILT_IN

Decode = Callable[[Matrix | Bound], torch.Tensor]

_PIECE = 2**24  # weights widened at a time
_INTEGER_GROUPS = {"group32": 32, "group64": 64, "group128": 128}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in float64: on the CPU if its device, like Apple's GPUs, has none."""
    return (tensor.cpu() if tensor.is_mps else tensor).detach().double()


def real(operand: Matrix | Bound) -> torch.Tensor:
    """The values that the contract multiplies."""
    if isinstance(operand, Bound):
        return _fused(operand, 0)
    return _decoded(operand) if isinstance(operand, Quantized) else widen(operand)


def magnitude(operand: Matrix | Bound) -> torch.Tensor:
    """|real|, as a tensor core aligns it: a subnormal has the exponent of the smallest normal number.

    NaN and infinity give 0. The results that they reach are compared without a bound.
    """
    if isinstance(operand, Quantized):
        data = operand.data
        codes = _normal(data.float(), data.dtype).to(data.dtype) if data.is_floating_point() else data
        values = _decoded(operand._rebuilt(codes, *operand.tensors[1:])).abs()
    else:
        values = _normal(real(operand), operand.dtype)
    return values.nan_to_num(0, 0)


def widest_magnitude(operand: Matrix | Bound) -> torch.Tensor:
    """`magnitude`, plus as much as a fused operand's function, in fp32, may be rounded differently."""
    doubt = _fused(operand, 1) - _fused(operand, -1) if isinstance(operand, Bound) else 0
    return (magnitude(operand) + doubt).nan_to_num(0, 0)


class Factors:
    """The two matrices that a spec multiplies. `b` is widened a piece at a time, as it may be large."""

    def __init__(self, spec: GemmSpec) -> None:
        a, b, problem = spec.a, unwrap(spec.b), spec.problem
        if problem.quantize_a:
            a = a.evaluated() if isinstance(a, Bound) else a
            a = _codec.multiplied_a(a.detach(), problem, spec.a_scale)
        self.a: Matrix | Bound = a
        self.b: Matrix | Bound = b if isinstance(b, Bound) else plain(b)

    def product(
        self,
        decode: Decode = real,
        multiply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = lambda a, b: a @ b.mT,
    ) -> torch.Tensor:
        """`a @ b.T` of the decoded operands, or another function of them whose last dimension is N."""
        a = decode(self.a)
        return torch.cat([multiply(a, decode(piece)) for _, piece in self._pieces()], -1)

    def terms(self, decode: Decode, index: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """The K products of each of some elements of the result, on the CPU."""
        a, k = decode(self.a), self.a.shape[-1]
        *members, column = index
        # A result has no dimension for M if a is a vector.
        members, row = (members[:-1], members[-1:]) if a.dim() > 1 else (members, [])
        found = a.new_empty((len(column), k))
        for start, piece in self._pieces():
            if (inside := (start <= column) & (column < start + piece.shape[-2])).any():
                own = [each[inside] for each in members]
                found[inside] = _rows(decode(piece), [*own, column[inside] - start])
        return (found * _rows(a, [*members, *row])).cpu()

    def drift(self, dtype: torch.dtype | None, index: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """How far those elements move if the weights are rounded to `a`'s type, which is given.

        Equal weights are rounded alike, and a group has few distinct ones, so these errors need not cancel.
        """
        if dtype is None:
            return torch.zeros(len(index[-1]))
        rounded = self.terms(lambda each: real(each).to(dtype).double(), index)
        return (rounded - self.terms(real, index)).sum(-1).abs()

    def _pieces(self) -> Iterator[tuple[int, Matrix | Bound]]:
        n, members = self.b.shape[-2], (slice(None),) * (len(self.b.shape) - 2)
        rows = max(1, _PIECE * n // max(1, self.b.shape.numel()))
        return (
            (start, self.b[(*members, slice(start, start + rows))]) for start in range(0, max(1, n), rows)
        )


def _rows(matrix: torch.Tensor, index: list[torch.Tensor]) -> torch.Tensor:
    """Indexes a matrix by the result's dimensions, to which its own broadcast."""
    own = index[len(index) - (matrix.dim() - 1) :]
    return matrix[tuple(each % size for each, size in zip(own, matrix.shape, strict=False))]


def _normal(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    smallest = torch.finfo(dtype).smallest_normal if dtype.is_floating_point else 0
    return values.abs().clamp(min=smallest) * (values != 0)


def _fused(operand: Bound, side: int) -> torch.Tensor:
    """Rounded to the operand's type: the exact value, or the least (-1) or most (1) that fp32 may give."""
    value, error = estimate(operand.function.expression, [exactly(widen(each)) for each in operand.tensors])
    return (value + (side and side * error)).float().to(operand.dtype).double().expand(operand.shape)


def _decoded(matrix: Quantized) -> torch.Tensor:
    data, scale = widen(matrix.data), widen(matrix.scale)
    if matrix.format not in BUILT_IN:
        _codec.decode(matrix.to(scale.device), values := scale.new_empty(matrix.shape))
        return values
    parts, scaling = {name: widen(each) for name, each in matrix.parts.items()}, matrix.scaling or ""
    if matrix.format in ("mxfp4", "nvfp4", "int4"):
        data = torch.stack([data % 16, (data / 16).floor()], -1).flatten(-2)
    if matrix.format in ("mxfp4", "nvfp4"):
        data = scale.new_tensor(_E2M1)[data.int()]

    def spread(groups: torch.Tensor, width: int) -> torch.Tensor:
        return groups[..., torch.arange(data.shape[-1], device=scale.device) // width]

    if matrix.format in ("mxfp4", "mxfp8"):
        powers = scale.new_tensor([2.0**power for power in range(-127, 128)] + [math.nan])
        return data * spread(powers[scale.int()], 32)
    if matrix.format == "nvfp4":
        return data * spread(scale, 16) * parts["global_scale"]
    if scaling in ("tensor", "row"):
        return data * scale
    if scaling == "block":
        scale = scale[..., torch.arange(data.shape[-2], device=scale.device) // 128, :]
    if scaling in ("block", "group"):
        return data * spread(scale, 128)

    width = _INTEGER_GROUPS.get(scaling.partition("_")[0], max(1, data.shape[-1]))
    zero = spread(parts["zero"], width) if "zero" in parts else 8 * (matrix.format == "int4")
    values = (data - zero) * spread(scale, width)
    if "order" in parts:
        return torch.full_like(values, math.nan).scatter_(-1, parts["order"].long().expand_as(values), values)
    return values
