"""Element-wise functions, for epilogues and operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_memory
from gemmcore._functions.expression import Expression
from gemmcore.formats._names import FLOATS, FORMATS


class Elementwise:
    """What `elementwise` returns."""

    __slots__ = ("_expression", "_key")

    def __init__(self, expression: Expression) -> None:
        self._expression, self._key = expression, expression.model_dump_json()  # which is quicker to hash

    @property
    def expression(self) -> Expression:
        return self._expression

    def bind(self, *tensors: torch.Tensor) -> Bound:
        """For an operand, one for each argument. For an epilogue, one for each but the first, the sum."""
        return Bound(self, tensors)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Elementwise) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Elementwise({self._expression})"


class Bound:
    """A function with its tensors. As an operand, it has their type, and the shape that they broadcast to."""

    __slots__ = ("function", "tensors")

    def __init__(self, function: Elementwise, tensors: tuple[torch.Tensor, ...]) -> None:
        self.function, self.tensors = function, tensors

    @property
    def shape(self) -> torch.Size:
        return torch.broadcast_tensors(*self.tensors)[0].shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors[0].dtype

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def requires_grad(self) -> bool:
        return any(getattr(each, "requires_grad", False) for each in self.tensors)

    def __getitem__(self, index: Any) -> Bound:
        return self._each(lambda tensor: tensor.expand(self.shape)[index]) if self.tensors else self

    def _each(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Bound:
        return Bound(self.function, tuple(map(change, self.tensors)))

    def _evaluated(self) -> torch.Tensor:
        """An operand's values."""
        return self.function.expression.evaluate(self.tensors).to(self.dtype).expand(self.shape)

    def _applied(self, sums: torch.Tensor) -> torch.Tensor:
        """An epilogue's, in fp32."""
        return self.function.expression.evaluate([sums, *self.tensors]).expand(sums.shape)

    def _check(self, role: str) -> None:
        wanted = self.function.expression.inputs - (role == "epilogue")
        if len(self.tensors) != wanted:
            why = ", as its first argument is the sum" * (role == "epilogue")
            raise SpecError(
                f"{role} is bound to {len(self.tensors)} tensors; its function needs {wanted}{why}"
            )
        for index, tensor in enumerate(self.tensors):
            check_memory(f"tensor {index} of {role}", tensor)
            if FORMATS.get(tensor.dtype) not in FLOATS:
                raise SpecError(
                    f"tensor {index} of {role} is {tensor.dtype}; it must be float16, bfloat16 or float32"
                )
            if role != "epilogue" and tensor.dtype != self.dtype:
                raise SpecError(
                    f"{role} is bound to {self.dtype} and {tensor.dtype}; an operand has one type"
                )
        if role != "epilogue":
            try:
                _ = self.shape
            except RuntimeError:
                shapes = [list(each.shape) for each in self.tensors]
                raise SpecError(
                    f"the tensors of {role} have the shapes {shapes}, which do not broadcast"
                ) from None

    def __repr__(self) -> str:
        return f"{self.function}.bind({len(self.tensors)} tensors)"


def elementwise(function: Callable[..., Any]) -> Elementwise:
    """Trace a small function of tensors, once. It is evaluated in fp32, inside the kernels."""
    from gemmcore._functions.tracing import trace

    return Elementwise(trace(function))
