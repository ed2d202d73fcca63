"""The options that the layers, `convert` and `from_pretrained` share."""

from dataclasses import dataclass
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_choice
from gemmcore._weights.quantize import quantize
from gemmcore.formats._plain import FLOATS, PLAIN
from gemmcore.formats._quantized import Quantized
from gemmcore.formats._registry import named, quantized_named
from gemmcore.nn import _sharded
from gemmcore.nn._cuts import describe
from gemmcore.nn._mirror import Flat
from gemmcore.nn._weight import QuantizedWeight


@dataclass
class Options:
    """How weights are quantised, as for `quantize`; and how a layer multiplies, as in a `GemmSpec`."""

    format: str | None = None
    scale: str | None = None
    group_size: int | None = None
    zero_point: bool = False
    quantize_a: str | None = None
    a_scale: str | torch.Tensor | None = None
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        check_choice("batch_invariant", self.batch_invariant, (False, True))
        if self.format is None:
            for name, default in (("scale", None), ("group_size", None), ("zero_point", False)):
                check_choice(name, getattr(self, name), (default,), " with no format")
        else:
            self.format = quantized_named(self.format).name
        if self.quantize_a is None:
            check_choice("a_scale", self.a_scale, (None,), " with no quantize_a")
        else:
            self.quantize_a = quantized_named(self.quantize_a, "quantize_a").name
            _check_a_scale(self.a_scale)

    def check(self, weight: torch.Tensor, transposed: bool = False) -> None:
        """Raise `SpecError` unless a layer with this weight can have these options."""
        if not isinstance(weight, torch.nn.Parameter):
            raise SpecError("its weight is no parameter, as after pruning or weight_norm")
        if PLAIN.get(weight.dtype) not in FLOATS:
            raise SpecError(f"its weight is {weight.dtype}; it must be float16, bfloat16 or float32")
        k, matrix = weight.shape[-2 if transposed else -1], matrix_of(weight)
        if self.format is not None:
            wanted = self._quantize(torch.empty(0, k, dtype=weight.dtype, device="meta"))
            is_specific = self.scale is not None or self.group_size is not None or self.zero_point
            if matrix and (
                matrix.format != self.format or (is_specific and wanted.scaling != matrix.scaling)
            ):
                raise SpecError(f"its weight is already {describe(matrix)}")
        if self.quantize_a is not None:
            named(self.quantize_a).check_k(k)

    def nbytes(self, n: int, k: int, dtype: torch.dtype) -> int:
        """The size of an N × K weight of that type, once it is quantised."""
        return sum(
            each.nbytes for each in self._quantize(torch.empty(n, k, dtype=dtype, device="meta")).tensors
        )

    def _quantize(self, values: torch.Tensor) -> Quantized:
        assert self.format is not None
        grouping: dict[str, Any] = {"group_size": self.group_size, "zero_point": self.zero_point}
        return quantize(values, self.format, scale=self.scale, **grouping)

    def quantized(self, weight: torch.Tensor, transposed: bool = False) -> torch.nn.Parameter:
        """A float weight, which may be a DTensor, as a quantised parameter of [..., N, K]."""
        values = _sharded.whole(weight.detach())
        return as_parameter(self._quantize(values.mT if transposed else values), weight, transposed)


def _check_a_scale(a_scale: object) -> None:
    if not isinstance(a_scale, torch.Tensor):
        check_choice("a_scale", a_scale, (None, "row", "group", "tensor"), ", or a static scale")
    elif a_scale.dtype != torch.float32 or a_scale.numel() not in (1, 2):
        raise SpecError(
            f"a_scale is {a_scale.dtype} {list(a_scale.shape)}; a static scale is one value in "
            "torch.float32, or for experts one for each GEMM"
        )


def as_parameter(matrix: Quantized, like: torch.Tensor, transposed: bool = False) -> torch.nn.Parameter:
    """A frozen parameter in the place of a float one: of its type, and sharded as it is."""
    weight = _sharded.sharded_like(QuantizedWeight(matrix, like.dtype), like, transposed)
    if matrix_of(weight) is None:
        raise SpecError(f"{describe(matrix)} cannot be sharded in this way without being decoded")
    return torch.nn.Parameter(weight, requires_grad=False)


def matrix_of(weight: Any) -> Quantized | None:
    """This rank's part, if it is quantised."""
    own: Any = _sharded.local(weight)
    return own.matrix if isinstance(own, QuantizedWeight) else own if type(own) is Flat else None
