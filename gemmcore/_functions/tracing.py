"""From a user's function to an `Expression`. Only the names in these tables, and numbers, get through."""

import inspect
import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from gemmcore._base.errors import SpecError, summarise
from gemmcore._base.validation import validated
from gemmcore._functions.expression import LARGEST, MAX_INPUTS, Expression, Kinks, Step

ALLOWED = "+ - * /, whole powers, abs, minimum, maximum, clamp, relu, gelu, silu, sigmoid, tanh and exp"
_MODULES = (operator, torch, F, torch.special)
_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "minimum": "min",
    "maximum": "max",
    "clip": "clamp",
    "expit": "sigmoid",
}
MAX_POWER = 8
_IN_PLACE = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div", "ipow": "pow"}
_ALIASING = ("float", "pos")  # torch returns the tensor itself


class _Proxy(Proxy):
    """fx's own would turn `x *= 2` into `x = x * 2`, and so leave other names for x as they were."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":
            raise SpecError("it assigns to .data")
        super().__setattr__(name, value)


def _record_in_place(name: str) -> Callable[[Proxy, object], Proxy]:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", getattr(operator, name), (self, other), {}
    )


for _name in _IN_PLACE:
    setattr(_Proxy, f"__{_name}__", _record_in_place(_name))


class _Tracer(GraphAppendingTracer):
    def proxy(self, node: Node) -> Proxy:
        return _Proxy(node, self)


class _Value(int):
    """The number of a value, as opposed to a constant."""


class _Builder:
    """Each method lowers the operation of its name, and takes the arguments that torch's does."""

    def __init__(self, inputs: int) -> None:
        self._inputs, self._steps = inputs, list[Step]()
        self._kinks: Kinks = ()

    def _step(self, op: Any, *operands: Any) -> _Value:
        return self._append(Step(op=op, of=tuple(int(self._value(each)) for each in operands)))

    def _value(self, operand: Any) -> _Value:
        if isinstance(operand, _Value):
            return operand
        if isinstance(operand, torch.Tensor):
            raise SpecError("the function uses a tensor of its own; it gets tensors only by bind")
        if not isinstance(operand, numbers.Real) or not abs(float(operand)) <= LARGEST:
            raise SpecError(f"the constant {operand!r:.40} is not a finite fp32 number")
        return self._append(
            Step(
                op="constant",
                value=torch.tensor(float(operand) + 0.0, device="cpu", dtype=torch.float32).item(),
            )
        )

    def _append(self, step: Step) -> _Value:
        self._steps.append(step)
        return _Value(self._inputs + len(self._steps) - 1)

    def _kink(self, result: _Value, name: str, *arguments: _Value | None) -> _Value:
        self._kinks += (
            (int(result), name, tuple(None if each is None else int(each) for each in arguments)),
        )
        return result

    def _finish(self, result: Any) -> Expression:
        if self._value(result) != self._inputs + len(self._steps) - 1:
            self.mul(result, 1)
        return validated(
            Expression, {"inputs": self._inputs, "steps": tuple(self._steps)}, "the function is too long: "
        )

    def add(self, input: Any, other: Any, *, alpha: Any = None) -> _Value:
        return self._step("add", input, other if alpha is None else self.mul(other, alpha))

    def sub(self, input: Any, other: Any, *, alpha: Any = None) -> _Value:
        return self._step("sub", input, other if alpha is None else self.mul(other, alpha))

    def mul(self, input: Any, other: Any) -> _Value:
        return self._step("mul", input, other)

    def min(self, input: Any, other: Any) -> _Value:
        return self._step("min", input, _not_a_dim("min", other))

    def max(self, input: Any, other: Any) -> _Value:
        return self._step("max", input, _not_a_dim("max", other))

    def div(self, input: Any, other: Any) -> _Value:
        return self._step("div", input, other)

    def pow(self, input: Any, exponent: Any) -> Any:
        if isinstance(exponent, _Value) or exponent not in range(1, MAX_POWER + 1):
            raise SpecError(f"pow takes only the constant exponents 1 to {MAX_POWER}")
        return input if exponent == 1 else self.mul(self.pow(input, exponent - 1), input)

    def square(self, input: Any) -> _Value:
        return self.mul(input, input)

    def abs(self, input: Any) -> _Value:
        return self._kink(self._step("max", input, self._step("neg", input)), "abs", input)

    def clamp(self, input: Any, min: Any = None, max: Any = None) -> Any:
        result, bounds = input, list[_Value | None]()
        for op, bound, none in (("max", min, -torch.inf), ("min", max, torch.inf)):
            bounds.append(None if bound is None or bound == none else self._value(bound))
            result = result if bounds[-1] is None else self._step(op, result, bounds[-1])
        return input if result is input else self._kink(result, "clamp", input, *bounds)

    def clamp_min(self, input: Any, min: Any) -> Any:
        return self.clamp(input, min)

    def clamp_max(self, input: Any, max: Any) -> Any:
        return self.clamp(input, None, max)

    def relu(self, input: Any) -> Any:
        return self._kink(self._step("max", input, 0), "relu", input)

    def gelu(self, input: Any, approximate: str = "none") -> _Value:
        if approximate not in ("none", "tanh"):
            raise SpecError(f"gelu's approximate is {approximate!r:.40}; it must be 'none' or 'tanh'")
        return self._step("gelu" if approximate == "none" else "gelu_tanh", input)

    def float(self, input: Any) -> Any:
        return input

    pos = float


def _not_a_dim(name: str, other: Any) -> _Value:
    if not isinstance(other, _Value):
        raise SpecError(f"{name} of a tensor and a number is not element-wise in torch; use clamp")
    return other


def _name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _check_no_stale_reads(graph: Graph, result: Node) -> None:
    """After `x *= 2` in torch, every other name for x has the new value too. Here it has the old one."""
    tensors: dict[Node, Node] = {}  # the node that made each one's tensor
    changed: set[Node] = set()
    for node, inputs in (*((each, each.all_input_nodes) for each in graph.nodes), (None, [result])):
        if any(tensors[each] in changed for each in inputs):
            raise SpecError(
                "the function changes a tensor in place, and then reads it by another name; "
                "write x = x * y in place of x *= y"
            )
        if node is not None:
            tensors[node] = tensors[inputs[0]] if _name_of(node) in _ALIASING and inputs else node
            changed |= {tensors[inputs[0]]} if _name_of(node) in _IN_PLACE else set()


def _lower(builder: _Builder, node: Node, values: dict[Node, Any]) -> Any:
    name = _name_of(node)
    is_torchs = node.op == "call_method" or any(getattr(each, name, None) is node.target for each in _MODULES)
    arguments = [values[each] if isinstance(each, Node) else each for each in node.args]
    options = {key: values[each] if isinstance(each, Node) else each for key, each in node.kwargs.items()}
    options = {
        key: each
        for key, each in options.items()
        if (key, each) not in (("inplace", False), ("rounding_mode", None))
    }
    op = (_SYNONYMS | _IN_PLACE).get(name, name)
    lower: Any = None if op.startswith("_") else getattr(builder, op, None)
    if op in ("neg", "exp", "tanh", "sigmoid", "silu"):
        lower = lambda input: builder._step(op, input)  # noqa: E731
    if not (is_torchs and lower):
        shown = f".{arguments[1]}" if name == "getattr" else name
        raise SpecError(f"elementwise cannot fuse {shown}; it takes {ALLOWED}")
    try:
        inspect.signature(lower).bind(*arguments, **options)
    except TypeError as error:
        raise SpecError(f"elementwise cannot fuse this use of {name}: {error}") from None
    return lower(*arguments, **options)


def trace(function: Callable[..., Any]) -> tuple[Expression, Kinks]:
    count, graph = _arity(function), Graph()
    tracer = _Tracer(graph)
    inputs = [graph.placeholder(f"x{index}") for index in range(count)]
    try:
        result = function(*map(tracer.proxy, inputs))
    except Exception as error:
        advice = "It must not branch on its arguments (as Python's min and max do)"
        raise SpecError(f"elementwise cannot trace the function: {summarise(error)}. {advice}.") from error
    if not isinstance(result, Proxy):
        raise SpecError(
            f"the function returns a {type(result).__name__}; it must return one of its own tensors"
        )
    builder, last = _Builder(count), result.node
    values: dict[Node, Any] = {node: _Value(index) for index, node in enumerate(inputs)}
    for node in graph.nodes:
        if node not in values:
            values[node] = _lower(builder, node, values)
    _check_no_stale_reads(graph, last)
    return builder._finish(values[last]), builder._kinks


def _arity(function: Callable[..., Any]) -> int:
    """Parameters with defaults keep those, as constants."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        raise SpecError(
            f"elementwise cannot count the arguments of {function!r:.60}; pass a lambda"
        ) from None
    count = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
    if not 1 <= count <= MAX_INPUTS or any(each.kind == each.VAR_POSITIONAL for each in parameters):
        raise SpecError(f"the function must name each of its arguments, 1 to {MAX_INPUTS} of them")
    return count
