"""Element-wise functions, for epilogues and operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gemmcore._base.errors import SpecError
from gemmcore._base.validation import check_choice, check_memory
from gemmcore._functions.expression import Expression, Kinks, Step
from gemmcore.formats._plain import FLOATS, PLAIN


class Elementwise:
    """A traced element-wise function, which `elementwise` returns."""

    __slots__ = ("_expression", "_key", "_kinks")

    def __init__(self, expression: Expression, kinks: Kinks = ()) -> None:
        self._expression, self._key = expression, expression.model_dump_json()  # which is quicker to hash
        self._kinks = kinks

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        Elementwise.__init__(self, state[1]["_expression"], state[1].get("_kinks", ()))

    @property
    def expression(self) -> Expression:
        """Its steps, as problems store them and backends compile them."""
        return self._expression

    def bind(self, *tensors: torch.Tensor) -> Bound:
        """Give it its tensors: one for each argument, except an epilogue's first, which is the sum."""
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
        """The shape that its tensors broadcast to."""
        return torch.broadcast_tensors(*self.tensors)[0].shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> torch.dtype:
        """The type of its first tensor."""
        return self.tensors[0].dtype

    @property
    def device(self) -> torch.device:
        """The device of its first tensor."""
        return self.tensors[0].device

    @property
    def requires_grad(self) -> bool:
        """Whether any of its tensors requires a gradient."""
        return any(getattr(each, "requires_grad", False) for each in self.tensors)

    def __getitem__(self, index: Any) -> Bound:
        """The same function, bound to that part of each tensor."""
        return self.map(lambda tensor: tensor.expand(self.shape)[index]) if self.tensors else self

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Bound:
        """The same function, bound to what `change` makes of each tensor."""
        return Bound(self.function, tuple([change(each) for each in self.tensors]))

    def evaluated(self) -> torch.Tensor:
        """Its values as an operand, by torch's operations: computed in fp32, and rounded once."""
        return self._in_fp32(*self.tensors).to(self.dtype).expand(self.shape)

    def applied(self, sums: torch.Tensor) -> torch.Tensor:
        """Its values as the epilogue of these sums, by torch's operations, in fp32."""
        inputs = self.function.expression.split(sums)
        return self._in_fp32(*inputs, *self.tensors).expand(inputs[0].shape)

    def _in_fp32(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function.expression.evaluate(inputs, self.function._kinks)

    def _check(self, role: str) -> None:
        expression = self.function.expression
        if expression.gated and role in ("a", "b"):
            raise SpecError(f"{role} is a gated function, which can only be an epilogue")
        sums = 0 if role in ("a", "b") else expression.sums
        if len(self.tensors) != (wanted := expression.inputs - sums):
            why = ("", ", as its first argument is the sum", ", as its first two arguments are sums")[sums]
            raise SpecError(
                f"{role} is bound to {len(self.tensors)} tensors; its function needs {wanted}{why}"
            )
        for index, tensor in enumerate(self.tensors):
            check_memory(f"tensor {index} of {role}", tensor)
            if PLAIN.get(tensor.dtype) not in FLOATS:
                raise SpecError(
                    f"tensor {index} of {role} is {tensor.dtype}; it must be float16, bfloat16 or float32"
                )
            if not sums and tensor.dtype != self.dtype:
                raise SpecError(
                    f"{role} is bound to {self.dtype} and {tensor.dtype}; an operand has one type"
                )
        if not sums:
            try:
                _ = self.shape
            except RuntimeError:
                shapes = [list(each.shape) for each in self.tensors]
                raise SpecError(
                    f"the tensors of {role} have the shapes {shapes}, which do not broadcast"
                ) from None

    def __repr__(self) -> str:
        return f"{self.function}.bind({len(self.tensors)} tensors)"


class Gated(Bound):
    """A traced function of gate and up, which `gated` returns. It is an epilogue as it is, or once bound."""

    __slots__ = ()

    def bind(self, *tensors: torch.Tensor) -> Bound:
        """Give it a tensor for each argument after the first two. They broadcast to the result."""
        return Bound(self.function, tensors)


def elementwise(function: Callable[..., Any]) -> Elementwise:
    """Trace a small function of tensors, once. It is evaluated in fp32, inside the kernels."""
    from gemmcore._functions.tracing import trace

    return Elementwise(*trace(function))


def gated(function: Callable[..., Any], *, interleaved: bool = False) -> Gated:
    """Trace an epilogue of two sums, such as SwiGLU: `lambda gate, up: F.silu(gate) * up`.

    The gate is the first half of `b`'s rows, and up the second; or with `interleaved`, the even and the odd
    ones. The bias has all N values, and the result has N / 2 columns.
    """
    from gemmcore._functions.tracing import trace

    check_choice("interleaved", interleaved, (False, True))
    expression, kinks = trace(function)
    if expression.inputs < 2:
        raise SpecError("the function has one argument; a gated one takes gate and up, and then any tensors")
    return Gated(Elementwise(expression.replace(gated="interleaved" if interleaved else "halves"), kinks), ())


_SWIGLU_STEPS = Step(op="silu", of=(0,)), Step(op="mul", of=(2, 1))
SWIGLU = Gated(Elementwise(Expression(inputs=2, steps=_SWIGLU_STEPS, gated="halves")), ())
"""What `gated` makes of SwiGLU. It is written out, as importing gemmcore must not load the tracer."""
